/* Many threads.
 *
 *     crowd COUNT [LIBRARY…]    so many that wake once in ten seconds, and one that works. After each line of
 *                               input, one more of them works
 *     crowd churn               a thousand short ones a second
 */
#include "burn.h"
#include <dlfcn.h>
#include <semaphore.h>
#include <string.h>

static sem_t calls;

FRAME static void woken(void) {
    for (;;) {
        burn(1);
    }
}

FRAME static void *idle(void *number) {
    struct timespec due;
    clock_gettime(CLOCK_REALTIME, &due);
    due.tv_sec += 1 + (long)number % 10;
    due.tv_nsec = (long)number * 7919 % 1000 * 1000000;
    while (sem_timedwait(&calls, &due) != 0) {
        due.tv_sec += 10;
    }
    woken();
    return number;
}

FRAME static void *steady(void *unused) {
    for (;;) {
        burn(1);
    }
    return unused;
}

FRAME static void *brief(void *unused) {
    burn(0.0001);
    return unused;
}

int main(int count, char **arguments) {
    if (count > 1 && strcmp(arguments[1], "churn") == 0) {
        say("ready");
        for (;;) {
            pthread_detach(start("brief", brief));
            usleep(800);
        }
    }
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    sem_init(&calls, 0, 0);
    for (long number = count > 1 ? atol(arguments[1]) : 0; number > 0; number--) {
        pthread_t thread;
        if (pthread_create(&thread, &small, idle, (void *)number) != 0) {
            return 1;
        }
    }
    for (int at = 2; at < count; at++) {
        if (dlopen(arguments[at], RTLD_NOW) == NULL) {
            return 1;
        }
    }
    start("steady", steady);
    say("ready");
    while (getchar() != EOF) {
        sem_post(&calls);
    }
    return 0;
}

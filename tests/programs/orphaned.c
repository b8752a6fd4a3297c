/* The first thread ends at once. One thread works on, and one sleeps. */
#include "burn.h"

static pthread_t first;

FRAME static void crunch(void) {
    burn(0.01);
}

FRAME static void *work(void *unused) {
    pthread_join(first, NULL);
    say("alone");
    while (cpu_seconds() < 120) {
        crunch();
    }
    return unused;
}

FRAME static void *doze(void *unused) {
    for (int naps = 0; naps < 2400; naps++) {
        usleep(50000);
    }
    return unused;
}

int main(void) {
    first = pthread_self();
    start("sleeper", doze);
    start("worker", work);
    pthread_exit(NULL);
}

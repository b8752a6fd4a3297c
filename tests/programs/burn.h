/* Work measured in CPU time, so that it is the same however busy the machine is. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* A function that keeps its own frame and name. */
#define FRAME __attribute__((noinline, used))
/* After a call, keeps it from becoming a jump. */
#define STAY() __asm__ volatile("")

/* Between two looks at the clock, each of which is a system call. */
#ifndef STEPS
#define STEPS 50000
#endif

static inline double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline double wall_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* A hypervisor's pause can be booked as CPU time, in which perf takes no sample. With -DSKIP_PAUSES the work
 * is as long as asked in perf's samples; without, it is by the thread's clock. */
static inline __attribute__((always_inline)) double lap(double *last) {
    double before = *last;
    *last = cpu_seconds();
#ifdef SKIP_PAUSES
    if (*last - before > 0.01) {
        return 0.01;
    }
#endif
    return *last - before;
}

/* Repeats a statement, which must take less than 10 ms. */
#define FOR_SECONDS(seconds) for (double left = (seconds), last = cpu_seconds(); left > 0; left -= lap(&last))

static inline __attribute__((always_inline)) void burn(double seconds) {
    FOR_SECONDS(seconds) {
        for (volatile int step = 0; step < STEPS; step++) {
        }
    }
}

static inline pthread_t start(const char *name, void *(*body)(void *)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, NULL) != 0) {
        abort();
    }
    pthread_setname_np(thread, name);
    return thread;
}

static inline void say(const char *word) {
    puts(word);
    fflush(stdout);
}

/* Says `word`, and waits for the test to answer. */
static inline void meet(const char *word) {
    say(word);
    getchar();
}

/* CPU time that is hard to sample. Each mode prints its own measure of it, in seconds. */
#include "burn.h"
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

static double seconds_of(int who) {
    struct rusage usage;
    getrusage(who, &usage);
    return (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

static void print_total(void) { printf("%f\n", seconds_of(RUSAGE_SELF) + seconds_of(RUSAGE_CHILDREN)); }

FRAME static void *briefly(void *unused) {
    burn(0.0004);
    return unused;
}

/* Threads, or processes, that each end within a sampling period. Prints the CPU time of all. */
static void brief(int as_processes) {
    for (int round = 0; round < 1500; round++) {
        if (!as_processes) {
            pthread_join(start("brief", briefly), NULL);
        } else if (fork() == 0) {
            briefly(NULL);
            _exit(0);
        } else {
            wait(NULL);
        }
    }
    print_total();
}

/* Each millisecond, in step with the kernel's clock ticks: some work in user mode, and then some in the kernel.
 * Prints the time of each. */
static void in_step(long phase, long rounds) {
    static char zeros[1 << 20];
    int source = open("/dev/zero", O_RDONLY);
    double user = 0;
    for (int round = 0; round < rounds; round++) {
        long long due = ((long long)(wall_seconds() * 1000) + 1) * 1000000 + phase * 1000;
        struct timespec time = {due / 1000000000, due % 1000000000};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
        double began = cpu_seconds();
        for (double end = wall_seconds() + 0.0003; wall_seconds() < end;) {
            for (volatile int step = 0; step < 1000; step++) {
            }
        }
        user += cpu_seconds() - began;
        for (double end = wall_seconds() + 0.0003; wall_seconds() < end;) {
            if (read(source, zeros, sizeof zeros) < 0) {
                abort();
            }
        }
    }
    printf("%f %f\n", user, seconds_of(RUSAGE_SELF) - user);
}

FRAME static void *compute(void *unused) {
    burn(0.5);
    return unused;
}

FRAME static void touch(size_t bytes) {
    volatile char *memory = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise((void *)memory, bytes, MADV_NOHUGEPAGE);
    for (size_t offset = 0; offset < bytes; offset += 4096) {
        (void)memory[offset];
    }
    munmap((void *)memory, bytes);
}

/* A burst of page faults while the test holds the profiler still, and then a thread that only computes.
 * Prints the faults. */
static void overflow(void) {
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    meet("ready");
    for (int round = 0; round < 8; round++) {
        touch((size_t)256 << 20);
    }
    meet("touched");
    pthread_join(start("computer", compute), NULL);
    getrusage(RUSAGE_SELF, &after);
    printf("%ld\n", after.ru_minflt - before.ru_minflt);
}

static void *work_and_exec(void *unused) {
    burn(0.8);
    usleep(600000);
    execl("./accounts", "accounts", "after-exec", (char *)NULL);
    return unused;
}

/* An orphan works, idles until long after its parent has ended, and is reaped by its grandparent. */
static void subreaper(void) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (fork() == 0) {
        if (fork() == 0) {
            burn(0.8);
            sleep(2);
        } else {
            usleep(1500000);
        }
        _exit(0);
    }
    while (wait(NULL) > 0) {
    }
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    if (strcmp(mode, "in-step") == 0 && count > 3) {
        in_step(atol(arguments[2]), atol(arguments[3]));
    } else if (strcmp(mode, "overflow") == 0) {
        overflow();
    } else if (strcmp(mode, "exec") == 0) {
        pthread_join(start("replacer", work_and_exec), NULL);
    } else if (strcmp(mode, "after-exec") == 0) {
        burn(0.2);
        usleep(600000);
        print_total();
    } else if (strcmp(mode, "subreaper") == 0) {
        subreaper();
        print_total();
    } else {
        if (count > 2) {
            signal(SIGCHLD, SIG_IGN);
        }
        brief(strcmp(mode, "processes") == 0);
    }
    return 0;
}

/* One thread works while ignored signals keep coming, and others wait in calls that a signal would end. Fails if
 * a wait is interrupted or ends early, and never ends if its timeout keeps starting over.
 * With "child", the signals come from the worker's children. Otherwise another process sends SIGWINCH. */
#include "burn.h"
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define TIMEOUT_MS 500
#define ROUNDS 3

static atomic_int waiting = 2;

static void check(const char *call, int has_timed_out, double began) {
    double waited = wall_seconds() - began;
    if (!has_timed_out || waited < TIMEOUT_MS / 1000.0) {
        fprintf(stderr, "%s after %f s: %s\n", call, waited, strerror(errno));
        exit(1);
    }
}

static void *wait_for_ever(void *unused) {
    struct epoll_event event;
    epoll_wait(epoll_create1(0), &event, 1, -1);
    check("the endless wait", 0, wall_seconds());
    return unused;
}

static void *wait_for_events(void *unused) {
    struct epoll_event event;
    for (int round = 0; round < ROUNDS; round++) {
        double began = wall_seconds();
        check("epoll_wait", epoll_wait(epoll_create1(0), &event, 1, TIMEOUT_MS) == 0, began);
    }
    waiting--;
    return unused;
}

static void *wait_for_signals(void *unused) {
    sigset_t none;
    sigemptyset(&none);
    for (int round = 0; round < ROUNDS; round++) {
        struct timespec timeout = {0, TIMEOUT_MS * 1000000};
        double began = wall_seconds();
        check("sigtimedwait", sigtimedwait(&none, NULL, &timeout) < 0 && errno == EAGAIN, began);
    }
    waiting--;
    return unused;
}

FRAME static void work(void) {
    burn(0.003);
}

int main(int count, char **arguments) {
    int has_children = count > 1 && strcmp(arguments[1], "child") == 0;
    /* No signal may come while pthread_create blocks them all: that interrupts a wait even alone. */
    start("events", wait_for_events);
    start("signals", wait_for_signals);
    start("for ever", wait_for_ever);
    /* A pause that was planned before the threads began does not know of them. */
    usleep(100000);
    if (!has_children && fork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (pid_t parent = getppid(); kill(parent, SIGWINCH) == 0;) {
            usleep(20000);
        }
        _exit(0);
    }
    while (waiting > 0) {
        pid_t child = has_children ? fork() : -1;
        if (child == 0) {
            usleep(500);
            _exit(0);
        }
        work();
        if (has_children) {
            waitpid(child, NULL, 0);
        }
    }
    return 0;
}

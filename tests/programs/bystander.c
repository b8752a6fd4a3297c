/* One thread works while ignored signals keep coming, and others wait in calls that a signal would end. Fails if
 * a wait is interrupted or ends early, and never ends if its timeout keeps starting over.
 * With "child", the signals come from the worker's children. Otherwise another process sends SIGWINCH. */
#include "burn.h"
#include <errno.h>
#include <linux/io_uring.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define TIMEOUT_MS 500
#define ROUNDS 3

static atomic_int waiting = 6;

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

static void open_sockets(int ends[2], int option) {
    struct timeval timeout = {0, TIMEOUT_MS * 1000};
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0 ||
        setsockopt(ends[0], SOL_SOCKET, option, &timeout, sizeof timeout) != 0) {
        abort();
    }
}

/* The kernel counts a socket's timeout in clock ticks, so that it can end up to one tick early. */
static double a_tick_ago(void) {
    return wall_seconds() - 0.01;
}

static void *wait_to_receive(void *unused) {
    int ends[2];
    open_sockets(ends, SO_RCVTIMEO);
    for (int round = 0; round < ROUNDS; round++) {
        char byte;
        double began = a_tick_ago();
        check("recv", recv(ends[0], &byte, 1, 0) < 0 && errno == EAGAIN, began);
    }
    waiting--;
    return unused;
}

static void *wait_to_send(void *unused) {
    int ends[2];
    open_sockets(ends, SO_SNDTIMEO);
    while (send(ends[0], "x", 1, MSG_DONTWAIT) == 1) {
    }
    for (int round = 0; round < ROUNDS; round++) {
        double began = a_tick_ago();
        check("write", write(ends[0], "x", 1) < 0 && errno == EAGAIN, began);
    }
    waiting--;
    return unused;
}

static int replies[2];

static void *reply_late(void *unused) {
    for (char round = 0; round < ROUNDS; round++) {
        usleep(TIMEOUT_MS * 1000);
        if (write(replies[1], &round, 1) != 1) {
            abort();
        }
    }
    return unused;
}

static void *wait_for_replies(void *unused) {
    struct timeval timeout = {600, 0};
    open_sockets(replies, SO_RCVTIMEO);
    setsockopt(replies[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    start("replier", reply_late);
    for (int round = 0; round < ROUNDS; round++) {
        char byte = -1;
        check("read", read(replies[0], &byte, 1) == 1 && byte == round, 0);
    }
    waiting--;
    return unused;
}

/* It waits for nothing where io_uring is refused. */
static void *wait_for_completions(void *unused) {
    struct io_uring_params parameters = {0};
    long ring = syscall(SYS_io_uring_setup, 1, &parameters);
    for (int round = 0; round < ROUNDS && ring >= 0 && parameters.features & IORING_FEAT_EXT_ARG; round++) {
        struct timespec timeout = {0, TIMEOUT_MS * 1000000};
        struct io_uring_getevents_arg more = {.ts = (unsigned long)&timeout};
        double began = wall_seconds();
        long result = syscall(SYS_io_uring_enter, ring, 0, 1, IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG, &more, sizeof more);
        check("io_uring_enter", result < 0 && errno == ETIME, began);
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
    start("receive", wait_to_receive);
    start("send", wait_to_send);
    start("replies", wait_for_replies);
    start("completions", wait_for_completions);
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

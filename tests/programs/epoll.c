/* A server that is in and out of epoll_wait all the time. Fails if that is ever interrupted. */
#include "burn.h"
#include <sched.h>
#include <sys/epoll.h>

static int requests[2], replies[2];

FRAME static void *client(void *unused) {
    char byte = 0;
    while (write(requests[1], &byte, 1) == 1 && read(replies[0], &byte, 1) == 1) {
    }
    return unused;
}

int main(void) {
    struct epoll_event event = {.events = EPOLLIN};
    int poller = epoll_create1(0);
    if (pipe(requests) != 0 || pipe(replies) != 0 || epoll_ctl(poller, EPOLL_CTL_ADD, requests[0], &event) != 0) {
        return 3;
    }
    /* A batch thread does not preempt the one that wakes it. The server would otherwise find each request ready when
     * both share a CPU, and never sleep in epoll_wait. */
    if (sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}) != 0) {
        return 3;
    }
    start("client", client);
    while (cpu_seconds() < 1.5) {
        char byte;
        if (epoll_wait(poller, &event, 1, -1) < 0) {
            perror("epoll_wait");
            return 1;
        }
        if (read(requests[0], &byte, 1) != 1 || write(replies[1], &byte, 1) != 1) {
            return 3;
        }
    }
    return 0;
}

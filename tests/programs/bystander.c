/* The first thread works while its children come and go, and a second one waits. Fails if that wait is ever
 * interrupted. The argument is the call to wait in: "epoll", which a signal ends, or "poll", which is resumed. */
#include "burn.h"
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>

static int uses_epoll;

static void *wait_for_ever(void *unused) {
    struct epoll_event event;
    if ((uses_epoll ? epoll_wait(epoll_create1(0), &event, 1, -1) : poll(NULL, 0, -1)) < 0) {
        perror("the wait");
        exit(1);
    }
    return unused;
}

static void start_child(void) {
    if (fork() == 0) {
        usleep(500);
        _exit(0);
    }
}

FRAME static void work(void) {
    burn(0.003);
}

int main(int count, char **arguments) {
    uses_epoll = count > 1 && strcmp(arguments[1], "epoll") == 0;
    start_child();
    start("bystander", wait_for_ever);
    while (cpu_seconds() < 1) {
        start_child();
        work();
        wait(NULL);
    }
    wait(NULL);
    return 0;
}

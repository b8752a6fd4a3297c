/* The first thread works while its children come and go, and a second one waits. Fails if that wait is ever
 * interrupted. The argument is the call to wait in: "epoll", which a signal ends, or "poll", which is resumed. */
#include "burn.h"
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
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

FRAME static void work(void) {
    burn(0.003);
}

int main(int count, char **arguments) {
    uses_epoll = count > 1 && strcmp(arguments[1], "epoll") == 0;
    /* This one stays. No child may end while pthread_create blocks signals: that interrupts the wait even alone. */
    if (fork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pause();
    }
    start("bystander", wait_for_ever);
    usleep(100000);
    while (cpu_seconds() < 1) {
        pid_t child = fork();
        if (child == 0) {
            usleep(500);
            _exit(0);
        }
        work();
        waitpid(child, NULL, 0);
    }
    return 0;
}

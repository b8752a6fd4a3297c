/* `heir PID` waits until that id is free, and works under it for as long as its parent lives. It needs root. */
#include "burn.h"
#include <errno.h>
#include <linux/sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

int main(int count, char **arguments) {
    pid_t wanted = count > 1 ? atoi(arguments[1]) : 0;
    struct clone_args child = {.exit_signal = SIGCHLD, .set_tid = (unsigned long)&wanted, .set_tid_size = 1};
    long made;
    say("waiting");
    while ((made = syscall(SYS_clone3, &child, sizeof child)) < 0 && errno == EEXIST) {
        usleep(200);
    }
    if (made == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (;;) {
            burn(1);
        }
    }
    meet(made > 0 ? "taken" : "taken by nobody");
    return 0;
}

/* Starts the set-user-ID copy of itself that its argument names, again and again. Each start comes from a child
 * that is old enough to be sampled, and takes long because of its many arguments. Prints how often the copy ran
 * without its privileges, or with other arguments or variables than it was given. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define ARGUMENTS 100000

int main(int count, char **arguments) {
    if (count > 2) {
        const char *variable = getenv("GIVEN");
        return geteuid() == getuid() || count != ARGUMENTS || strcmp(arguments[count - 1], "x") != 0 ||
               variable == NULL || strcmp(variable, "yes") != 0;
    }
    static char *many[ARGUMENTS + 1];
    for (int index = 0; index < ARGUMENTS; index++) {
        many[index] = "x";
    }
    int failures = 0;
    for (int round = 0; round < 10; round++) {
        if (fork() == 0) {
            usleep(150000);
            execve(arguments[1], many, (char *[]){"GIVEN=yes", NULL});
            return 1;
        }
        int status;
        wait(&status);
        failures += status != 0;
    }
    printf("%d\n", failures);
    return 0;
}

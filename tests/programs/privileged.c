/* Starts the set-user-ID copy of itself that its argument names, again and again: by its path, by a descriptor, and as
 * the interpreter of a script. Each start comes from a child that is old enough to be sampled, and takes long because of
 * its many arguments. Prints how often the copy ran without its privileges, or with other arguments or variables than
 * it was given. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define ARGUMENTS 100000

int main(int count, char **arguments) {
    if (count > 2) {
        const char *variable = getenv("GIVEN");
        int added = strcmp(arguments[1], "-option") == 0 && strcmp(arguments[2], "./script") == 0 ? 2 : 0;
        return geteuid() == getuid() || count != ARGUMENTS + added || strcmp(arguments[count - 1], "x") != 0 ||
               variable == NULL || strcmp(variable, "yes") != 0;
    }
    static char *many[ARGUMENTS + 1];
    for (int index = 0; index < ARGUMENTS; index++) {
        many[index] = "x";
    }
    int script = open("script", O_WRONLY | O_CREAT | O_TRUNC, 0700);
    if (dprintf(script, "#!%s -option\n", arguments[1]) < 0 || close(script) != 0) {
        return 1;
    }
    int failures = 0;
    for (int round = 0; round < 12; round++) {
        if (fork() == 0) {
            usleep(150000);
            char *variables[] = {"GIVEN=yes", NULL};
            if (round % 3 == 0) {
                fexecve(open(arguments[1], O_RDONLY | O_CLOEXEC), many, variables);
            } else {
                execve(round % 3 == 1 ? arguments[1] : "./script", many, variables);
            }
            return 1;
        }
        int status;
        wait(&status);
        failures += status != 0;
    }
    printf("%d\n", failures);
    return 0;
}

/* Does one cheap thing for so many seconds, and prints the nanoseconds that each took. */
#include "burn.h"

static volatile int calls;

FRAME static void nothing(void) {
    calls++;
}

int main(int count, char **arguments) {
    /* Probes take a moment, and the rounds before them would outnumber all others. */
    usleep(300000);
    double began = wall_seconds(), rounds = 0;
    while (count > 2 && wall_seconds() < began + atof(arguments[2])) {
        for (int step = 0; step < 1000; step++, rounds++) {
            if (arguments[1][0] == 'c') {
                nothing();
            } else if (arguments[1][0] == 's') {
                getppid();
            } else {
                void *volatile block = malloc(32);
                free(block);
            }
        }
    }
    printf("%f\n", (wall_seconds() - began) * 1e9 / rounds);
    return 0;
}

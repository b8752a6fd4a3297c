/* A fixed amount of arithmetic, whose time is the machine's to decide.
 *
 *     steps COUNT            takes that many steps
 *     steps COUNT SECONDS    repeats them for that long, and prints how often a second
 *     steps -COUNT           takes them for each line of input
 */
#include "burn.h"

FRAME static void take(long steps) {
    unsigned long state = 1;
    while (steps-- > 0) {
        state = state * 6364136223846793005UL + 1;
        __asm__ volatile("" : "+r"(state));
    }
}

int main(int count, char **arguments) {
    if (count < 2) {
        return 2;
    }
    while (atol(arguments[1]) < 0) {
        say("ready");
        if (getchar() == EOF) {
            return 0;
        }
        take(-atol(arguments[1]));
    }
    double began = wall_seconds(), seconds = count > 2 ? atof(arguments[2]) : 0, rounds = 0;
    do {
        take(atol(arguments[1]));
        rounds++;
    } while (wall_seconds() - began < seconds);
    printf("%.1f rounds/s\n", rounds / (wall_seconds() - began));
    return 0;
}

/* A small call tree: half of the time in each of two leaves. The argument is a number of rounds. */
#include "burn.h"

FRAME static void left_leaf(void) {
    burn(0.05);
}

FRAME static void right_leaf(void) {
    burn(0.0501);
}

FRAME static void branch(void) {
    right_leaf();
    STAY();
}

int main(int count, char **arguments) {
    printf("growing as %d\n", getpid());
    fflush(stdout);
    for (int rounds = count > 1 ? atoi(arguments[1]) : 3000; rounds > 0; rounds--) {
        left_leaf();
        branch();
    }
    return 0;
}

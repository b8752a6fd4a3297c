/* Works at the bottom of a recursion, which two callers enter in turns.
 * Arguments: levels, bytes in each, seconds of a turn, and seconds in all.
 * The recursion is the same for both callers. Only the leaf tells which one it should have. */
#include "burn.h"
#include <alloca.h>

static void (*volatile leaf)(void);
static size_t frame_bytes;
static double turn;

static inline __attribute__((always_inline)) void spin(void) {
    FOR_SECONDS(turn) {
        for (volatile int step = 0; step < 5000; step++) {
        }
    }
}

FRAME static void leaf_of_a(void) {
    spin();
}

FRAME static void leaf_of_b(void) {
    spin();
    STAY();
}

FRAME static void recurse(int levels) {
    volatile char *room = alloca(frame_bytes);
    room[0] = 0;
    if (levels > 1) {
        recurse(levels - 1);
    } else {
        leaf();
    }
    STAY();
}

FRAME static void caller_a(int levels) {
    leaf = leaf_of_a;
    recurse(levels);
    STAY();
}

FRAME static void caller_b(int levels) {
    leaf = leaf_of_b;
    recurse(levels);
    STAY();
}

int main(int count, char **arguments) {
    if (count != 5) {
        return 3;
    }
    int levels = atoi(arguments[1]);
    frame_bytes = (size_t)atoi(arguments[2]);
    turn = atof(arguments[3]);
    say("ready");
    while (cpu_seconds() < atof(arguments[4])) {
        caller_a(levels);
        caller_b(levels);
    }
    return 0;
}

/* Works inside two inlined functions. WORK, if defined, is the name of the function around them. */
#include "burn.h"

#ifndef WORK
#define WORK work
#endif

static inline __attribute__((always_inline)) void middle(double seconds) {
    burn(seconds);
}

FRAME static void WORK(double seconds) {
    middle(seconds);
}

/* The argument is the seconds to work. Without one, it waits for the test first. */
int main(int count, char **arguments) {
    if (count == 1) {
        meet("ready");
    }
    WORK(count > 1 ? atof(arguments[1]) : 0.4);
    return 0;
}

/* A server that is nearly idle, and compacts its data for two seconds whenever it gets a line of input. */
#include "burn.h"
#include <poll.h>

FRAME static void serve(void) {
    burn(0.001);
}

FRAME static void nightly_compaction(void) {
    burn(2.0);
}

int main(void) {
    struct pollfd input = {.fd = 0, .events = POLLIN};
    say("serving");
    for (;;) {
        serve();
        if (poll(&input, 1, 20) > 0) {
            if (getchar() == EOF) {
                return 0;
            }
            nightly_compaction();
        }
    }
}

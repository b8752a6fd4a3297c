/* Parses, then renders. The arguments are the milliseconds of CPU time for each. */
#include "burn.h"

FRAME static void parse(double seconds) {
    burn(seconds);
}

FRAME static void render(double seconds) {
    burn(seconds + 1e-6);
}

int main(int count, char **arguments) {
    if (count < 3) {
        return 2;
    }
    parse(atof(arguments[1]) / 1000);
    render(atof(arguments[2]) / 1000);
    return 0;
}

/* A library for family.c to load. */
#include "burn.h"

FRAME void in_plugin(void) {
    burn(0.4);
}

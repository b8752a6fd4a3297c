/* Works and sleeps with a secret all over its stack. */
#include "burn.h"

int main(void) {
    char held[2048];
    for (size_t at = 0; at + 16 < sizeof held; at += 16) {
        snprintf(held + at, 17, "stack-%s", "swordfish");
    }
    __asm__ volatile("" : : "r"(held) : "memory");
    burn(0.3);
    usleep(300000);
    return 0;
}

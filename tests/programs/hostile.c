/* Puts terminal control codes wherever a profiler might read text. */
#include "burn.h"

void evil(void) __asm__("\"evil\033[5m<script>\"");

FRAME void evil(void) {
    burn(0.3);
}

int main(void) {
    pthread_setname_np(pthread_self(), "a\033]0;OWNED\a\n\xc2\x9b");
    printf("\033]0;OWNED\a\033[5mplain words\n");
    fflush(stdout);
    evil();
    return 0;
}

/* Touches a given number of fresh pages in one function, and computes in another. */
#include "burn.h"
#include <sys/mman.h>

FRAME static void touch(volatile char *memory, long pages, long size) {
    for (long page = 0; page < pages; page++) {
        long offset = page * size;
        memory[offset] = 1; /* the fault */
    }
}

FRAME static unsigned long mix(unsigned long state) {
    for (unsigned long step = 0; step < 100000; step++) {
        state = (state ^ state >> 29 ^ step) * 0x9e3779b97f4a7c15;
    }
    return state;
}

FRAME static unsigned long compute(void) {
    unsigned long state = 1;
    FOR_SECONDS(0.4) {
        state = mix(state);
    }
    return state;
}

int main(int count, char **arguments) {
    long pages = count > 1 ? atol(arguments[1]) : 1, size = sysconf(_SC_PAGESIZE);
    size_t bytes = (size_t)(pages * size);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    touch(memory, pages, size);
    return compute() == 0;
}

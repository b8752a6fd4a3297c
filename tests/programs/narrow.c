/* A 32-bit x86 program that needs no 32-bit C library. It works for a moment. */

void _start(void) {
    for (volatile int step = 0; step < 1000000000; step++) {
    }
#ifdef __i386__
    __asm__ volatile("int $0x80" : : "a"(1), "b"(0));
#endif
}

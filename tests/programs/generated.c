/* Adds to an atomic for ever, in generated x86-64 code that nothing names. */
#include "burn.h"
#include <string.h>
#include <sys/mman.h>

/* push rbp; mov rbp, rsp; 1: lock inc qword [rdi]; inc rax; jmp 1b */
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0xf0, 0x48, 0xff, 0x07, 0x48, 0xff, 0xc0, 0xeb, 0xf7};

int main(void) {
    static long counter;
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, CODE, sizeof CODE);
    say("running");
    ((void (*)(long *))code)(&counter);
    return 0;
}

/* A runtime in miniature: generates code, runs it, and later reuses its address for other code.
 * With the argument "dump" it writes a jitdump, and otherwise a perf map, but only once the test says so. */
#include "burn.h"
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __x86_64__
/* push rbp; mov rbp, rsp; 1: dec rdi; jnz 1b; pop rbp; ret */
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};
#else
/* stp x29, x30, [sp, -16]!; mov x29, sp; 1: subs x0, x0, 1; bne 1b; ldp x29, x30, [sp], 16; ret */
static const uint32_t CODE[] = {0xa9bf7bfd, 0x910003fd, 0xf1000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0};
#endif

static char *code;
static FILE *file;

static inline __attribute__((always_inline)) void run(void) {
    FOR_SECONDS(0.4) {
        ((void (*)(long))(void *)code)(500000);
    }
}

FRAME static void early(void) {
    run();
}

FRAME static void late(void) {
    run();
    STAY();
}

static void announce(int dump, const char name[8]) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t time = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    uint64_t record[] = {(64 + sizeof CODE) << 32, time, 0, (uintptr_t)code, (uintptr_t)code, sizeof CODE, 0};
    if (dump) {
        fwrite(record, sizeof record, 1, file);
        fwrite(name, 8, 1, file);
        fwrite(CODE, sizeof CODE, 1, file);
    } else {
        fprintf(file, "%lx %zx %s\n", (unsigned long)code, sizeof CODE, name);
    }
    fflush(file);
}

int main(int count, char **arguments) {
    int dump = count > 1 && strcmp(arguments[1], "dump") == 0;
    char path[64];
    snprintf(path, sizeof path, dump ? "jit-%d.dump" : "/tmp/perf-%d.map", getpid());
    code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, CODE, sizeof CODE);
    __builtin___clear_cache(code, code + sizeof CODE);
    unlink(path);
    meet("ready");
    early();
    meet("ran");
    file = fopen(path, "w+");
    if (file == NULL) {
        return 3;
    }
    if (dump) {
        const uint32_t header[10] = {0x4a695444, 1, 40};
        fwrite(header, sizeof header, 1, file);
        fflush(file);
        if (mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(file), 0) == MAP_FAILED) {
            return 3;
        }
    }
    announce(dump, "first\0\0");
    meet("named");
    announce(dump, "second\0");
    late();
    meet("done");
    unlink(path);
    return 0;
}

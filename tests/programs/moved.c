/* Moves its own code onto anonymous memory, as programs do to get it onto huge pages, and then works in it.
 * The argument is the seconds to work. */
#include "burn.h"
#include <link.h>
#include <string.h>
#include <sys/mman.h>

/* The program itself comes first. */
static int move_code(struct dl_phdr_info *program, size_t size, void *unused) {
    size_t page = (size_t)getpagesize();
    (void)size, (void)unused;
    for (const ElfW(Phdr) *segment = program->dlpi_phdr; segment < program->dlpi_phdr + program->dlpi_phnum; segment++) {
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) {
            continue;
        }
        size_t address = program->dlpi_addr + segment->p_vaddr;
        size_t length = (address % page + segment->p_memsz + page - 1) / page * page;
        char *code = (char *)(address - address % page);
        char *copy = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        madvise(copy, length, MADV_HUGEPAGE);
        memcpy(copy, code, length);
        __builtin___clear_cache(copy, copy + length);
        /* mremap tells perf nothing, but a change of protection does. */
        if (mprotect(copy, length, PROT_READ | PROT_WRITE | PROT_EXEC) != 0 ||
            mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, code) != code ||
            mprotect(code, length, PROT_READ | PROT_EXEC) != 0) {
            abort();
        }
    }
    return 1;
}

FRAME static void after_the_move(double seconds) {
    burn(seconds);
}

int main(int count, char **arguments) {
    dl_iterate_phdr(move_code, NULL);
    say("moved");
    after_the_move(count > 1 ? atof(arguments[1]) : 120);
    return 0;
}

/* Loads, runs and unloads each library that it is given, and prints where each one's function was. */
#include "burn.h"
#include <dlfcn.h>

int main(int count, char **arguments) {
    for (int at = 1; at + 1 < count; at += 2) {
        void *library = dlopen(arguments[at], RTLD_NOW);
        void *function = dlsym(library, arguments[at + 1]);
        printf("%p\n", function);
        ((void (*)(void))function)();
        dlclose(library);
    }
    return 0;
}

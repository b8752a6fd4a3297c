/* Does the same work in every kind of thread and process that a profiler has to follow. */
#include "burn.h"
#include <dlfcn.h>
#include <sys/wait.h>

static pthread_barrier_t go;

FRAME static void *in_old_thread(void *unused) {
    pthread_barrier_wait(&go);
    burn(0.4);
    return unused;
}

FRAME static void *in_new_thread(void *unused) {
    burn(0.4);
    return unused;
}

FRAME static void in_old_process(int gate) {
    char byte;
    burn(read(gate, &byte, 1) == 0 ? 0.4 : 0);
    _exit(0);
}

FRAME static void in_fork(void) {
    burn(0.4);
    _exit(0);
}

FRAME static void in_exec(void) {
    burn(0.4);
}

int main(int count, char **arguments) {
    int gate[2];
    if (count > 1 || pipe(gate) != 0) {
        in_exec();
        return 0;
    }
    if (fork() == 0) {
        close(gate[1]);
        in_old_process(gate[0]);
    }
    pthread_barrier_init(&go, NULL, 2);
    pthread_t old = start("old", in_old_thread);
    meet("ready");
    close(gate[1]);
    pthread_barrier_wait(&go);
    pthread_join(old, NULL);
    pthread_join(start("new", in_new_thread), NULL);
    if (fork() == 0) {
        in_fork();
    }
    if (fork() == 0) {
        execl(arguments[0], arguments[0], "again", (char *)NULL);
    }
    void (*in_plugin)(void) = (void (*)(void))dlsym(dlopen("./plugin", RTLD_NOW), "in_plugin");
    in_plugin();
    while (wait(NULL) > 0) {
    }
    return 0;
}

/* Waits for other threads, files and peers, and leaks. Its argument says how. */
#include "burn.h"
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/resource.h>

static pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER, audit = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER, inherited, robust;
static pthread_rwlock_t prices = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t held;
static int child_output, outgoing[2], incoming;
static void *volatile kept;

/* Defines the body of a thread, which stays in its stack while `statement` blocks. */
#define THREAD(name, statement)           \
    FRAME static void *name(void *none) { \
        statement;                        \
        STAY();                           \
        return none;                      \
    }

FRAME static void read_from(int descriptor) {
    char byte;
    if (read(descriptor, &byte, 1) < 0) {
        abort();
    }
}

FRAME static void await_change(void) {
    pthread_mutex_lock(&guard);
    pthread_cond_wait(&changed, &guard);
    pthread_mutex_unlock(&guard);
}

FRAME static void *keep_all(void *none) {
    pthread_mutex_lock(&accounts);
    pthread_mutex_lock(&inherited);
    pthread_mutex_lock(&robust);
    pthread_rwlock_wrlock(&prices);
    pthread_barrier_wait(&held);
    read_from(child_output);
    STAY();
    return none;
}

FRAME static void *keep_audit(void *none) {
    pthread_mutex_lock(&audit);
    pthread_barrier_wait(&held);
    pthread_mutex_lock(&accounts);
    STAY();
    return none;
}

THREAD(want_audit, pthread_mutex_lock(&audit))
THREAD(want_inherited, pthread_mutex_lock(&inherited))
THREAD(want_robust, pthread_mutex_lock(&robust))
THREAD(read_prices, pthread_rwlock_rdlock(&prices))
THREAD(write_prices, pthread_rwlock_wrlock(&prices))
THREAD(call_backend, read_from(outgoing[0]))
THREAD(poll_backend, poll(&(struct pollfd){.fd = outgoing[1], .events = POLLIN}, 1, -1))
THREAD(await_client, read_from(incoming))
THREAD(await_work, await_change())
THREAD(handle_request, await_change())

/* Returns the port. */
static int connect_to_itself(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, 4) ||
        getsockname(listener, (struct sockaddr *)&address, &length)) {
        abort();
    }
    for (int index = 0; index < 2; index++) {
        outgoing[index] = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(outgoing[index], (struct sockaddr *)&address, length)) {
            abort();
        }
    }
    incoming = accept(listener, NULL, NULL);
    return ntohs(address.sin_port);
}

/* Every thread is stuck, and yet there is no cycle. Prints the port. */
static void stuck(void) {
    FILE *child = popen("exec cat", "r");
    child_output = fileno(child);
    int port = connect_to_itself();
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    pthread_mutex_init(&inherited, &attributes);
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&robust, &attributes);
    pthread_barrier_init(&held, NULL, 3);
    start("keeper", keep_all);
    start("middle", keep_audit);
    pthread_barrier_wait(&held);
    void *(*others[])(void *) = {want_audit,   want_inherited, want_robust,  read_prices, write_prices,
                                 call_backend, poll_backend,   await_client, await_work,  handle_request};
    for (size_t index = 0; index < sizeof others / sizeof *others; index++) {
        start("other", others[index]);
    }
    printf("%d\n", port);
    fflush(stdout);
    pause();
    pclose(child);
}

THREAD(consume, for (;;) await_change())

FRAME static void produce(void) {
    burn(0.05);
}

static void signalling(void) {
    start("consumer", consume);
    say("ready");
    for (;;) {
        produce();
        pthread_cond_signal(&changed);
    }
}

FRAME static void hold_long(void) {
    burn(0.009);
}

FRAME static void hold_briefly(void) {
    burn(0.001);
}

/* Each turn begins when the other thread asks for the lock. On a busy machine a short turn would otherwise be
 * over before the other thread had a CPU again, and nobody would have waited for it. */
static void take_turns(void (*hold)(void)) {
    static _Atomic int asking, turns_begun;
    for (;;) {
        asking++;
        pthread_mutex_lock(&accounts);
        asking--;
        int turn = ++turns_begun;
        while (asking == 0) {
            usleep(50);
        }
        hold();
        pthread_mutex_unlock(&accounts);
        while (turns_begun == turn) {
            usleep(50);
        }
    }
}

THREAD(long_holder, take_turns(hold_long))
THREAD(brief_holder, take_turns(hold_briefly))

/* Two threads hold one lock for 9 parts and 1. */
static void turns(void) {
    start("long", long_holder);
    start("brief", brief_holder);
    say("ready");
    pause();
}

static long sleeps(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

FRAME static void commit(int file) {
    if (pwrite(file, "x", 1, 0) != 1 || fsync(file) != 0) {
        abort();
    }
}

/* Says whether this file system makes a thread wait at all. */
static void syncing(void) {
    int file = open("journal", O_WRONLY | O_CREAT, 0600);
    long before = sleeps();
    for (int count = 0; count < 20; count++) {
        commit(file);
    }
    say(sleeps() - before >= 20 ? "waits" : "never waits");
    for (;;) {
        commit(file);
    }
}

FRAME static void use_and_free(void) {
    kept = malloc(65536);
    void *grown = realloc(kept, 131072);
    kept = grown;
    free(kept);
}

FRAME static void leak_by_malloc(void) {
    kept = malloc(4096);
}

FRAME static void leak_by_calloc(void) {
    kept = calloc(10, 100);
}

FRAME static void leak_by_realloc(void) {
    kept = malloc(16);
    void *grown = realloc(kept, 300);
    kept = grown;
}

static void leaking(void) {
    for (int round = 0; round < 50; round++) {
        use_and_free();
        leak_by_malloc();
        leak_by_calloc();
        leak_by_realloc();
    }
}

static void growing(void) {
    say("ready");
    for (;;) {
        kept = malloc(65536);
        memset(kept, 1, 65536);
        usleep(10000);
    }
}

int main(int count, char **arguments) {
    const char *names[] = {"stuck", "signalling", "turns", "syncing", "leaking", "growing"};
    void (*modes[])(void) = {stuck, signalling, turns, syncing, leaking, growing};
    for (size_t index = 0; count > 1 && index < sizeof names / sizeof *names; index++) {
        if (strcmp(arguments[1], names[index]) == 0) {
            modes[index]();
        }
    }
}

/* A program that hangs: it keeps a lock while it calls a backend on loopback, which never answers. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t prices = PTHREAD_MUTEX_INITIALIZER;
static struct sockaddr_in backend = {.sin_family = AF_INET};

__attribute__((noinline)) static void fetch_prices(void) {
    char reply[64];
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(connection, (struct sockaddr *)&backend, sizeof backend) != 0 ||
        read(connection, reply, sizeof reply) < 0)
        perror("backend");
    close(connection);
}

static void *refresh(void *unused) {
    pthread_setname_np(pthread_self(), "refresher");
    pthread_mutex_lock(&prices);
    fetch_prices();
    pthread_mutex_unlock(&prices);
    return unused;
}

static void *quote(void *unused) {
    pthread_setname_np(pthread_self(), "worker");
    for (int request = 0; request < 1000; request++) {
        usleep(10000);
        pthread_mutex_lock(&prices);
        pthread_mutex_unlock(&prices);
    }
    return unused;
}

int main(void) {
    /* This socket stands in for the backend. Nobody accepts its connections. */
    socklen_t length = sizeof backend;
    backend.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&backend, length) != 0 || listen(listener, 1) != 0 ||
        getsockname(listener, (struct sockaddr *)&backend, &length) != 0) {
        perror("listen");
        return 1;
    }

    pthread_t refresher, worker;
    pthread_create(&refresher, NULL, refresh, NULL);
    for (int count = 0; count < 3; count++)
        pthread_create(&worker, NULL, quote, NULL);
    return pthread_join(refresher, NULL);
}

/* A thread for each request, which lives for less than a sampling period. Prints the CPU time of those threads. */
#define STEPS 5000
#include "burn.h"

static double total;

FRAME static void *per_request(void *unused) {
    double began = cpu_seconds();
    burn(0.0006);
    total += cpu_seconds() - began;
    return unused;
}

FRAME static void housekeeping(void) {
    burn(0.0002);
}

int main(int count, char **arguments) {
    for (int requests = count > 1 ? atoi(arguments[1]) : 4000; requests > 0; requests--) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, per_request, NULL) != 0) {
            abort();
        }
        pthread_join(thread, NULL);
        housekeeping();
    }
    printf("%f\n", total);
    return 0;
}

/* Waits for ever with several threads, as a rank of most MPI libraries has. It prints "ready" first. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *wait_for_ever(void *unused) {
    for (;;) pause();
    return unused;
}

int main(void) {
    pthread_t thread;
    for (int i = 0; i < 8; i++)
        if (pthread_create(&thread, NULL, wait_for_ever, NULL)) return 1;
    puts("ready");
    fflush(stdout);
    wait_for_ever(NULL);
}

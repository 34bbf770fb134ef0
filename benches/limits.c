/* Does the least that any launcher must do for a row of benches/launch.
 *
 *   spawn RANKS PROGRAM       start the program that many times, and wait for all
 *   echo NODES RANKS GETS     on each node, one server answers each rank's requests with 200 bytes
 *   relay RANKS FILE          each rank's `cat FILE` crosses two encrypted hops, and is stored between them
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <netinet/in.h>
#include <openssl/evp.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { REQUEST_BYTES = 48, ANSWER_BYTES = 232, BLOCK_BYTES = 256 << 10 };

static int checked(long result) {
    if (result >= 0) return result;
    perror("limits");
    exit(1);
}

/* Waits for every child, and returns 1 if any failed. */
static int reap(void) {
    int status, failed = 0;
    while (wait(&status) > 0) failed |= status != 0;
    return failed;
}

/* Starts a program with `ours` as its descriptor `theirs`. */
static void start(char **words, int ours, int theirs) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (ours != theirs) posix_spawn_file_actions_adddup2(&actions, ours, theirs);
    checked(-posix_spawnp(NULL, words[0], &actions, NULL, words, environ));
}

static void ask(int gets) {
    char bytes[ANSWER_BYTES] = {0};
    while (gets--) checked(write(0, bytes, REQUEST_BYTES)), checked(read(0, bytes, sizeof bytes));
}

static void serve(int ranks, char *gets) {
    int poller = epoll_create1(EPOLL_CLOEXEC), ends[2];
    for (int rank = 0; rank < ranks; rank++) {
        checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
        start((char *[]){"/proc/self/exe", "ask", gets, NULL}, ends[1], 0);
        close(ends[1]);
        epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){EPOLLIN, {.fd = ends[0]}});
    }
    while (ranks) {
        struct epoll_event ready[16];
        char bytes[ANSWER_BYTES];
        for (int index = checked(epoll_wait(poller, ready, 16, -1)); index--;) {
            int rank = ready[index].data.fd;
            if (read(rank, bytes, sizeof bytes) > 0) checked(write(rank, bytes, sizeof bytes));
            else close(rank), ranks--;
        }
    }
    exit(reap());
}

static void connect_on_loopback(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    checked(bind(listener, (void *)&address, length));
    checked(listen(listener, 1));
    getsockname(listener, (void *)&address, &length);
    checked(connect(ends[1] = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, length));
    ends[0] = checked(accept(listener, NULL, NULL));
}

static void write_all(int to, unsigned char *bytes, int length) {
    for (int done = 0; done < length;) done += checked(write(to, bytes + done, length - done));
}

/* Copies a stream in a new process. It decrypts what comes from a socket, and encrypts what goes to one. */
static void hop(int from, int decrypts, int file, int encrypts, int to) {
    if (fork()) return (void)close(from);
    static unsigned char bytes[BLOCK_BYTES], key[32];
    EVP_CIPHER_CTX *in = EVP_CIPHER_CTX_new(), *out = EVP_CIPHER_CTX_new();
    EVP_DecryptInit(in, EVP_aes_256_gcm(), key, key);
    EVP_EncryptInit(out, EVP_aes_256_gcm(), key, key);
    for (int length; (length = checked(read(from, bytes, sizeof bytes)));) {
        if (decrypts) EVP_DecryptUpdate(in, bytes, &length, bytes, length);
        if (file >= 0) write_all(file, bytes, length);
        if (encrypts) EVP_EncryptUpdate(out, bytes, &length, bytes, length);
        write_all(to, bytes, length);
    }
    shutdown(to, SHUT_WR);
    exit(0);
}

static void relay(char *file) {
    int output[2], up[2], down[2];
    checked(pipe2(output, O_CLOEXEC));
    start((char *[]){"cat", file, NULL}, output[1], 1);
    close(output[1]);
    connect_on_loopback(up), connect_on_loopback(down);
    hop(output[0], 0, -1, 1, up[1]);
    hop(up[0], 1, checked(open(".", O_TMPFILE | O_WRONLY, 0600)), 1, down[1]);
    hop(down[0], 1, -1, 0, 1);
}

int main(int count, char **words) {
    if (count < 3) return 2;
    if (!strcmp(words[1], "ask")) return ask(atoi(words[2])), 0;
    for (int left = atoi(words[2]); left--;) {
        if (!strcmp(words[1], "spawn")) start(words + 3, 0, 0);
        else if (!strcmp(words[1], "relay")) relay(words[3]);
        else if (!fork()) serve(atoi(words[3]), words[4]);
    }
    return reap();
}

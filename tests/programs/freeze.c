/* freeze PID main|all: holds the main thread of a process, or all of its threads, as a debugger would.
 * No SIGCONT releases them, so they stand in for threads that are stuck on a file system.
 * It prints "frozen", and ends when the threads have died.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", atoi(argv[1]));
    DIR *threads = opendir(path);
    if (!threads) return perror(path), 1;
    for (struct dirent *entry; (entry = readdir(threads));) {
        int thread = atoi(entry->d_name);
        if (!thread || (thread != atoi(argv[1]) && strcmp(argv[2], "all"))) continue;
        if (ptrace(PTRACE_SEIZE, thread, 0, 0) || ptrace(PTRACE_INTERRUPT, thread, 0, 0) ||
            waitpid(thread, NULL, __WALL) < 0)
            return perror("ptrace"), 1;
    }
    puts("frozen");
    fflush(stdout);
    while (waitpid(-1, NULL, __WALL) > 0) {}
    return 0;
}

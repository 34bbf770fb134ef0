// Shows a process another machine's CPUs, when it is loaded with LD_PRELOAD.
//
// The directory $FAKE_CPUS stands in for /sys/devices/system/cpu, and holds cpu0, cpu1 and so on. A
// process that sets its affinity keeps its real mask. The mask that it asked for is written to the
// file $FAKE_CPUS/mask.PID, as a list of numbers.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char REAL[] = "/sys/devices/system/cpu/cpu";

static const char *redirect(const char *path, char *room) {
    if (strncmp(path, REAL, strlen(REAL)) != 0) return path;
    snprintf(room, PATH_MAX, "%s/cpu%s", getenv("FAKE_CPUS"), path + strlen(REAL));
    return room;
}

static const char *mask_file(pid_t pid, char *room) {
    snprintf(room, PATH_MAX, "%s/mask.%ld", getenv("FAKE_CPUS"), pid ? pid : syscall(SYS_getpid));
    return room;
}

int open64(const char *path, int flags, ...) {
    char room[PATH_MAX];
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return syscall(SYS_openat, AT_FDCWD, redirect(path, room), flags, mode);
}

DIR *opendir(const char *path) {
    char room[PATH_MAX];
    DIR *(*real)(const char *) = dlsym(RTLD_NEXT, "opendir");
    return real(redirect(path, room));
}

// An agent starts its shepherd with no variables, so this passes on the two that load the library.
int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
    char preload[PATH_MAX], cpus[PATH_MAX], *kept[] = {preload, cpus, NULL};
    snprintf(preload, sizeof preload, "LD_PRELOAD=%s", getenv("LD_PRELOAD"));
    snprintf(cpus, sizeof cpus, "FAKE_CPUS=%s", getenv("FAKE_CPUS"));
    __typeof__(posix_spawnp) *real = dlsym(RTLD_NEXT, "posix_spawnp");
    return real(pid, file, actions, attributes, argv, envp[0] ? envp : kept);
}

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
    char path[PATH_MAX];
    CPU_ZERO_S(size, set);
    FILE *file = fopen(mask_file(pid, path), "r");
    if (file) {
        for (int cpu; fscanf(file, "%d,", &cpu) == 1;) CPU_SET_S(cpu, size, set);
        return fclose(file);
    }
    for (int cpu = 0;; cpu++) {
        snprintf(path, sizeof path, "%s/cpu%d", getenv("FAKE_CPUS"), cpu);
        if (access(path, F_OK) != 0) return 0;
        CPU_SET_S(cpu, size, set);
    }
}

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *set) {
    char path[PATH_MAX], list[1024];
    int length = 0;
    for (int cpu = 0; cpu < 128; cpu++) {
        if (CPU_ISSET_S(cpu, size, set)) length += sprintf(list + length, length ? ",%d" : "%d", cpu);
    }
    int file = open64(mask_file(pid, path), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    int failed = write(file, list, length) != length;
    close(file);
    return -failed;
}

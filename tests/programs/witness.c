/* Records that a rank has started, and then runs its program.
 *
 *   witness FILE PROGRAM [ARGS...]
 *
 * It adds the line "ATTEMPT WORLD.RANK NODE alone" to FILE, which all ranks of the job share. The last word is
 * "overlaps" if a rank of another attempt is alive. To know that, each rank locks the byte of FILE whose offset is its
 * attempt, until it dies. It starts no process, so it also works at a limit on pids. If it fails, it exits with 98.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Says whether another rank has locked any of these bytes. A length of 0 has no end. */
static int is_locked(int file, int start, int length) {
    struct flock probe = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    if (fcntl(file, F_OFD_GETLK, &probe)) err(98, "cannot look for locks");
    return probe.l_type != F_UNLCK;
}

int main(int argc, char **argv) {
    if (argc < 3 || !getenv("MPICTL_ATTEMPT")) errx(98, "usage, as a rank: witness FILE PROGRAM [ARGS...]");
    int attempt = atoi(getenv("MPICTL_ATTEMPT"));
    int file = open(argv[1], O_RDWR | O_CREAT | O_APPEND, 0644);
    struct flock own = {.l_type = F_RDLCK, .l_start = attempt, .l_len = 1};
    if (file < 0 || fcntl(file, F_OFD_SETLK, &own)) err(98, "%s", argv[1]);
    int overlaps = is_locked(file, 0, attempt) || is_locked(file, attempt + 1, 0);
    dprintf(file, "%d %s.%s %s %s\n", attempt, getenv("MPICTL_WORLD"), getenv("MPICTL_RANK"), getenv("MPICTL_NODE"),
            overlaps ? "overlaps" : "alone");
    execv(argv[2], argv + 2);
    err(98, "%s", argv[2]);
}

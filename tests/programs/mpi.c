/* The MPI program of the tests and the benchmarks. It is built once for each MPI library.
 *
 *   mpi hello            each rank prints its rank and the world's size
 *   mpi alone            the same, after clearing the launcher's variables, so that no rank wires up
 *   mpi allreduce [FILE] each rank prints those, the sum of rank + 1 over the world, the first rank
 *                        and the number of ranks that share its node, and its host. Given a file,
 *                        it then waits for that to exist, reduces again and prints "done".
 *   mpi barriers FILE    each rank prints its pid and a number after each barrier, until rank 0 finds
 *                        the file
 *   mpi late FILE        rank 0 finalizes at once. Rank 1 answers it for as long as the file is
 *                        missing, and only then finalizes.
 *   mpi abort RANK CODE  that rank writes to stderr and calls MPI_Abort
 *   mpi exit RANK CODE   that rank exits without MPI_Finalize
 *   mpi segv RANK        that rank dies of SIGSEGV
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

static int reduce(int value, MPI_Op operation, MPI_Comm among) {
    int result;
    MPI_Allreduce(&value, &result, 1, MPI_INT, operation, among);
    return result;
}

static void allreduce(const char *gate) {
    MPI_Comm node;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node);
    int sum = reduce(rank + 1, MPI_SUM, MPI_COMM_WORLD);
    int first = reduce(rank, MPI_MIN, node);
    int sharing = reduce(1, MPI_SUM, node);
    MPI_Comm_free(&node);
    char host[256] = {0};
    gethostname(host, sizeof host - 1);
    printf("rank %d of %d: sum %d, node of %d from rank %d, on %s\n", rank, size, sum, sharing,
           first, host);
    fflush(stdout);
    if (gate) {
        while (access(gate, F_OK)) usleep(10000);
        printf("rank %d of %d: done\n", rank, reduce(1, MPI_SUM, MPI_COMM_WORLD));
    }
}

static void pass_barriers(const char *gate) {
    for (int round = 0; !reduce(rank == 0 && !access(gate, F_OK), MPI_MAX, MPI_COMM_WORLD); round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        printf("rank %d of %d, pid %d, round %d\n", rank, size, (int)getpid(), round);
        fflush(stdout);
        usleep(100000);
    }
}

static void finalize_late(const char *gate) {
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d is ready\n", rank);
    fflush(stdout);
    for (int found; rank == 1 && access(gate, F_OK); usleep(10000)) {
        MPI_Iprobe(0, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    }
}

static void fail_as(const char *mode, int code) {
    fprintf(stderr, "rank %d of %d gives up\n", rank, size);
    if (!strcmp(mode, "abort")) MPI_Abort(MPI_COMM_WORLD, code);
    if (!strcmp(mode, "segv")) {
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    exit(code);
}

static void clear_launcher_variables(void) {
    char *path = getenv("PATH"), *home = getenv("HOME"), *temp = getenv("TMPDIR");
    clearenv();
    if (path) setenv("PATH", path, 1);
    if (home) setenv("HOME", home, 1);
    if (temp) setenv("TMPDIR", temp, 1);
}

int main(int argc, char **argv) {
    int alone = argc > 1 && !strcmp(argv[1], "alone");
    if (alone) clear_launcher_variables();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    if (argc < 2 || alone || !strcmp(argv[1], "hello")) {
        printf("rank %d of %d\n", rank, size);
    } else if (!strcmp(argv[1], "allreduce")) {
        allreduce(argv[2]);
    } else if (!strcmp(argv[1], "barriers")) {
        pass_barriers(argv[2]);
    } else if (!strcmp(argv[1], "late")) {
        finalize_late(argv[2]);
    } else {
        MPI_Barrier(MPI_COMM_WORLD);
        /* This reduction makes the failing rank wait until the others have left the barrier. */
        int last = 0;
        if (argc > 2) MPI_Reduce(&rank, &last, 1, MPI_INT, MPI_MAX, atoi(argv[2]), MPI_COMM_WORLD);
        if (argc > 2 && rank == atoi(argv[2])) fail_as(argv[1], argc > 3 ? atoi(argv[3]) : 0);
        /* The others wait outside MPI, so that the library does not notice the loss and fail them too. */
        pause();
    }

    MPI_Finalize();
    return 0;
}

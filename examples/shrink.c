/* Adds up the squares of 1 to 1,000,000 in 200 steps, and replaces the ranks that die on the way.
 * It needs Open MPI 5.
 *
 *   mpicc -O2 -o shrink examples/shrink.c
 *   mpictl run -n 3 --on-rank-failure continue ./shrink
 *
 * Kill any rank meanwhile, or send it SIGUSR2, on which it calls _exit(3). A step takes half a
 * second, or no time once the file that the argument names exists.
 */
#include <mpi.h>
#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { STEPS = 200, TERMS_PER_STEP = 5000 };
enum { STEP, SUM, WANTED_RANKS, FIELDS };

static void leave(int number) {
    (void)number;
    _exit(3);
}

/* Returns whether a call has worked on every rank that is alive. They all get the same answer. */
static int worked(MPI_Comm comm, int result) {
    /* The others may be waiting for us in that call. */
    if (result != MPI_SUCCESS) MPIX_Comm_revoke(comm);
    int everywhere = result == MPI_SUCCESS;
    return MPIX_Comm_agree(comm, &everywhere) == MPI_SUCCESS && everywhere;
}

/* Returns one communicator for both sides of a spawn. Every communicator that is no longer used must be
 * freed, or MPI_Finalize hangs in Open MPI 5.0 once one of its ranks has died. */
static MPI_Comm merge(MPI_Comm both, int is_child) {
    MPI_Comm whole;
    MPI_Intercomm_merge(both, is_child, &whole);
    MPI_Comm_free(&both);
    return whole;
}

/* Returns a communicator of the survivors, followed by new ranks if there is room for them. */
static MPI_Comm repair(MPI_Comm broken, int wanted, char **argv) {
    MPI_Comm left, children;
    int size;
    MPIX_Comm_shrink(broken, &left);
    MPI_Comm_free(&broken);
    MPI_Comm_size(left, &size);
    if (size == wanted) return left;
    int result = MPI_Comm_spawn(argv[0], argv + 1, wanted - size, MPI_INFO_NULL, 0, left, &children,
                                MPI_ERRCODES_IGNORE);
    if (result != MPI_SUCCESS) return left;
    MPI_Comm_free(&left);
    return merge(children, 0);
}

/* Takes the steps that are left. Returns 0 if a rank dies first. */
static int compute(MPI_Comm comm, long long *state, const char *hurry) {
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    if (!worked(comm, MPI_Bcast(state, FIELDS, MPI_LONG_LONG, 0, comm))) return 0;
    printf("rank %d of %d has pid %d on node %s\n", rank, size, getpid(), getenv("MPICTL_NODE"));

    while (state[STEP] < STEPS) {
        long long mine = 0, all, done = state[STEP] * TERMS_PER_STEP;
        for (long long term = done + 1 + rank; term <= done + TERMS_PER_STEP; term += size) {
            mine += term * term;
        }
        if (!hurry || access(hurry, F_OK)) usleep(500000);
        if (!worked(comm, MPI_Allreduce(&mine, &all, 1, MPI_LONG_LONG, MPI_SUM, comm))) return 0;
        state[STEP]++;
        state[SUM] += all;
    }
    if (rank == 0) printf("the sum is %lld, from %d ranks\n", state[SUM], size);
    return 1;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    signal(SIGUSR2, leave);
    setvbuf(stdout, NULL, _IOLBF, 0);

    int size;
    MPI_Comm comm, parents;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_parent(&parents);
    if (parents == MPI_COMM_NULL) MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    else comm = merge(parents, 1);

    long long state[FIELDS] = {0, 0, size};
    for (;;) {
        MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
        if (compute(comm, state, argv[1])) break;
        comm = repair(comm, state[WANTED_RANKS], argv);
    }
    MPI_Comm_free(&comm);
    MPI_Finalize();
    return 0;
}

/* Adds up the squares of 1 to 1,000,000 in 100 steps, and survives losing a node on the way.
 *
 *   mpicc.mpich -O2 -o checkpoint examples/checkpoint.c
 *   mpictl run --nodes 2 --restarts 3 --checkpoint-dir saved --checkpoint-signal USR1 ./checkpoint
 *
 * A lost node gives no warning, so rank 0 saves the sum every ten steps. A timeout does, and then it
 * saves at once. Either way the next attempt or job starts from the last save. The directory must be
 * one that every node sees, or a URI in HDFS or S3. An argument sets the milliseconds that a step
 * takes (default 300).
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { STEPS = 100, TERMS_PER_STEP = 10000, STEPS_PER_SAVE = 10 };
enum { STEP, SUM, FIELDS };

static volatile sig_atomic_t warned;
static char path[4096], draft[4096];

static void warn(int number) { warned = number; }

static void fail(const char *what) {
    perror(what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void load(long long *state) {
    FILE *file = fopen(path, "r");
    if (!file) return;
    if (fscanf(file, "%lld %lld", &state[STEP], &state[SUM]) != FIELDS) fail(path);
    fclose(file);
}

/* Renamed into place, so that a death at any moment leaves one whole checkpoint. */
static void save(const long long *state) {
    FILE *file = fopen(draft, "w");
    if (!file) fail(draft);
    fprintf(file, "%lld %lld\n", state[STEP], state[SUM]);
    if (fflush(file) || fsync(fileno(file)) || fclose(file) || rename(draft, path)) fail(path);
    printf("saved step %lld\n", state[STEP]);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    /* After MPI_Init, where MPICH takes SIGUSR1 for itself. */
    signal(SIGUSR1, warn);
    setvbuf(stdout, NULL, _IOLBF, 0);

    const char *dir = getenv("MPICTL_CHECKPOINT_DIR");
    if (!dir) {
        if (rank == 0) fprintf(stderr, "checkpoint: give `mpictl run` a --checkpoint-dir\n");
        MPI_Finalize();
        return 2;
    }
    snprintf(path, sizeof path, "%s/sum", dir);
    snprintf(draft, sizeof draft, "%s/sum.new", dir);

    long long state[FIELDS] = {0, 0};
    if (rank == 0) load(state);
    MPI_Bcast(state, FIELDS, MPI_LONG_LONG, 0, MPI_COMM_WORLD);
    printf("rank %d of %d starts on node %s at step %lld\n", rank, size, getenv("MPICTL_NODE"), state[STEP]);

    for (int leaving = 0; state[STEP] < STEPS && !leaving;) {
        /* The warning is summed with the work, so that all ranks leave after the same step. */
        long long mine[2] = {0, warned != 0}, all[2];
        long long done = state[STEP] * TERMS_PER_STEP;
        for (long long term = done + 1 + rank; term <= done + TERMS_PER_STEP; term += size) {
            mine[0] += term * term;
        }
        usleep(1000 * (argc > 1 ? atoi(argv[1]) : 300));
        MPI_Allreduce(mine, all, 2, MPI_LONG_LONG, MPI_SUM, MPI_COMM_WORLD);
        state[STEP]++;
        state[SUM] += all[0];
        leaving = all[1] > 0;
        if (rank == 0 && (leaving || state[STEP] % STEPS_PER_SAVE == 0)) save(state);
    }

    if (rank == 0 && state[STEP] == STEPS) printf("the sum is %lld\n", state[SUM]);
    MPI_Finalize();
    return 0;
}

/* Each rank prints before and after MPI_Init, and flushes nothing. With an argument, rank 0 then dies of SIGKILL. The
 * ranks otherwise wait until they are stopped. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size;
    printf("%d arguments\n", argc);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("rank %d of %d\n", rank, size);
    puts("a plain line");
    fputs("unfinished", stderr);
    MPI_Barrier(MPI_COMM_WORLD);
    if (argc > 1 && rank == 0) raise(SIGKILL);
    pause();
}

/* stuck RANK: that rank waits in read() for ever, and the others wait for it at a barrier. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((noipa)) static void load(void) {
    int ends[2];
    char byte;
    if (pipe(ends) || read(ends[0], &byte, 1) < 0) exit(1);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("rank %d of %d\n", rank, size);
    fflush(stdout);
    if (argc > 1 && rank == atoi(argv[1])) load();
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}

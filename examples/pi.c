/* Computes pi as the integral of 4 / (1 + x^2) from 0 to 1, with the slices dealt out to the ranks.
 *
 *   mpicc.mpich -O2 -o pi examples/pi.c
 *   mpictl run --local-agents 3 -n 6 ./pi
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SLICES = 10000000 };

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    double part = 0;
    for (int slice = rank; slice < SLICES; slice += size) {
        double x = (slice + 0.5) / SLICES;
        part += 4 / (1 + x * x);
    }
    part /= SLICES;

    const char *node = getenv("MPICTL_NODE");
    printf("rank %d of %d, on node %s, adds %.6f\n", rank, size, node ? node : "?", part);
    fflush(stdout);

    double pi;
    MPI_Reduce(&part, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("pi is about %.10f\n", pi);

    MPI_Finalize();
    return 0;
}

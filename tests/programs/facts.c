/* Each rank of an Open MPI program prints one line, with all that the library learnt from its launcher. */
#include <mpi.h>
#include <stdio.h>

static void print_split(const char *name, int type) {
    MPI_Comm part;
    int size = 0;
    MPI_Comm_split_type(MPI_COMM_WORLD, type, 0, MPI_INFO_NULL, &part);
    if (part != MPI_COMM_NULL) MPI_Comm_size(part, &size);
    printf(" %s=%d", name, size);
}

static void print_attribute(const char *name, int key) {
    int *value, found;
    MPI_Comm_get_attr(MPI_COMM_WORLD, key, &value, &found);
    printf(" %s=%d", name, found ? *value : -1);
}

static void print_info(const char *key) {
    char value[MPI_MAX_INFO_VAL] = "";
    int found;
    MPI_Info_get(MPI_INFO_ENV, key, sizeof value - 1, value, &found);
    printf(" %s=[%s]", key, value);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("rank %d of %d:", rank, size);
    print_split("node", MPI_COMM_TYPE_SHARED);
    print_split("numa", OMPI_COMM_TYPE_NUMA);
    print_split("socket", OMPI_COMM_TYPE_SOCKET);
    print_split("l3", OMPI_COMM_TYPE_L3CACHE);
    print_split("l2", OMPI_COMM_TYPE_L2CACHE);
    print_split("l1", OMPI_COMM_TYPE_L1CACHE);
    print_split("core", OMPI_COMM_TYPE_CORE);
    print_split("thread", OMPI_COMM_TYPE_HWTHREAD);
    print_attribute("app", MPI_APPNUM);
    print_attribute("universe", MPI_UNIVERSE_SIZE);
    const char *keys[] = {"command", "argv", "maxprocs", "wdir", "arch", "ompi_num_apps", "ompi_first_rank", "ompi_np"};
    for (size_t index = 0; index < sizeof keys / sizeof *keys; index++) print_info(keys[index]);
    printf("\n");
    return MPI_Finalize();
}

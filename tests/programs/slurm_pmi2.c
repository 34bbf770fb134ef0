/* A client of Slurm's libpmi2, which has its own dialect of PMI-2. It makes the calls that GASNet
 * and Chapel make, and then tries names and spawn, unless it is given "-nl" as a locale is.
 * Given "abort", rank 1 aborts.
 */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(call) ((call) == PMI2_SUCCESS ? 0 : (fprintf(stderr, "%s failed\n", #call), exit(1), 0))

static void spawn(const char *program) {
    const char *words[] = {"c;d e", NULL}, **lists[] = {words};
    int lengths[] = {1}, ranks[] = {2}, hints[] = {0}, errors[2];
    char job[256];
    MUST(PMI2_Job_Spawn(1, &program, lengths, lists, ranks, hints, NULL, 0, NULL, job, sizeof job,
                        errors));
}

int main(int argc, char **argv) {
    int spawned, size, rank, app, length, found;
    MUST(PMI2_Init(&spawned, &size, &rank, &app));
    if (spawned) {
        printf("child %d of %d: %s\n", rank, size, argv[1]);
        return PMI2_Finalize();
    }
    if (argc > 1 && !strcmp(argv[1], "abort")) {
        if (rank == 1) PMI2_Abort(1, "giving; up");
        pause();
    }

    char key[PMI2_MAX_KEYLEN], value[PMI2_MAX_VALLEN], neighbour[PMI2_MAX_VALLEN], port[64];
    snprintf(key, sizeof key, "key%d", rank);
    snprintf(value, sizeof value, ";\\ =%d;;", rank);
    MUST(PMI2_KVS_Put(key, value));
    if (rank % 2) MUST(PMI2_Info_PutNodeAttr("odd", key));
    if (rank == 0) MUST(PMI2_Nameserv_publish("service", NULL, "p;q"));
    MUST(PMI2_KVS_Fence());

    snprintf(key, sizeof key, "key%d", size - 1 - rank);
    MUST(PMI2_KVS_Get(NULL, PMI2_ID_NULL, key, value, sizeof value, &length));
    if (argc > 1 && !strcmp(argv[1], "-nl")) {
        printf("locale %d of %d: [%s]\n", rank, size, value);
        return PMI2_Finalize();
    }
    MUST(PMI2_Info_GetNodeAttr("odd", neighbour, sizeof neighbour, &found, 1));
    MUST(PMI2_Nameserv_lookup("service", NULL, port, sizeof port));
    printf("rank %d of %d: [%s] %s %s\n", rank, size, value, neighbour, port);
    if (rank == 0) spawn(argv[0]);
    return PMI2_Finalize();
}

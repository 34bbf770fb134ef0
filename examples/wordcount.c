/* Counts words. Each rank reads its own part of the text, and rank 0 writes the totals.
 *
 *   mpicc.mpich -O2 -o wordcount examples/wordcount.c
 *   mpictl run -n 6 --file wordcount --stage-split IN=hdfs:///books --stage-join IN \
 *       --stage-out OUT=hdfs:///counts ./wordcount {IN} {OUT}/words.txt
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A longer word is cut into several. */
typedef struct {
    char word[56];
    long count;
} Tally;

static void fail(const char *what) {
    perror(what);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static Tally *resize(Tally *tallies, int length) {
    tallies = realloc(tallies, (length + 1) * sizeof(Tally));
    if (!tallies) fail("realloc");
    return tallies;
}

static int by_word(const void *a, const void *b) {
    return strcmp(((const Tally *)a)->word, ((const Tally *)b)->word);
}

/* Sorts the tallies and adds up those of the same word. Returns how many are left. */
static int combine(Tally *tallies, int length) {
    qsort(tallies, length, sizeof(Tally), by_word);
    int kept = 0;
    for (int index = 0; index < length; index++) {
        if (kept > 0 && by_word(&tallies[kept - 1], &tallies[index]) == 0)
            tallies[kept - 1].count += tallies[index].count;
        else
            tallies[kept++] = tallies[index];
    }
    return kept;
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3) {
        if (rank == 0) fprintf(stderr, "usage: wordcount INPUT OUTPUT\n");
        MPI_Finalize();
        return 2;
    }

    FILE *input = fopen(argv[1], "r");
    if (!input) fail(argv[1]);
    int length = 0, room = 1024;
    Tally *own = resize(NULL, room), next = {.count = 1};
    while (fscanf(input, "%55s", next.word) == 1) {
        own[length++] = next;
        if (length == room && (length = combine(own, length)) > room / 2) own = resize(own, room *= 2);
    }
    length = combine(own, length);

    MPI_Datatype type;
    MPI_Type_contiguous(sizeof(Tally), MPI_BYTE, &type);
    MPI_Type_commit(&type);
    int lengths[size], starts[size], total = 0;
    MPI_Allgather(&length, 1, MPI_INT, lengths, 1, MPI_INT, MPI_COMM_WORLD);
    for (int other = 0; other < size; total += lengths[other++]) starts[other] = total;
    Tally *all = resize(NULL, rank == 0 ? total : 0);
    MPI_Gatherv(own, length, type, all, lengths, starts, type, 0, MPI_COMM_WORLD);

    if (rank == 0) {
        total = combine(all, total);
        FILE *output = fopen(argv[2], "w");
        if (!output) fail(argv[2]);
        for (int index = 0; index < total; index++) fprintf(output, "%s\t%ld\n", all[index].word, all[index].count);
        if (fclose(output)) fail(argv[2]);
        printf("%d ranks found %d different words\n", size, total);
    }
    MPI_Type_free(&type);
    MPI_Finalize();
    return 0;
}

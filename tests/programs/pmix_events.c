/* A PMIx client with no MPI library behind it. Rank 1 kills itself, and rank 2 exits with 3. The others
 * print the events that tell them so, then one that rank 0 raises, and then meet in two fences that name
 * the dead. With an argument, rank 1 exits before it connects. */
#include <pmix.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OWN_EVENT = PMIX_EXTERNAL_ERR_BASE - 1, MAX_RANKS = 16 };

static pmix_proc_t me;
static atomic_int deaths, own_events;

static void check(pmix_status_t status, const char *what) {
    if (status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED) return;
    fprintf(stderr, "rank %u: %s: %s\n", me.rank, what, PMIx_Error_string(status));
    PMIx_Abort(99, what, NULL, 0);
}

static void hear(size_t handler, pmix_status_t status, const pmix_proc_t *source, pmix_info_t infos[],
                 size_t count, pmix_info_t *results, size_t result_count,
                 pmix_event_notification_cbfunc_fn_t done, void *context) {
    (void)handler, (void)results, (void)result_count;
    for (size_t index = 0; index < count; index++) {
        pmix_value_t *value = &infos[index].value;
        if (PMIX_CHECK_KEY(&infos[index], PMIX_EVENT_AFFECTED_PROC)) {
            printf("%u: status %d for rank %u\n", me.rank, status, value->data.proc->rank);
            deaths++;
        } else if (PMIX_CHECK_KEY(&infos[index], "answer")) {
            printf("%u: rank %u says %u\n", me.rank, source->rank, value->data.uint32);
            own_events++;
        }
    }
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, context);
}

int main(int argc, char **argv) {
    (void)argv;
    int size = atoi(getenv("MPICTL_SIZE"));
    if (argc > 1 && atoi(getenv("MPICTL_RANK")) == 1) return 3;
    setvbuf(stdout, NULL, _IOLBF, 0);
    check(PMIx_Init(&me, NULL, 0), "init");
    pmix_status_t codes[] = {PMIX_ERR_PROC_ABORTED_BY_SIG, PMIX_ERR_PROC_TERM_WO_SYNC, OWN_EVENT};
    if (PMIx_Register_event_handler(codes, 3, NULL, 0, hear, NULL, NULL) < 0) return 99;
    check(PMIx_Fence(NULL, 0, NULL, 0), "the first fence");
    if (me.rank == 1) raise(SIGKILL);
    if (me.rank == 2) _exit(3);

    while (deaths < 2) usleep(1000);
    if (me.rank == 0) {
        static pmix_info_t info;
        uint32_t answer = 42;
        PMIx_Info_load(&info, "answer", &answer, PMIX_UINT32);
        check(PMIx_Notify_event(OWN_EVENT, &me, PMIX_RANGE_SESSION, &info, 1, NULL, NULL), "notify");
    }
    while (own_events < 1) usleep(1000);

    check(PMIx_Fence(NULL, 0, NULL, 0), "the fence of the world");
    pmix_proc_t all[MAX_RANKS];
    for (int rank = 0; rank < size; rank++) PMIX_LOAD_PROCID(&all[rank], me.nspace, rank);
    check(PMIx_Fence(all, size, NULL, 0), "the fence of a list");
    check(PMIx_Finalize(NULL, 0), "finalize");
    printf("%u: done, of %d\n", me.rank, size);
    return 0;
}

/* MPI's dynamic side: spawn, published names and sessions. Each argument is a step that every rank
 * takes, in order. A step that fails says so, and the program goes on.
 *
 *   program=P wdir=D path=D host=H   describe the next command; the program defaults to this one
 *   hold=FILE      its children wait for FILE, and then look up the name "greeting"
 *   add=N          a command of N ranks, for a later spawn
 *   spawn=N        one more command, and then MPI_Comm_spawn or MPI_Comm_spawn_multiple
 *   publish=NAME   by the first rank, as is unpublish=NAME
 *   lookup=NAME    by the last rank
 *   accept=FILE    opens a port, makes FILE a symbolic link to its name, and accepts one connection
 *   connect=FILE   waits for FILE, and connects to the port that it names
 *   wait=FILE      says "waiting", and waits for FILE to exist
 *   universe       prints MPI_UNIVERSE_SIZE
 *   session        alone: reduces over mpi://WORLD, without MPI_Init
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_COMMANDS = 4 };

static int rank, size;
static char *self;
static int commands, counts[MAX_COMMANDS];
static char *programs[MAX_COMMANDS], *arguments[MAX_COMMANDS][3];
static MPI_Info hints[MAX_COMMANDS];

static int count_members(MPI_Comm comm) {
    int one = 1, members;
    MPI_Allreduce(&one, &members, 1, MPI_INT, MPI_SUM, comm);
    return members;
}

static int attribute(int key) {
    int *value, found;
    MPI_Comm_get_attr(MPI_COMM_WORLD, key, &value, &found);
    return found ? *value : -1;
}

static void await(const char *file) {
    while (access(file, F_OK)) usleep(10000);
}

/* Counts the ranks of the parent and child worlds together, and then disconnects them. */
static int meet(MPI_Comm other, int is_child) {
    MPI_Comm both;
    MPI_Intercomm_merge(other, is_child, &both);
    int members = count_members(both);
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(&other);
    return members;
}

static void lookup(const char *name) {
    char port[MPI_MAX_PORT_NAME] = {0};
    int failed = MPI_Lookup_name(name, MPI_INFO_NULL, port);
    printf("lookup %s: %s\n", name, failed ? "failed" : port);
}

static void be_child(MPI_Comm parents, const char *word, const char *gate) {
    int together = meet(parents, 1);
    char dir[4096];
    printf("child %d of %d, %d together, app %d, \"%s\", on %s in %s\n", rank, size, together,
           attribute(MPI_APPNUM), word, getenv("MPICTL_NODE"),
           strrchr(getcwd(dir, sizeof dir), '/') + 1);
    if (gate) {
        await(gate);
        if (count_members(MPI_COMM_WORLD) == rank + 1) lookup("greeting");
    }
}

static void begin_command(void) {
    programs[commands] = self;
    arguments[commands][0] = "a b=c";
    arguments[commands][1] = NULL;
    MPI_Info_create(&hints[commands]);
}

static void spawn(void) {
    MPI_Comm children;
    char **lists[] = {arguments[0], arguments[1], arguments[2], arguments[3]};
    int failed = commands == 1
        ? MPI_Comm_spawn(programs[0], lists[0], counts[0], hints[0], 0, MPI_COMM_WORLD, &children,
                         MPI_ERRCODES_IGNORE)
        : MPI_Comm_spawn_multiple(commands, programs, lists, counts, hints, 0, MPI_COMM_WORLD,
                                  &children, MPI_ERRCODES_IGNORE);
    int together = failed ? 0 : meet(children, 0);
    if (rank == 0 && failed) printf("spawn failed\n");
    if (rank == 0 && !failed) printf("%d parents, %d together\n", size, together);
    while (commands) MPI_Info_free(&hints[--commands]);
}

static void accept_one(const char *file) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm other;
    MPI_Open_port(MPI_INFO_NULL, port);
    if (symlink(port, file)) exit(1);
    int failed = MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
    printf("accepted %d together\n", failed ? 0 : meet(other, 0));
}

static void connect_to(const char *file) {
    char port[MPI_MAX_PORT_NAME] = {0};
    MPI_Comm other;
    while (readlink(file, port, sizeof port - 1) < 0) usleep(10000);
    if (MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other)) {
        printf("connect failed\n");
    } else {
        printf("connected %d together\n", meet(other, 1));
    }
}

static void take(const char *step, char *value) {
    if (!strcmp(step, "program")) {
        programs[commands] = value;
    } else if (!strcmp(step, "hold")) {
        arguments[commands][1] = value;
    } else if (!strcmp(step, "add") || !strcmp(step, "spawn")) {
        counts[commands++] = atoi(value);
        if (!strcmp(step, "spawn")) spawn();
        begin_command();
    } else if (!strcmp(step, "publish") || !strcmp(step, "unpublish")) {
        char port[MPI_MAX_PORT_NAME];
        snprintf(port, sizeof port, "port-of-%s", value);
        if (rank == 0) {
            int failed = *step == 'p' ? MPI_Publish_name(value, MPI_INFO_NULL, port)
                                      : MPI_Unpublish_name(value, MPI_INFO_NULL, port);
            printf("%s %s: %s\n", step, value, failed ? "failed" : "done");
        }
        MPI_Barrier(MPI_COMM_WORLD);
    } else if (!strcmp(step, "lookup")) {
        if (rank == size - 1) lookup(value);
        MPI_Barrier(MPI_COMM_WORLD);
    } else if (!strcmp(step, "accept")) {
        accept_one(value);
    } else if (!strcmp(step, "connect")) {
        connect_to(value);
    } else if (!strcmp(step, "wait")) {
        if (rank == 0) printf("waiting\n");
        await(value);
    } else if (!strcmp(step, "universe")) {
        printf("universe of %d\n", attribute(MPI_UNIVERSE_SIZE));
    } else {
        MPI_Info_set(hints[commands], step, value);
    }
}

static int session(void) {
#ifdef MPI_SESSION_NULL
    MPI_Session session;
    MPI_Group group;
    MPI_Comm world;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &world);
    MPI_Comm_rank(world, &rank);
    printf("rank %d of %d\n", rank, count_members(world));
    MPI_Comm_free(&world);
    MPI_Group_free(&group);
    return MPI_Session_finalize(&session);
#else
    fprintf(stderr, "this library has no sessions\n");
    return 1;
#endif
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc > 1 && !strcmp(argv[1], "session")) return session();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);

    MPI_Comm parents;
    MPI_Comm_get_parent(&parents);
    if (parents != MPI_COMM_NULL) {
        be_child(parents, argv[1], argv[2]);
    } else {
        self = argv[0];
        begin_command();
        for (int index = 1; index < argc; index++) {
            char *value = argv[index];
            char *step = strsep(&value, "=");
            take(step, value);
        }
        MPI_Info_free(&hints[commands]);
    }
    return MPI_Finalize();
}

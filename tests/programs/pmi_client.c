/* A PMI-1 client with no MPI library behind it, for the tests and the benchmarks.
 *
 * Each argument is a step, [RANK:]NAME[=VALUE]; a step with a rank is taken by that rank alone.
 * Any answer that is wrong ends the process with code 99.
 *
 *   init  barrier  finalize  abort=CODE    the requests of those names
 *   exchange=BYTES   put a value of that size, wait at a barrier, get and check every rank's
 *   fill=KIB         put about that much, which the next barrier carries
 *   rounds=N         N times: put, barrier, get and check the next rank's value
 *   busy=FILE        rounds with numbered lines between them, until rank 0 finds the file
 *   outlive=FILE     the same for a job that goes on without dead ranks, until any rank finds the file
 *   pace=MS          the pause after each round of a later busy; the default is 20
 *   spawn=N,WORD...  start a world of N ranks that run these words
 *   copy=FILE,DIR    write a line with the attempt, and then FILE, to DIR/RANK
 *   notice           from now on, write "ATTEMPT RANK got SIGWINCH" to stderr for each such signal
 *   mapping          print PMI_process_mapping
 *   dead             print "RANK: dead [LIST]" from PMI_dead_processes
 *   catch  caught    from now on, note SIGUSR1; wait until one has come
 *   lines=N          print N numbered lines of 80 bytes, in writes that ignore their ends
 *   say=TEXT         print a line
 *   await=FILE       wait until the file exists
 *   exit=CODE  raise=SIGNAL  pause
 */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LINE = 2048, MAX_VALUE = 1000 };

static int rank, size, server, pace_ms = 20;
static int may_be_missing;
static FILE *replies;
static char kvs[MAX_LINE], signal_notice[MAX_LINE];

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "pmi_client: rank %d: %s: %s\n", rank, what, detail);
    exit(99);
}

static int variable(const char *name) {
    const char *value = getenv(name);
    if (!value) fail("not set", name);
    return atoi(value);
}

/* Sends one request, and returns the reply. The next call overwrites it. */
static const char *ask(const char *format, ...) {
    static char reply[MAX_LINE];
    char request[MAX_LINE];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(request, sizeof request, format, arguments);
    va_end(arguments);
    if (write(server, request, length) != length) fail("cannot send", request);
    if (!fgets(reply, sizeof reply, replies)) fail("no reply to", request);
    reply[strcspn(reply, "\n")] = '\0';
    if (!may_be_missing && strstr(reply, " rc=") && !strstr(reply, " rc=0")) fail(reply, request);
    return reply;
}

static const char *field(const char *reply, const char *label) {
    static char value[MAX_LINE];
    const char *start = strstr(reply, label);
    if (!start) fail(label, reply);
    start += strlen(label);
    snprintf(value, sizeof value, "%.*s", (int)strcspn(start, " "), start);
    return value;
}

static const char *get_if_there(const char *key) {
    may_be_missing = 1;
    const char *reply = ask("cmd=get kvsname=%s key=%s\n", kvs, key);
    may_be_missing = 0;
    return strstr(reply, " rc=0") ? field(reply, " value=") : NULL;
}

static void init(void) {
    ask("cmd=init pmi_version=1 pmi_subversion=1\n");
    ask("cmd=get_maxes\n");
    strcpy(kvs, field(ask("cmd=get_my_kvsname\n"), " kvsname="));
}

static void barrier(void) { ask("cmd=barrier_in\n"); }

static const char *value_of(int owner, int round, int bytes) {
    static char value[MAX_VALUE + 1];
    int used = sprintf(value, "%d.%d.", owner, round);
    while (used < bytes && used < MAX_VALUE) value[used++] = 'a' + owner % 26;
    value[used] = '\0';
    return value;
}

static void put(int round, int bytes) {
    ask("cmd=put kvsname=%s key=k%d.%d value=%s\n", kvs, rank, round, value_of(rank, round, bytes));
}

static void check(int owner, int round, int bytes) {
    const char *got = field(ask("cmd=get kvsname=%s key=k%d.%d\n", kvs, owner, round), " value=");
    if (strcmp(got, value_of(owner, round, bytes))) fail("wrong value", got);
}

/* Returns "ATTEMPT RANK". A spawned rank is written WORLD.RANK. */
static const char *who(void) {
    static char name[64];
    int attempt = variable("MPICTL_ATTEMPT"), world = variable("MPICTL_WORLD");
    if (world) sprintf(name, "%d %d.%d", attempt, world, rank);
    else sprintf(name, "%d %d", attempt, rank);
    return name;
}

/* Passes a barrier, and returns whether rank 0 had found the file. */
static int meet_all(const char *file, int round) {
    put(round, 0);
    if (rank == 0) ask("cmd=put kvsname=%s key=over%d value=%d\n", kvs, round, !access(file, F_OK));
    barrier();
    check((rank + 1) % size, round, 0);
    return atoi(field(ask("cmd=get kvsname=%s key=over%d\n", kvs, round), " value="));
}

/* Passes a barrier, and returns whether any rank had found the file. */
static int meet_survivors(const char *file, int round) {
    char key[32];
    sprintf(key, "over%d", round);
    if (!access(file, F_OK)) ask("cmd=put kvsname=%s key=%s value=1\n", kvs, key);
    barrier();
    return get_if_there(key) != NULL;
}

/* Meets the other ranks and prints numbered lines until the file is found. A line is "ATTEMPT RANK NUMBER
 * FILLER", and the last has "end" for its filler. A round's lines fit in one atomic write, so a rank
 * that is killed leaves no partial line. */
static void keep_busy(int (*meet)(const char *, int), const char *file, int *round) {
    const char *me = who();
    int line = 0;
    for (int over = 0; !over; usleep(pace_ms * 1000)) {
        over = meet(file, ++*round);
        for (int count = 0; count < 20; count++) printf("%s %d %060d\n", me, line++, 0);
        fflush(stdout);
    }
    printf("%s %d end\n", me, line);
}

static void spawn(char *words) {
    const char *ranks = strsep(&words, ","), *program = strsep(&words, ",");
    char *arguments;
    size_t length;
    FILE *list = open_memstream(&arguments, &length);
    int count = 0;
    while (words) fprintf(list, "arg%d=%s\n", ++count, strsep(&words, ","));
    fclose(list);
    ask("mcmd=spawn\nnprocs=%s\nexecname=%s\ntotspawns=1\nspawnssofar=1\nargcnt=%d\n%s"
        "preput_num=0\ninfo_num=0\nendcmd\n", ranks, program, count, arguments);
    free(arguments);
}

static void copy(char *words) {
    const char *source = strsep(&words, ",");
    char target[MAX_LINE], buffer[1 << 16];
    snprintf(target, sizeof target, "%s/%d", words, rank);
    FILE *from = fopen(source, "r"), *to = fopen(target, "wx");
    if (!from || !to) fail("cannot open", from ? target : source);
    fprintf(to, "%d\n", variable("MPICTL_ATTEMPT"));
    for (size_t got; (got = fread(buffer, 1, sizeof buffer, from));) fwrite(buffer, 1, got, to);
    if (ferror(from) || ferror(to) || fclose(from) || fclose(to)) fail("cannot copy", source);
}

static void write_signal_notice(int number) {
    if (write(STDERR_FILENO, signal_notice, strlen(signal_notice)) < 0) _exit(128 + number);
}

static void do_nothing(int number) { (void)number; }

static void take(const char *name, char *value) {
    static int round;
    sigset_t sigusr1;
    sigemptyset(&sigusr1);
    sigaddset(&sigusr1, SIGUSR1);
    int number = atoi(value);
    if (!strcmp(name, "init")) {
        init();
    } else if (!strcmp(name, "barrier")) {
        barrier();
    } else if (!strcmp(name, "finalize")) {
        ask("cmd=finalize\n");
    } else if (!strcmp(name, "abort")) {
        dprintf(server, "cmd=abort exitcode=%d\n", number);
        pause();
    } else if (!strcmp(name, "exchange")) {
        put(++round, number);
        barrier();
        for (int owner = 0; owner < size; owner++) check(owner, round, number);
    } else if (!strcmp(name, "fill")) {
        for (int done = 0; done < number; done++) put(++round, MAX_VALUE);
    } else if (!strcmp(name, "rounds")) {
        for (int done = 0; done < number; done++) {
            put(++round, 0);
            barrier();
            check((rank + 1) % size, round, 0);
        }
    } else if (!strcmp(name, "busy")) {
        keep_busy(meet_all, value, &round);
    } else if (!strcmp(name, "outlive")) {
        keep_busy(meet_survivors, value, &round);
    } else if (!strcmp(name, "dead")) {
        const char *list = get_if_there("PMI_dead_processes");
        printf("%d: dead [%s]\n", rank, list ? list : "");
    } else if (!strcmp(name, "catch")) {
        signal(SIGUSR1, do_nothing);
        sigprocmask(SIG_BLOCK, &sigusr1, NULL);
    } else if (!strcmp(name, "caught")) {
        sigwait(&sigusr1, &number);
    } else if (!strcmp(name, "raise")) {
        raise(number);
    } else if (!strcmp(name, "pace")) {
        pace_ms = number;
    } else if (!strcmp(name, "spawn")) {
        spawn(value);
    } else if (!strcmp(name, "copy")) {
        copy(value);
    } else if (!strcmp(name, "notice")) {
        sprintf(signal_notice, "%s got SIGWINCH\n", who());
        signal(SIGWINCH, write_signal_notice);
    } else if (!strcmp(name, "mapping")) {
        puts(field(ask("cmd=get kvsname=%s key=PMI_process_mapping\n", kvs), " value="));
    } else if (!strcmp(name, "lines")) {
        char filler[64] = {0};
        memset(filler, 'a' + rank % 26, 63);
        for (int line = 0; line < number; line++) printf("%05d %09d %s\n", rank, line, filler);
    } else if (!strcmp(name, "say")) {
        puts(value);
    } else if (!strcmp(name, "await")) {
        while (access(value, F_OK)) usleep(10000);
    } else if (!strcmp(name, "exit")) {
        exit(number);
    } else if (!strcmp(name, "pause")) {
        pause();
    } else {
        fail("no such step", name);
    }
    fflush(stdout);
}

int main(int argc, char **argv) {
    rank = variable("PMI_RANK");
    size = variable("PMI_SIZE");
    server = variable("PMI_FD");
    replies = fdopen(server, "r");
    if (!replies) fail("not open", "PMI_FD");

    for (int index = 1; index < argc; index++) {
        char *name;
        long chosen = strtol(argv[index], &name, 10);
        if (*name == ':') {
            if (chosen != rank) continue;
            name++;
        }
        char *value = strchr(name, '=');
        if (value) *value++ = '\0';
        take(name, value ? value : "");
    }
    return 0;
}

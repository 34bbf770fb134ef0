//! Tests what is particular to PMIx: the server that starts on demand, its port, its files and its death.
//! What Open MPI has in common with other libraries is in `libraries`.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{
    Client, Cluster, GATE, Library, Process, Sandbox, assert_mentions, root, wait_until,
};

/// Makes two tests of each function, for Open MPI 4 and 5, given tests/programs/mpi.c.
macro_rules! with_open_mpi_4_and_5 {
    ($(fn $name:ident($sandbox:ident, $program:ident) $body:block)*) => {$(
        fn $name($sandbox: &Sandbox, $program: &Path) $body

        mod $name {
            use super::{Library, Sandbox};

            #[test]
            fn open_mpi_4() {
                let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
                super::$name(&Sandbox::new(), &program);
            }

            #[test]
            fn open_mpi_5() {
                let Some(program) = Library::OpenMpi5.program("mpi") else { return };
                super::$name(&Sandbox::new(), &program);
            }
        }
    )*};
}

/// Lists the sandbox's PMIx sidecars.
fn servers(sandbox: &Sandbox) -> Vec<Pid> {
    let is_server = |pid: &Pid| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it == b"mpictl\0pmix\0")
    };
    sandbox.mpictl_processes().into_iter().filter(is_server).collect()
}

/// Starts a job, and waits until all ranks have reduced. They go on when the file `go` exists.
fn start_and_reduce(client: &Client, ranks: usize, program: &Path) -> Process {
    let mut run = client.run(&format!("-n {ranks}")).arg(program).words("allreduce go").start();
    run.wait_for_output(&format!("of {ranks}: sum"), ranks);
    run
}

fn mapped_files(pid: Pid) -> Vec<PathBuf> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

/// Lists the entries of /dev/shm that are named after the job.
fn in_shared_memory(job: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.to_string_lossy().contains(job)).collect()
}

with_open_mpi_4_and_5! {
    fn a_rank_that_fails_is_named(sandbox, program) {
        let client = sandbox.client().running_with("--local-agents 2");
        for (mode, code, reason, cause) in [
            ("exit 1 0", 1, "no_finalize", "exited without calling MPI_Finalize"),
            ("segv 1", 139, "rank_signal", "was killed by SIGSEGV"),
        ] {
            let run = client.run("-n 2").arg(program).words(mode);
            let outcome = run.under(&["prlimit", "--core=0"]).finish();
            client.assert_failed(&outcome, code, reason).assert_blames(1, cause);
            assert_mentions(&outcome.stderr, &["rank 1 of 2 gives up"]);
        }
        let outcome = client.run("-n 2").sh(r#"[ $MPICTL_RANK = 1 ] || exec "$0""#).arg(program).finish();
        client.assert_failed(&outcome, 1, "no_finalize").assert_blames(1, "exited without joining");
    }

    fn ranks_fetch_each_others_addresses_when_no_fence_carries_them(sandbox, program) {
        let direct = "--env OMPI_MCA_pmix_base_async_modex=1 --env OMPI_MCA_pmix_base_collect_data=0";
        let run = sandbox.client().run("--local-agents 3").words(direct).arg(program);
        assert_eq!(run.arg("allreduce").succeed().matches("of 3: sum 6, node of 1").count(), 3);
    }

    fn the_server_is_the_ranks_own_library_and_its_death_fails_the_job(sandbox, program) {
        let client = sandbox.client();
        let run = start_and_reduce(&client, 2, program);
        let (job, [server]) = (client.running_job(), servers(sandbox).try_into().unwrap());
        let files = mapped_files(client.rank_pids(&job)[0]);
        let library = files.iter().find(|file| file.to_string_lossy().contains("/libpmix.so"));
        assert!(mapped_files(server).contains(library.unwrap()));
        assert!(files.iter().any(|file| file.ends_with("hwloc.sm")), "no shared topology");
        let [directory] = in_shared_memory(&job).try_into().unwrap();
        let mut segments = files.iter().filter(|file| file.starts_with("/dev/shm")).peekable();
        assert!(segments.peek().is_some() && segments.all(|file| file.starts_with(&directory)));

        kill(server, Signal::SIGKILL).unwrap();
        let ended = client.assert_failed(&run.finish(), 125, "internal");
        assert_mentions(ended.message(), &[&format!("the PMIx server (pid {server}) was killed by SIGKILL")]);
        assert!(!directory.exists());
    }

    fn a_server_that_cannot_start_fails_the_job_before_any_rank_runs_alone(sandbox, program) {
        let client = sandbox.client();
        let outcome = client.run("-n 2").arg(program).env("MPICTL_PMIX_LIBRARY", "/no/libpmix.so").finish();
        let ended = client.assert_failed(&outcome, 125, "internal");
        assert_mentions(ended.message(), &["cannot load the PMIx library", "/no/libpmix.so"]);
        assert_eq!(outcome.text(), "");
    }

    fn agents_find_each_other_on_a_host_with_only_loopback(sandbox, program) {
        let Some(()) = root() else { return };
        let run = sandbox.client().run("--local-agents 2").arg(program).arg("allreduce");
        let run = run.under(&["unshare", "--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
        assert_eq!(run.succeed().matches("of 2: sum 3, node of 1").count(), 2);
    }

    fn a_script_may_run_two_programs_in_turn(sandbox, program) {
        let run = sandbox.client().run("--local-agents 2").sh(r#""$0" && "$0" && true"#).arg(program);
        assert_eq!(run.finish().sorted_lines(), ["rank 0 of 2", "rank 0 of 2", "rank 1 of 2", "rank 1 of 2"]);
    }
}

#[test]
fn what_open_mpi_logs_through_pmix_is_the_ranks_stderr() {
    let Some(program) = Library::OpenMpi5.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let outcome = client.run("-n 2 --label").arg(program).words("abort 1 7").finish();
    client.assert_failed(&outcome, 7, "abort");
    let (_, later) = outcome.stderr.split_once("1] rank 1 of 2 gives up\n").unwrap();
    assert_mentions(later, &["1] MPI_ABORT was invoked on rank 1"]);
}

#[test]
fn a_job_that_speaks_no_pmix_gets_no_server_and_no_files() {
    let Some(program) = Library::SystemMpich.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let run = start_and_reduce(&client, 2, &program);
    assert_eq!((servers(&sandbox), in_shared_memory(&client.running_job())), (vec![], vec![]));
    sandbox.write("go", "");
    run.finish().success();
}

#[test]
fn the_agent_removes_the_shared_memory_of_a_shepherd_that_was_killed() {
    let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let run = start_and_reduce(&client, 2, &program);
    let [directory] = in_shared_memory(&client.running_job()).try_into().unwrap();
    let stat = fs::read_to_string(format!("/proc/{}/stat", servers(&sandbox)[0])).unwrap();
    kill(Pid::from_raw(stat.split(' ').nth(3).unwrap().parse().unwrap()), Signal::SIGKILL).unwrap();
    assert_mentions(client.assert_failed(&run.finish(), 125, "internal").message(), &["shepherd"]);
    assert!(!directory.exists());
}

#[test]
fn only_the_jobs_user_reaches_the_server() {
    let (Some(()), Some(program)) = (root(), Library::SystemOpenMpi.program("mpi")) else { return };
    let sandbox = Sandbox::new();
    fs::copy(program, sandbox.path("mpi")).unwrap();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let script = format!("echo port ${{PMIX_SERVER_URI41##*:}}; {GATE}; exec ./mpi allreduce end");
    let mut run = cluster.user("nobody").run("-n 2").sh(&script).start();
    run.wait_for_output("\n", 2);
    let stranger = sandbox.client().becoming("daemon");
    // A connection that is accepted would hang, because the server waits for the client to speak.
    let assert_turned_away = |port: &str| {
        let script = format!("exec cat </dev/tcp/127.0.0.1/{port}");
        assert_eq!(stranger.command("bash -c").arg(script).succeed(), "");
    };

    assert_turned_away(run.stdout().split_whitespace().nth(1).unwrap());
    assert_eq!(servers(&sandbox), []);

    sandbox.write("go", "");
    run.wait_for_output("of 2: sum 3", 2);
    let listeners = sandbox.command("ss --no-header -4ltnp").succeed();
    let own =
        listeners.lines().find(|line| line.contains(&format!("pid={},", servers(&sandbox)[0])));
    let (_, port) = own.unwrap().split_whitespace().nth(3).unwrap().split_once(':').unwrap();
    assert_turned_away(port);

    sandbox.write("end", "");
    assert_eq!(run.finish().success().matches("of 2: done").count(), 2);
    sandbox.assert_nothing_left();
}

#[test]
fn a_node_whose_ranks_have_ended_gets_a_new_server_for_the_next_world() {
    let Some(program) = Library::OpenMpi5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let steps = "host=n2 spawn=1 wait=go host=n2 add=1 host=n1 spawn=1";
    let mut run = sandbox.client().run("--local-agents 2 -n 1").arg(program).words(steps).start();
    run.wait_for_output("waiting", 1);
    wait_until("the server on n2 to end", || servers(&sandbox).len() == 1);
    sandbox.write("go", "");
    let expected = [
        "1 parents, 2 together",
        "child 0 of 2, 3 together, app 0, \"a b=c\", on n2 in work",
        "child 1 of 2, 3 together, app 1, \"a b=c\", on n1 in work",
    ];
    assert_mentions(&run.finish().success(), &expected);
    sandbox.assert_nothing_left();
}

#[test]
fn a_spawn_that_cannot_start_is_an_mpi_error() {
    for library in [Library::SystemOpenMpi, Library::OpenMpi5] {
        let Some(program) = library.program("dynamic") else { return };
        let sandbox = Sandbox::new();
        let outcome = sandbox
            .client()
            .run("-n 1")
            .arg(program)
            .words("program=./absent spawn=1 spawn=1")
            .finish();
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        assert_mentions(&outcome.text(), &["spawn failed", "1 parents, 2 together"]);
        assert_mentions(&outcome.stderr, &["MPI_Comm_spawn failed", "./absent"]);
    }
}

#[test]
fn a_fence_outlives_the_coordinator() {
    let Some(program) = Library::OpenMpi5.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 2);
    let mut run = start_and_reduce(&cluster.admin().running_with("--nodes 2"), 2, &program);
    cluster.stop_coordinator(Signal::SIGKILL);
    sandbox.write("go", "");
    cluster.start_coordinator();
    run.wait_for_output("of 2: done", 2);
    assert_eq!(run.finish().code, 0);
    sandbox.assert_nothing_left();
}

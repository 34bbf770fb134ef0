//! Cleaning up after a shepherd, an agent or a rank that died with no chance to do so itself.

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::rig::{GATE, HOLD, Process, Sandbox, Testbed, assert_mentions, wait_until};
use crate::survival::{HOLD_WITH_DAEMON, SHORT_TIMEOUT, assert_usable};

/// This option gives a heartbeat of 1 s, which is how often a shepherd looks at shared memory.
const FAST_HEARTBEAT: &str = "--node-timeout 10s";

/// Starts a job whose rank on n2 has a stray child, shared memory, and a file that it has finished with.
/// Returns the job's `run` and that rank's pid, once the shepherd has seen all this.
fn start_untidy_job(bed: &Testbed) -> (Process, Pid) {
    let client = bed.user();
    let script = format!("echo 42 >/dev/shm/result; exec 9<>/dev/shm/segment; {HOLD_WITH_DAEMON}");
    let mut run = client.run("--nodes 2").sh(&script).start();
    run.wait_for_output("ready", 2);
    wait_until("both shepherds to note the shared memory", || {
        let dirs = client.sandbox.root().join("tmp").read_dir().unwrap().flatten();
        dirs.filter(|dir| dir.path().join(".mpictl-shared-memory").exists()).count() == 2
    });
    (run, client.rank_pids(&client.running_job())[1])
}

/// Checks that the cluster works, and that only the job's finished file is left in /dev/shm.
#[track_caller]
fn assert_swept(bed: &Testbed) {
    assert_usable(bed);
    for node in [1, 2] {
        assert_eq!(bed.host(node).command("ls /dev/shm").succeed(), "result\n", "on n{node}");
    }
}

#[test]
fn a_killed_shepherd_fails_its_job_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let Some(mut bed) = Testbed::in_namespaces(&sandbox, 2, FAST_HEARTBEAT) else { return };
    for adopted in [false, true] {
        let (run, rank) = start_untidy_job(&bed);
        if adopted {
            bed.stop_agent(2, SIGKILL);
            bed.wait_for_node(2, "SUSPECT");
            bed.start_agent(2);
            bed.wait_for_node(2, "INITIALIZED");
        }
        kill(bed.shepherd_of(rank), SIGKILL).unwrap();
        let ended = bed.user().assert_failed(&run.finish(), 125, "internal");
        assert_mentions(ended.message(), &["shepherd on node n2"]);
        assert_swept(&bed);
    }
}

#[test]
fn a_rank_that_crashes_leaves_no_shared_memory_and_one_that_finishes_keeps_its_files() {
    let sandbox = Sandbox::new();
    let Some(bed) = Testbed::in_namespaces(&sandbox, 2, FAST_HEARTBEAT) else { return };
    let (run, rank) = start_untidy_job(&bed);
    kill(rank, SIGKILL).unwrap();
    bed.user().assert_failed(&run.finish(), 137, "rank_signal");
    assert_swept(&bed);

    let run = bed.user().run("").sh(&format!("exec 9<>/dev/shm/kept; {GATE}")).start();
    wait_until("the shepherd to note the file", || {
        sandbox.command("").sh("test -e ../tmp/*/.mpictl-shared-memory").finish().code == 0
    });
    sandbox.write("go", "");
    run.finish().success();
    bed.assert_clean();
    bed.host(1).command("test -e /dev/shm/kept").succeed();
}

#[test]
fn an_agents_next_start_sweeps_up_after_it_died_with_its_shepherd() {
    let sandbox = Sandbox::new();
    let Some(mut bed) = Testbed::in_namespaces(&sandbox, 2, FAST_HEARTBEAT) else { return };
    let (run, rank) = start_untidy_job(&bed);
    let shepherd = bed.shepherd_of(rank);
    bed.stop_agent(2, SIGKILL);
    kill(shepherd, SIGKILL).unwrap();
    bed.start_agent(2);
    let ended = bed.user().assert_failed(&run.finish(), 125, "node_lost");
    assert_mentions(ended.message(), &["node n2"]);
    assert_swept(&bed);
}

#[test]
fn an_agent_with_no_state_sweeps_up_after_the_last_and_takes_its_name_once_that_is_lost() {
    let sandbox = Sandbox::new();
    let Some(mut bed) = Testbed::in_namespaces(&sandbox, 1, SHORT_TIMEOUT) else { return };
    // This agent runs on the client's host, which is host 2.
    bed.start_stateless_agent(2);
    let (run, rank) = start_untidy_job(&bed);
    let shepherd = bed.shepherd_of(rank);
    bed.stop_agent(2, SIGKILL);
    kill(shepherd, SIGKILL).unwrap();
    bed.wait_for_node(2, "SUSPECT");
    bed.start_stateless_agent(2);
    let ended = bed.user().assert_failed(&run.finish(), 125, "node_lost");
    assert_mentions(ended.message(), &["node n2"]);
    assert_swept(&bed);
}

#[test]
fn the_next_run_sweeps_up_after_one_that_died_with_its_shepherd() {
    for options in ["", "--local-agents 2"] {
        let sandbox = Sandbox::new();
        let mut run = sandbox.client().run(options).words("-n 2").sh(HOLD_WITH_DAEMON).start();
        run.wait_for_output("ready", 2);
        let all = sandbox.mpictl_processes();
        for signal in [SIGSTOP, SIGKILL] {
            // Once its parent is dead, a stopped process may be hung up before its turn.
            all.iter().for_each(|pid| _ = kill(*pid, signal));
        }
        wait_until("mpictl to be gone", || sandbox.mpictl_processes().is_empty());
        let next = sandbox.client().run("").sh(GATE).start();
        wait_until("the old job's directories and socket to go", || {
            let job = sandbox.client().running_job();
            let dirs =
                ["tmp", "run/mpictl"].map(|dir| sandbox.root().join(dir).read_dir().unwrap());
            let mut files = dirs.into_iter().flatten().flatten();
            files.all(|file| file.file_name().to_string_lossy().contains(&job))
        });
        sandbox.write("go", "");
        next.finish().success();
        sandbox.assert_nothing_left();
    }
}

#[test]
fn an_agent_keeps_one_shepherd_ready_and_does_not_depend_on_it() {
    let sandbox = Sandbox::new();
    let cluster = crate::rig::Cluster::with_agents(&sandbox, 1);
    let spare = || crate::rig::wait_for("a spare", || sandbox.mark().spares().pop());
    let parent_of_a_rank = || cluster.admin().run("").sh("echo $PPID").succeed();
    let first = spare();
    assert_eq!(parent_of_a_rank(), format!("{first}\n"));

    // Later shepherds are forked from one that stays, and are the agent's children too.
    let agent_of_a_rank = || cluster.admin().run("").sh("ps -o ppid= $PPID").succeed();
    let agent = agent_of_a_rank();
    let second = spare();
    assert_eq!(crate::rig::parent(second).unwrap().to_string(), agent.trim());
    assert_eq!((agent_of_a_rank(), spare()), (agent.clone(), second));
    nix::sys::signal::kill(second, nix::sys::signal::Signal::SIGKILL).unwrap();
    crate::rig::wait_until("it to die", || sandbox.mark().spares().is_empty());
    assert_eq!([agent_of_a_rank(), agent_of_a_rank()], [agent.clone(), agent]);

    let third = spare();
    drop(cluster);
    assert!(!std::path::Path::new(&format!("/proc/{third}")).exists());
}

#[test]
fn a_job_directory_of_10_000_levels_is_removed_by_the_agent_or_by_the_shepherd() {
    // No path may be that long, so the tree is moved to the bottom of another, ten times over.
    let script = r#"kept=$PWD/kept; cd "$0"/mpictl-* && mkdir tree && ln -s "$kept" tree/link || exit
        levels=$(printf 'd/%.0s' $(seq 1000))
        for i in $(seq 10); do mkdir -p $levels && mv tree $levels && mv d tree || exit; done"#;
    for signal in [SIGTERM, SIGKILL] {
        let sandbox = Sandbox::new();
        sandbox.command("mkdir -p kept/inner").succeed();
        // On a disk, the removal can take a minute.
        let temp = tempfile::tempdir_in("/dev/shm").unwrap();
        let run = sandbox.client().run("").sh(&format!("{script}; {HOLD}")).arg(temp.path());
        let mut run = run.env("TMPDIR", temp.path()).start();
        run.wait_for_output("ready", 1);
        // SIGKILL takes the agent with `run`, and leaves the work to the shepherd.
        run.signal(signal);
        run.finish();
        sandbox.assert_no_process_left();
        assert_eq!(temp.path().read_dir().unwrap().count(), 0, "after {signal}");
        assert!(sandbox.path("kept/inner").exists());
    }
}

//! Batch allocations, made of each system's documented variables and a stand-in for its launcher.
//! tests/slurm and tests/grid_engine have the real systems.

#[path = "../batch/unstartable.rs"]
mod unstartable;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{
    Client, GATE, HOLD, Invocation, Library, Network, Outcome, Sandbox, assert_mentions,
    is_progress, is_stopped, parent, wait_until,
};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/batch/launcher");
const WHERE: &str = "echo $MPICTL_RANK/$MPICTL_SIZE $MPICTL_NODE";
const THREE_SLOTS: [&str; 3] = ["0/3 a", "1/3 a", "2/3 b"];

/// The sorted output of a run that went well. On a busy machine it may have shown its progress.
#[track_caller]
fn lines(mut outcome: Outcome) -> Vec<String> {
    outcome.stderr = outcome.stderr.lines().filter(|line| !is_progress(line)).collect();
    outcome.sorted_lines()
}

/// A job's script in an allocation where host a has two slots and host b one.
struct Script {
    sandbox: Sandbox,
    variables: &'static [(&'static str, &'static str)],
}

impl Script {
    fn new(launcher: &str, variables: &'static [(&'static str, &'static str)]) -> Self {
        let sandbox = Sandbox::new();
        let program = sandbox.path(launcher);
        fs::create_dir_all(program.parent().unwrap()).unwrap();
        symlink(STAND_IN, program).unwrap();
        sandbox.write("hosts", "a\na\nb\n");
        sandbox
            .write("pe", "a 1 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\na 1 big.q@a UNDEFINED\n");
        sandbox.write("site.toml", "coordinator.listen = '127.0.0.1'");
        Self { sandbox, variables }
    }

    fn lsf() -> Self {
        Self::new("lsf/blaunch", &[("LSB_MCPU_HOSTS", "a 2 b 1 "), ("LSF_BINDIR", "lsf")])
    }

    fn pbs() -> Self {
        Self::new("pbs/bin/pbs_tmrsh", &[("PBS_NODEFILE", "hosts"), ("PBS_EXEC", "pbs")])
    }

    fn inside<'a>(&self, command: Invocation<'a>) -> Invocation<'a> {
        let command =
            command.env("PATH", "bin:/usr/bin:/bin").env("MPICTL_SITE_CONFIG", "site.toml");
        self.variables.iter().fold(command, |command, (name, value)| command.env(name, value))
    }

    fn client(&self) -> Client<'_> {
        self.sandbox.client()
    }

    fn run(&self, words: &str) -> Invocation<'_> {
        self.inside(self.client().run(words))
    }

    fn mpictl(&self, words: &str) -> Invocation<'_> {
        self.inside(self.client().mpictl(words))
    }

    fn home_is_empty(&self) -> bool {
        fs::read_dir(self.sandbox.root().join("home")).unwrap().next().is_none()
    }

    fn agent(&self, host: &str) -> Pid {
        let is_it = |pid: &Pid| {
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            line.contains("batch-agent") && line.ends_with(&format!("\0{host}\0"))
        };
        self.sandbox.mpictl_processes().into_iter().find(is_it).unwrap()
    }
}

#[test]
fn open_mpis_mappings_use_the_allocations_hosts_and_slots() {
    let script = Script::pbs();
    let placed = |options| lines(script.mpictl("mpiexec").words(options).sh(WHERE).finish());
    assert_eq!(placed("--map-by node"), ["0/3 a", "1/3 b", "2/3 a"]);
    assert_eq!(placed("-N 1"), ["0/2 a", "1/2 b"]);
}

#[test]
fn each_system_fills_its_slots_through_its_own_launcher() {
    let load_leveler = |variables| Script::new("bin/llspawn.stdio", variables);
    let grid_engine = &[("PE_HOSTFILE", "pe"), ("SGE_ROOT", "sge"), ("ARC", "lx-amd64")];
    for (script, call) in [
        (
            load_leveler(&[("LOADLBATCH", "yes"), ("LOADL_PROCESSOR_LIST", "a a b ")]),
            "llspawn.stdio",
        ),
        (load_leveler(&[("LOADLBATCH", "yes"), ("LOADL_HOSTFILE", "hosts")]), "llspawn.stdio"),
        (Script::pbs(), "pbs_tmrsh"),
        (Script::new("bin/pbsdsh", &[("PBS_NODEFILE", "hosts")]), "pbsdsh -h"),
        (Script::lsf(), "blaunch"),
        (Script::new("sge/bin/lx-amd64/qrsh", grid_engine), "qrsh -inherit -V"),
    ] {
        assert_eq!(lines(script.run("").sh(WHERE).finish()), THREE_SLOTS, "{call}");
        let calls = script.sandbox.read("calls");
        let binary = if call.starts_with("qrsh") { "exec /" } else { "/" };
        assert_mentions(&calls, &[&format!("{call} a {binary}"), &format!("{call} b {binary}")]);
        assert!(calls.lines().count() == 2 && !calls.contains("mpictl1:"), "{calls}");
        script.sandbox.assert_nothing_left();
        assert!(script.home_is_empty());
    }
}

#[test]
fn a_large_load_leveler_job_is_told_the_remedy() {
    let script =
        Script::new("bin/llspawn.stdio", &[("LOADLBATCH", "yes"), ("LOADL_PROCESSOR_LIST", "")]);
    let refused = script.run("-n 2 true").finish();
    assert_mentions(refused.refusal(2), &["LOADL_PROCESSOR_LIST", "large", "batch.hostfile"]);
    let remedied = script.run("--set batch.hostfile=hosts").sh(WHERE).finish();
    assert_eq!(lines(remedied), THREE_SLOTS);
}

#[test]
fn ranks_follow_the_options_however_late_a_host_joins() {
    let script = Script::lsf();
    let placed = |options| lines(script.run(options).sh(WHERE).finish());
    assert_eq!(placed("--ppn 1"), ["0/2 a", "1/2 b"]);
    assert_eq!(placed("--nodes 1"), ["0/1 a"]);
    assert_eq!(placed("-n 4 --oversubscribe"), ["0/4 a", "1/4 a", "2/4 a", "3/4 b"]);
    let plan = script.mpictl("run --dry-run true").succeed();
    assert_eq!(
        plan.split_whitespace().skip(3).collect::<Vec<_>>(),
        ["a", "2", "0-1", "b", "1", "2"]
    );

    let late = format!("batch.launcher=sh -c '[ $0 = b ] || {GATE}; exec \"$@\"'");
    let run = script.run("-n 1 --set").arg(late).sh(WHERE).start();
    wait_until("b to join", || run.stderr().contains("1 of 2 hosts ready; no agent yet on a"));
    script.sandbox.write("go", "");
    assert_eq!(run.finish().text(), "0/1 a\n");
}

#[test]
fn an_allocation_comes_after_what_is_named_and_before_the_default_profile() {
    let script = Script::lsf();
    let config = script.sandbox.root().join("home/.config/mpictl");
    fs::create_dir_all(&config).unwrap();
    fs::write(config.join("profile.toml"), "not a profile").unwrap();
    let size = || script.run("").sh("echo $MPICTL_SIZE");
    assert_eq!(lines(size().finish()), ["3"; 3]);
    assert_eq!(size().env("MPICTL_ON", "local").succeed(), "1\n");
    size().env("MPICTL_PROFILE", "named.toml").finish().assert_refused(&["named.toml"]);
    script.mpictl("run --detach true").finish().assert_refused(&["--detach"]);
    let outside = script.client().run("--on batch true").finish();
    assert_mentions(outside.refusal(2), &["not inside", "SLURM_JOB_ID", "batch.hostfile"]);
}

#[test]
fn mpiexec_takes_the_allocation_as_its_host_file() {
    let script = Script::lsf();
    let placed = |options| script.mpictl("mpiexec").words(options).sh(WHERE).finish();
    assert_eq!(lines(placed("")), THREE_SLOTS);
    assert_eq!(lines(placed("-n 4")), ["0/4 a", "1/4 a", "2/4 b", "3/4 a"]);
    assert_eq!(lines(placed("-ppn 1")), ["0/2 a", "1/2 b"]);
    assert_eq!(lines(placed("-hosts b,a")), ["0/2 b", "1/2 a"]);
    assert_mentions(&placed("-hosts c").stderr, &["host c", "allocation"]);
}

#[test]
fn what_the_allocation_cannot_hold_is_refused_without_waiting() {
    let script = Script::lsf();
    let outcome = script.run("-n 4 --queue-timeout 10m true").finish();
    let ended = script.client().assert_failed(&outcome, 125, "unschedulable");
    assert_mentions(ended.message(), &["needs 4 cores, with 3", "allocation"]);

    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let run = script.run("-n 1 --start-timeout 10m").arg(program);
    let outcome = run.words("spawn=3 spawn=2").finish();
    assert_eq!((outcome.code, outcome.text().matches("spawn failed").count()), (0, 1));
    assert_mentions(&outcome.text(), &["1 parents, 3 together", "on b in work"]);
    assert_mentions(&outcome.stderr, &["MPI_Comm_spawn failed: it needs 3 cores"]);
}

#[test]
fn a_launcher_that_fails_or_hangs_is_named_with_its_host() {
    let script = Script::lsf();
    script.sandbox.write("slow-b", "");
    let outcome = script.run("--start-timeout 1s true").finish();
    let ended = script.client().assert_failed(&outcome, 125, "unschedulable");
    assert_mentions(ended.message(), &["--start-timeout", "no agent yet on ", "b"]);

    script.sandbox.write("down-a", "");
    let ended = script.client().assert_failed(&script.run("true").finish(), 125, "internal");
    assert_mentions(ended.message(), &["host a", "255", "blaunch: cannot reach a"]);

    let outcome = script.run("--set batch.launcher=absent true").finish();
    let ended = script.client().assert_failed(&outcome, 125, "internal");
    assert_mentions(ended.message(), &["cannot run absent", "batch.launcher"]);
}

#[test]
fn a_binary_that_cannot_start_is_explained_with_its_remedy() {
    let script = Script::lsf();
    let assert_explained = |options: &str, binary: unstartable::Unstartable| {
        let run = script.run(options).arg(format!("--set=batch.binary={}", binary.path.display()));
        let ended = script.client().assert_failed(&run.arg("true").finish(), 125, "internal");
        assert_mentions(ended.message(), binary.mentions);
        assert_mentions(ended.message(), &["batch.binary", binary.path.to_str().unwrap()]);
    };
    for make in [
        unstartable::needing_newer_glibc,
        unstartable::lacking_a_library,
        unstartable::for_another_machine,
        unstartable::not_executable,
    ] {
        assert_explained("", make(&script.sandbox));
    }
    // On this host the agent is started with no launcher.
    script.sandbox.write("here", "localhost\n");
    assert_explained("--set batch.hostfile=here", unstartable::not_executable(&script.sandbox));
}

#[test]
fn a_token_file_is_private_and_goes_when_the_run_is_interrupted() {
    let script = Script::pbs();
    script.sandbox.write("slow-b", "");
    let run = script.run("true").start();
    wait_until("a to join", || run.stderr().contains("1 of 2 hosts ready"));
    let file = fs::read_dir(script.sandbox.root().join("home")).unwrap().next().unwrap().unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    run.signal(Signal::SIGINT);
    script.client().assert_failed(&run.finish(), 130, "killed");
    assert!(script.home_is_empty());
}

#[test]
fn the_end_of_an_agent_ends_the_job_and_the_end_of_the_run_ends_the_agents() {
    let script = Script::lsf();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut run = script.run("").sh(HOLD).start();
        run.wait_for_output("ready", 3);
        kill(script.agent("b"), signal).unwrap();
        let ended = script.client().assert_failed(&run.finish(), 125, "node_lost");
        assert_mentions(ended.message(), &["node b"]);
    }
    let mut run = script.run("").sh(HOLD).start();
    run.wait_for_output("ready", 3);
    run.signal(Signal::SIGKILL);
    run.finish();
    script.sandbox.assert_no_process_left();
}

#[test]
fn a_job_restarts_on_the_hosts_that_remain() {
    let script = Script::lsf();
    let rank = format!("[ $MPICTL_ATTEMPT = 1 ] || exec echo again on $MPICTL_NODE; {HOLD}");
    let mut run = script.run("-n 1 --restarts 1").sh(&rank).start();
    run.wait_for_output("ready", 1);
    kill(script.agent("a"), Signal::SIGTERM).unwrap();
    let outcome = run.finish();
    assert_eq!((outcome.code, outcome.text().as_str()), (0, "ready\nagain on b\n"));
}

#[test]
fn an_elastic_job_takes_every_host_and_goes_on_without_one() {
    let script = Script::lsf();
    let rank = "trap 'echo told; exit' USR1; echo size $MPICTL_SIZE; while :; do sleep 0.1; done";
    let options = "--nodes 1:4 --on-rank-failure continue --set coordinator.node-timeout=10s";
    let mut run = script.run(options).sh(rank).start();
    run.wait_for_output("size 2", 2);
    kill(script.agent("a"), Signal::SIGTERM).unwrap();
    let outcome = run.finish();
    assert_eq!(outcome.finished(), "size 2\nsize 2\ntold\n");
    assert_mentions(&outcome.stderr, &["node a was lost", "going on without rank 0"]);
}

#[test]
fn any_launcher_reaches_hosts_that_cannot_resolve_the_submitter() {
    let sandbox = Sandbox::new();
    // MPICH 4.0 often hangs in MPI_Finalize when UCX uses TCP, under any launcher.
    let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
    let Some(network) = Network::new(&sandbox, 2) else { return };
    // host0 runs the script, and has its agent started directly.
    let mut launcher = "case $1 in\n".to_owned();
    for host in 1..=2 {
        launcher += &format!("{}) enter='{}' ;;\n", Network::name(host), network.entry(host));
    }
    sandbox.write("rsh", launcher + "esac; shift; exec ${enter:?} sh -c \"$*\"");
    sandbox.write("hosts", "host0\nhost1:2\nhost2\n");
    let run = |options| {
        let run = network.client(0).run("--on batch --set batch.hostfile=hosts").words(options);
        run.arg("--set=batch.launcher=sh rsh").arg(&program).arg("allreduce").finish()
    };
    let expected = [
        "rank 0 of 4: sum 10, node of 1 from rank 0, on host0",
        "rank 1 of 4: sum 10, node of 2 from rank 1, on host1",
        "rank 2 of 4: sum 10, node of 2 from rank 1, on host1",
        "rank 3 of 4: sum 10, node of 1 from rank 3, on host2",
    ];
    assert_eq!(lines(run("")), expected);
    sandbox.assert_nothing_left();

    let outcome = run("--set coordinator.listen=127.0.0.1 --set coordinator.node-timeout=2s");
    let ended = network.client(0).assert_failed(&outcome, 125, "internal");
    assert_mentions(ended.message(), &["no agent started", "127.0.0.1", "coordinator.advertise"]);
}

#[test]
fn ranks_see_their_own_hosts_gpus_and_a_dry_run_agrees_with_the_run() {
    let script = Script::lsf();
    script
        .sandbox
        .write("start", "h=$1; shift; exec env CUDA_VISIBLE_DEVICES=${h}0,${h}1 sh -c \"exec $*\"");
    let seen = |options: &str| {
        let run = script.run(options).arg("--set").arg("batch.launcher=sh start");
        lines(run.sh("echo $CUDA_VISIBLE_DEVICES").finish())
    };
    assert_eq!(seen(""), ["a0,a1", "a0,a1", "b0,b1"]);
    assert_eq!(seen("--gpus-per-rank 1"), ["a0", "a1", "b0"]);

    let options = format!("-n 1 --constraint host=b;arch={}", std::env::consts::ARCH);
    assert_eq!(lines(script.run(&options).sh(WHERE).finish()), ["0/1 b"]);
    let planned = script.mpictl("run --dry-run").words(&options).arg("true").succeed();
    assert_mentions(&planned, &["\nb "]);
}

#[test]
fn ctrl_z_pauses_every_lease_even_where_the_ranks_have_finished() {
    let script = Script::lsf();
    let rank = format!("echo ready; [ $MPICTL_NODE = b ] || {{ {GATE}; echo finished well; }}");
    let mut run = script.run("--ppn 1 --set coordinator.node-timeout=8s").sh(&rank).start();
    run.wait_for_output("ready", 2);
    let (client, job) = (script.client(), script.client().running_job());
    wait_until("b to finish", || client.status(&job)["nodes"][1]["state"] == "FINISHED");
    let rank = client.rank_pids(&job)[0];
    run.signal(Signal::SIGTSTP);
    wait_until("the job to stop", || is_stopped(rank) && is_stopped(run.pid()));
    // The sleep is the pause, which is longer than the lease of 10 s.
    script.sandbox.command("sleep 13").succeed();
    script.sandbox.write("go", "");
    run.signal(Signal::SIGCONT);
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_eq!(outcome.text(), "ready\nready\nfinished well\n");
}

#[test]
fn a_launcher_that_passes_no_input_is_told_of_the_token_dir() {
    let script = Script::lsf();
    for (streams, words) in [
        ("exec \"$@\" </dev/null", "there is none"),
        ("exec \"$@\" </dev/null 2>/dev/null", "no token may have reached the agent"),
        // This input stays open, and brings nothing.
        ("mkfifo in-$0; exec \"$@\" <>in-$0", "no token arrived on standard input within 5s"),
    ] {
        let launcher = format!("--set=batch.launcher=sh -c '{streams}'");
        let outcome = script.run("--set coordinator.node-timeout=5s").arg(launcher).arg("true");
        let ended = script.client().assert_failed(&outcome.finish(), 125, "internal");
        assert_mentions(ended.message(), &["no agent started", words, "batch.token-dir"]);
    }
    let deaf = "--set=batch.launcher=sh -c 'exec \"$@\" </dev/null'";
    let remedied = script.run("--set batch.token-dir=.").arg(deaf).sh(WHERE).finish();
    assert_eq!(lines(remedied), THREE_SLOTS);
}

#[test]
fn a_hosts_own_variables_reach_its_ranks_unless_an_option_names_them() {
    let script = Script::lsf();
    script.sandbox.write("start", "h=$1; shift; export SLINGSHOT_VNIS=$h EDITOR=$h; exec \"$@\"");
    script.sandbox.write("site.toml", "batch.launcher='sh start'\ncoordinator.listen='127.0.0.1'");
    let seen = |words: &str| {
        let command = script.mpictl(words).env("SLINGSHOT_VNIS", "mine").env("EDITOR", "ed");
        lines(command.sh("echo $SLINGSHOT_VNIS $EDITOR").finish())
    };
    assert_eq!(seen("run --ppn 1"), ["a ed", "b ed"]);
    assert_eq!(seen("run --ppn 1 --env SLINGSHOT_VNIS=mine"), ["mine ed"; 2]);
    assert_eq!(seen("mpiexec -ppn 1 -genv SLINGSHOT_VNIS 7"), ["7 ed"; 2]);
    assert_eq!(seen("mpiexec -N 1 -x SLINGSHOT_*"), ["mine ed"; 2]);
    assert_eq!(seen("mpiexec -ppn 1 -n 1 -env SLINGSHOT_VNIS 7 true : -n 1"), ["b ed"]);
}

#[test]
fn ranks_wait_for_a_stopped_run_and_die_with_it() {
    // These agents have no input that would tell them of its end.
    let script = Script::pbs();
    let mut run = script.run("--ppn 1 --set coordinator.node-timeout=6s").sh(HOLD).start();
    run.wait_for_output("ready", 2);
    let ranks = script.client().rank_pids(&script.client().running_job());
    run.signal(Signal::SIGSTOP);
    wait_until("the ranks to be stopped", || ranks.iter().all(|rank| is_stopped(*rank)));
    run.signal(Signal::SIGKILL);
    wait_until("the ranks to be gone", || ranks.iter().all(|rank| kill(*rank, None).is_err()));
}

#[test]
fn a_shepherd_that_is_stuck_while_the_rest_of_the_job_runs_loses_its_node() {
    let script = Script::lsf();
    let mut run = script.run("--ppn 1 --set coordinator.node-timeout=6s").sh(HOLD).start();
    run.wait_for_output("ready", 2);
    let rank = script.client().rank_pids(&script.client().running_job())[1];
    kill(parent(rank).unwrap(), Signal::SIGSTOP).unwrap();
    let ended = script.client().assert_failed(&run.finish(), 125, "node_lost");
    assert_mentions(ended.message(), &["node b", "shepherd"]);
    script.sandbox.assert_no_process_left();
}

#[test]
fn a_frozen_agent_is_lost_and_a_frozen_shepherds_ranks_die_with_their_agent() {
    let script = Script::lsf();
    let mut run = script.run("--ppn 1 --set coordinator.node-timeout=6s").sh(HOLD).start();
    run.wait_for_output("ready", 2);
    let rank = script.client().rank_pids(&script.client().running_job())[1];
    kill(script.agent("b"), Signal::SIGSTOP).unwrap();
    wait_until("the frozen agent's rank to be gone", || kill(rank, None).is_err());
    kill(script.agent("b"), Signal::SIGCONT).unwrap();
    let ended = script.client().assert_failed(&run.finish(), 125, "node_lost");
    assert_mentions(ended.message(), &["node b"]);

    let mut run = script.run("--ppn 1").sh(HOLD).start();
    run.wait_for_output("ready", 2);
    let rank = script.client().rank_pids(&script.client().running_job())[1];
    kill(parent(rank).unwrap(), Signal::SIGSTOP).unwrap();
    kill(script.agent("b"), Signal::SIGKILL).unwrap();
    script.client().assert_failed(&run.finish(), 125, "node_lost");
    script.sandbox.assert_no_process_left();
}

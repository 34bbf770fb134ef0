//! A node ends its ranks with their lease, whatever holds up their shepherd.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::rig::programs::freeze;
use crate::rig::{GATE, HOLD, Process, Sandbox, Testbed, assert_mentions, root};
use crate::survival::{SHORT_TIMEOUT, assert_usable};

/// A script that fails in the second attempt if any process of the first is alive. Those of the first
/// hold a lock, and one of them has left the rank's session and cleared its environment.
pub const ALONE: &str = "exec 9>lock$MPICTL_RANK; flock --nonblock 9 || exit 9
    [ $MPICTL_ATTEMPT = 2 ] && exit; env -i setsid -f sleep 600";

/// Starts a job on n1 and n2 that may restart once. Returns its `run` and its shepherd on n2.
fn start_job(bed: &Testbed) -> (Process, Pid) {
    let client = bed.user();
    let mut run = client.run("--nodes 2 --restarts 1").sh(&format!("{ALONE}; {HOLD}")).start();
    run.wait_for_output("ready", 2);
    (run, bed.shepherd_of(client.rank_pids(&client.running_job())[1]))
}

/// Holds the `main` thread of a process, or `all` of them, until the returned process ends.
fn hold_threads(sandbox: &Sandbox, pid: Pid, which: &str) -> Process {
    let mut holder = sandbox.command("").arg(freeze()).words(&format!("{pid} {which}")).start();
    holder.wait_for_output("frozen", 1);
    holder
}

#[track_caller]
fn assert_restarted_alone(run: Process) {
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.stderr, &["node n2 was lost", "attempt 2 of 2"]);
}

#[test]
fn a_stopped_shepherd_ends_its_ranks_without_its_agent() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 3, SHORT_TIMEOUT);
    let (run, shepherd) = start_job(&bed);
    bed.signal_agent(2, SIGSTOP);
    kill(shepherd, SIGSTOP).unwrap();
    assert_restarted_alone(run);
    bed.signal_agent(2, SIGCONT);
    assert_usable(&bed);
}

#[test]
fn a_shepherd_whose_loop_is_stuck_ends_its_ranks_without_its_agent() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 3, SHORT_TIMEOUT);
    // It is compiled now, so that this takes none of the lease.
    freeze();
    let (run, shepherd) = start_job(&bed);
    bed.signal_agent(2, SIGSTOP);
    let holder = hold_threads(&sandbox, shepherd, "main");
    assert_restarted_alone(run);
    holder.terminate();
    bed.signal_agent(2, SIGCONT);
    assert_usable(&bed);
}

#[test]
fn a_shepherd_that_is_stopped_for_a_whole_lease_is_blamed_and_its_ranks_are_not() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, SHORT_TIMEOUT);
    let client = bed.user();
    let mut run = client.run("").sh(HOLD).start();
    run.wait_for_output("ready", 1);
    kill(bed.shepherd_of(client.rank_pids(&client.running_job())[0]), SIGSTOP).unwrap();
    let ended = client.assert_failed(&run.finish(), 125, "node_lost");
    assert_mentions(ended.message(), &["n1", "shepherd was stopped or stuck"]);
    assert_usable(&bed);
}

/// Freezes the whole shepherd on n2 and cuts that node off. `meanwhile` may restart its agent.
fn assert_the_agent_ends_the_lease(meanwhile: fn(&mut Testbed)) {
    let sandbox = Sandbox::new();
    let Some(mut bed) = Testbed::in_namespaces(&sandbox, 3, "--node-timeout 8s") else { return };
    let (run, shepherd) = start_job(&bed);
    let holder = hold_threads(&sandbox, shepherd, "all");
    bed.cut(2);
    meanwhile(&mut bed);
    assert_restarted_alone(run);
    holder.finish();
    bed.reconnect(2);
    assert_usable(&bed);
}

#[test]
fn an_agent_ends_the_ranks_of_a_frozen_shepherd() {
    assert_the_agent_ends_the_lease(|_| {});
}

#[test]
fn a_restarted_agent_ends_them_when_the_last_agents_lease_ends() {
    assert_the_agent_ends_the_lease(|bed| {
        bed.signal_agent(2, SIGSTOP);
        // A lease that was counted from the restart would end these three heartbeats too late.
        bed.wait_for_node(2, "SUSPECT");
        bed.stop_agent(2, SIGKILL);
        bed.start_agent(2);
    });
}

#[test]
fn an_agent_that_has_lost_the_time_of_renewal_spares_a_shepherd_that_answers() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--node-timeout 20s --orphan-timeout 40s");
    let client = bed.user();
    let job = client.detach("", GATE);
    client.rank_pids(&job);
    bed.cluster.stop_coordinator(SIGKILL);
    bed.stop_agent(1, SIGKILL);
    std::fs::remove_file(bed.cluster.agent_dir("n1").join("renewed")).unwrap();
    bed.start_agent(1);
    // The sleep is the outage, in which the agent believes that the lease has run out.
    sandbox.command("sleep 2").succeed();
    bed.cluster.start_coordinator();
    sandbox.write("go", "");
    client.mpictl(&format!("wait {job}")).succeed();
    bed.assert_clean();
}

#[test]
fn the_children_of_an_adopted_shepherd_that_dies_are_dead_before_the_next_attempt() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "");
    let client = bed.user();
    let script = "exec 9>lock; flock --nonblock 9 || exit 9; [ $MPICTL_ATTEMPT = 2 ] && exit
        env -i sh -c 'echo ready; exec sleep 600' & wait";
    let mut run = client.run("--restarts 1 --restart-on any").sh(script).start();
    run.wait_for_output("ready", 1);
    let shepherd = bed.shepherd_of(client.rank_pids(&client.running_job())[0]);
    bed.stop_agent(1, SIGKILL);
    bed.wait_for_node(1, "SUSPECT");
    bed.start_agent(1);
    bed.wait_for_node(1, "INITIALIZED");
    kill(shepherd, SIGKILL).unwrap();
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    bed.assert_clean();
}

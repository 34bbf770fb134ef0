//! A job outlives its ApplicationMaster. These tests also run under Kerberos.

use std::collections::BTreeMap;

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use nix::sys::signal::kill;

use super::edge_node::EdgeNode;
use crate::rig::{Library, Outcome, wait_until};

const RANKS: usize = 2;
/// On a busy machine, YARN can take longer than the default lease to start the next master.
const LONG_LEASE: &str = "--set coordinator.node-timeout=10m";

/// Kills the ApplicationMaster while an MPI job passes barriers. `output` returns what the job has written so far.
fn kill_master_and_end(edge: &EdgeNode, output: impl Fn() -> String) {
    let lines = || output().lines().count();
    wait_until("the first barriers", || lines() > 10 * RANKS);
    let (master, ranks) = (edge.processes("yarn-master"), edge.processes("barriers"));
    edge.kill_container("yarn-master");
    wait_until("another master", || {
        edge.processes("yarn-master").iter().any(|pid| !master.contains(pid))
    });
    let enough = lines() + 100 * RANKS;
    wait_until("more barriers", || lines() > enough);
    assert!(ranks.len() >= RANKS && edge.processes("barriers") == ranks);
    edge.sandbox.write("halt", "");
}

/// Checks that each rank was one process in a whole world, and that none of its lines is lost or repeated.
fn assert_whole(output: &str) {
    let mut rounds = BTreeMap::new();
    for line in output.lines() {
        let (process, round) = line.split_once(" round ").unwrap();
        let next: &mut u64 = rounds.entry(process).or_default();
        assert!(process.contains(&format!(" of {RANKS},")) && round == next.to_string(), "{line}");
        *next += 1;
    }
    let counts = Vec::from_iter(rounds.values());
    assert!(counts.len() == RANKS && counts[0] == counts[1], "{rounds:?}");
}

#[test]
fn the_same_ranks_carry_on_for_an_attached_run() {
    let (Some(edge), Some(program)) = (EdgeNode::new(), Library::SystemOpenMpi.program("mpi"))
    else {
        return;
    };
    let run = edge
        .run(&format!("-n {RANKS} {LONG_LEASE}"))
        .arg(program)
        .arg("barriers")
        .arg(edge.sandbox.path("halt"))
        .start();
    kill_master_and_end(&edge, || run.stdout());
    assert_whole(&run.finish().finished());
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn the_same_ranks_carry_on_in_a_detached_job() {
    let (Some(edge), Some(program)) = (EdgeNode::new(), Library::SystemOpenMpi.program("mpi"))
    else {
        return;
    };
    let script =
        format!("exec {} barriers {}", program.display(), edge.sandbox.path("halt").display());
    let job = edge.detach(&format!("-n {RANKS} {LONG_LEASE}"), &script);
    kill_master_and_end(&edge, || edge.mpictl("logs").arg(&job).finish().text());
    edge.mpictl("wait").arg(&job).finish().finished();
    edge.wait_for_end();
    assert_whole(&edge.mpictl("logs").arg(&job).succeed());
    edge.assert_ended("SUCCEEDED");
}

/// Runs a job whose first attempt never ends, and replaces its master only once the ranks' lease has run out.
fn replace_master_late(edge: &EdgeNode, options: &str) -> Outcome {
    let run = edge.run(&format!("-n {RANKS} --set coordinator.node-timeout=10s {options}"));
    let mut run =
        run.sh("echo attempt $MPICTL_ATTEMPT; [ $MPICTL_ATTEMPT = 2 ] || exec sleep 601").start();
    run.wait_for_output("attempt 1", RANKS);
    outlast_lease(edge);
    run.finish()
}

/// Freezes the master until the ranks' lease has run out, and then kills it.
fn outlast_lease(edge: &EdgeNode) {
    wait_until("the ranks to sleep", || edge.processes("601").len() == RANKS);
    kill(edge.processes("yarn-master")[0], SIGSTOP).unwrap();
    wait_until("the lease to run out", || edge.processes("601").is_empty());
    edge.kill_container("yarn-master");
}

#[test]
fn a_detached_job_restarts_with_its_files_under_the_next_master() {
    let Some(edge) = EdgeNode::new() else { return };
    edge.sandbox.command("").sh("head -c 9M /dev/urandom >large; echo small >small").succeed();
    let options = "--restarts 1 --file large --file small --set coordinator.node-timeout=10s";
    let script = "[ $MPICTL_ATTEMPT = 2 ] || exec sleep 601; cat large small | cksum";
    let job = edge.detach(&format!("-n {RANKS} {options}"), script);
    outlast_lease(&edge);
    edge.mpictl("wait").arg(&job).finish().finished();
    let sum = edge.sandbox.command("").sh("cat large small | cksum").succeed();
    assert_eq!(edge.mpictl("logs").arg(&job).succeed(), sum.repeat(RANKS));
}

#[test]
fn a_job_whose_next_master_comes_late_restarts_if_it_may() {
    let Some(edge) = EdgeNode::new() else { return };
    let output = replace_master_late(&edge, "--restarts 1").finished();
    assert_eq!(output, "attempt 1\n".repeat(RANKS) + &"attempt 2\n".repeat(RANKS));
    edge.assert_ended("SUCCEEDED");
}

#[test]
fn a_job_whose_next_master_comes_late_otherwise_fails_with_the_cause() {
    let Some(edge) = EdgeNode::new() else { return };
    let outcome = replace_master_late(&edge, "");
    edge.assert_failed(&outcome, 125, "node_lost", &["was lost"]);
    assert!(outcome.stderr.contains("the ApplicationMaster was lost"), "{}", outcome.stderr);
    assert_eq!(outcome.text(), "attempt 1\n".repeat(RANKS));
    edge.assert_ended("FAILED");
}

#[test]
fn a_job_that_has_ended_is_not_run_again_by_the_next_master() {
    let Some(edge) = EdgeNode::new() else { return };
    let (runs, go) = (edge.sandbox.path("runs"), edge.sandbox.path("go"));
    // The rank prints nothing, since a job does not end while a stopped `run` owes an acknowledgement.
    let script = format!("echo ran >>{runs:?}; until [ -e {go:?} ]; do sleep 0.1; done");
    let run = edge.run("--restarts 3").sh(&script).start();
    wait_until("the rank", || runs.exists());
    // The master stays for as long as its `run` is connected.
    run.signal(SIGSTOP);
    edge.sandbox.write("go", "");
    let job = edge.application_id();
    wait_until("the job to end", || edge.status(&job)["state"] == "FINISHED");
    edge.kill_container("yarn-master");
    run.signal(SIGCONT);
    assert_eq!(run.finish().finished(), "");
    edge.assert_ended("SUCCEEDED");
    assert_eq!(std::fs::read_to_string(runs).unwrap(), "ran\n");
}

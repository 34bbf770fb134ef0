//! A job outlives its ApplicationMaster. These tests also run under Kerberos.

use std::collections::BTreeMap;

use super::edge_node::EdgeNode;
use crate::rig::{Library, wait_until};

const RANKS: usize = 2;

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
        .run(&format!("-n {RANKS}"))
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
    let job = edge.detach(&format!("-n {RANKS}"), &script);
    kill_master_and_end(&edge, || edge.mpictl("logs").arg(&job).finish().text());
    edge.mpictl("wait").arg(&job).finish().finished();
    wait_until("the application to end", || {
        edge.application().unwrap().final_status != "UNDEFINED"
    });
    assert_whole(&edge.mpictl("logs").arg(&job).succeed());
    edge.assert_ended("SUCCEEDED");
}

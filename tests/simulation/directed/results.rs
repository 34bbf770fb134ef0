//! A fault comes while a job's results get their names. They end up all there, or none.

use fastrand::Rng;
use mpictl_common::ids::JobId;
use mpictl_proto::v1::{self as pb, Milestone, Reason};

use super::{LONG, SEEDS};
use crate::agent::Machine;
use crate::client::{Client, Kill};
use crate::faults::{Fault, FaultMix};
use crate::kind::Kind;
use crate::program::Program;
use crate::run::{READY_AT, Simulation};
use crate::seeds;

const RANKS: u32 = 12;

/// Runs a job on two of three nodes until a few of its results have their names.
fn committing(rng: Rng, restarts: u32) -> (Simulation, JobId) {
    let program = Program { barriers: 1, work: 2000, has_results: true, ..Program::default() };
    let mut client = Client::new(0, program, RANKS, READY_AT);
    client.spec.restart = Some(pb::RestartPolicy { restarts, ..Default::default() });
    let machines = (0..3).map(|node| Machine::new(node, RANKS / 2, true)).collect();
    let mut run = Simulation::new(rng, Kind::Standing, FaultMix::None, machines, vec![client]);
    let job = run.run_until_stored(0, |_| true);
    run.run_until("the first results", |run| run.env.storage.count(job) == 2);
    (run, job)
}

/// Checks that the job ends in one of these ways, with the results that go with it.
#[track_caller]
fn assert_ends(run: &mut Simulation, job: JobId, ends: &[(Reason, u32)]) {
    let end = run.end_of(0);
    assert!(ends.contains(&end), "{end:?}");
    assert_eq!(run.env.storage.count(job), if end.0 == Reason::None { RANKS as usize } else { 0 });
}

#[test]
fn the_job_is_killed() {
    seeds::each(SEEDS, |rng| {
        let (mut run, job) = committing(rng, 0);
        run.clients[0].kill = Kill::At(0);
        assert_ends(&mut run, job, &[(Reason::Killed, 1), (Reason::None, 1)]);
    });
}

#[test]
fn a_node_is_lost() {
    for fault in [Fault::Reboot, Fault::Partition] {
        for (restarts, end) in [(0, (Reason::NodeLost, 1)), (1, (Reason::None, 2))] {
            seeds::each(SEEDS, |mut rng| {
                let (mut run, job) = committing(rng.fork(), restarts);
                run.inflict_for(fault, rng.usize(..2), LONG);
                assert_ends(&mut run, job, &[end]);
            });
        }
    }
}

#[test]
fn every_node_is_lost_and_the_next_attempt_clears_up() {
    seeds::each(SEEDS, |rng| {
        let (mut run, job) = committing(rng, 1);
        (0..2).for_each(|node| run.inflict_for(Fault::Reboot, node, 1000));
        assert_ends(&mut run, job, &[(Reason::None, 2)]);
    });
}

#[test]
fn a_node_and_the_coordinator_crash_once_the_results_are_final() {
    seeds::each(SEEDS, |rng| {
        let (mut run, job) = committing(rng, 1);
        run.run_until_stored(0, |job| job.cleared() == Milestone::Committed);
        run.inflict_for(Fault::Reboot, 1, LONG);
        run.restart_coordinator();
        assert_ends(&mut run, job, &[(Reason::None, 1)]);
    });
}

#[test]
fn the_decision_cannot_be_stored_and_a_node_and_the_coordinator_crash() {
    seeds::each(SEEDS, |rng| {
        let (mut run, job) = committing(rng, 0);
        run.inflict_for(Fault::BreakDisk, 0, 8000);
        run.run_for(5000);
        run.inflict_for(Fault::Reboot, 1, LONG);
        run.restart_coordinator();
        assert_ends(&mut run, job, &[(Reason::NodeLost, 1)]);
    });
}

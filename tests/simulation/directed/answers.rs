//! What was shown or acknowledged outlasts a crash, and a repeated request acts once.

use mpictl_proto::v1::Reason;

use super::{SEEDS, cluster, long_job, short_job};
use crate::client::Kill;
use crate::faults::Fault;
use crate::kind::Kind;
use crate::run::READY_AT;
use crate::seeds;

#[test]
fn a_queued_job_is_killed_while_no_write_succeeds() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 1, vec![long_job(0), short_job(1)]);
        run.run_until_stored(1, |_| true);
        run.inflict_for(Fault::BreakDisk, 0, 6000);
        run.clients[1].kill = Kill::At(run.env.now);
        run.run_for(3000);
        run.restart_coordinator();
        assert_eq!(run.end_of(1), (Reason::Killed, 1));
    });
}

#[test]
fn a_running_job_is_killed_while_no_write_succeeds() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 1, vec![long_job(0)]);
        run.run_until_stored(0, |job| job.running);
        run.inflict_for(Fault::BreakDisk, 0, 6000);
        run.clients[0].kill = Kill::At(run.env.now);
        run.run_for(3000);
        run.restart_coordinator();
        assert_eq!(run.end_of(0), (Reason::Killed, 1));
    });
}

#[test]
fn a_job_finishes_while_no_write_succeeds_and_its_node_reboots() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 1, vec![short_job(0)]);
        let job = run.run_until_stored(0, |job| job.running);
        run.inflict_for(Fault::BreakDisk, 0, 25_000);
        run.run_until("the rank to end", |run| !run.env.checker.has_ranks(job));
        run.run_for(2000);
        run.inflict_for(Fault::Reboot, 0, 0);
        run.restart_coordinator();
        run.finish();
    });
}

/// Restarts the coordinator the moment that it has answered a command about n1, whose record the
/// disk is slow to take.
fn crash_after(command: Fault) {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 2, vec![long_job(0)]);
        run.run_until_stored(0, |job| job.running);
        run.machines[1].retired = true;
        run.inflict_for(Fault::BreakDisk, 0, 2000);
        run.inflict_for(command, 1, 20_000);
        run.run_until("the answer", |run| run.coordinator.calls.is_answered(1));
        run.restart_coordinator();
        assert_eq!(run.end_of(0), (Reason::None, 1));
    });
}

#[test]
fn a_crash_follows_a_drain() {
    crash_after(Fault::Drain);
}

#[test]
fn a_crash_follows_a_removal() {
    crash_after(Fault::Remove);
}

#[test]
fn a_crash_does_not_bring_back_a_killed_job_whose_core_was_passed_on() {
    seeds::each(12, |rng| {
        let mut run = cluster(rng, Kind::Standing, 1, (0..3).map(short_job).collect());
        run.clients[1].kill = Kill::OncePlaced;
        run.run_until_stored(2, |job| job.plan.is_some());
        run.restart_coordinator();
        assert_eq!(run.end_of(2), (Reason::None, 1));
    });
}

/// The repeats come before the first answer, while the job runs, and after it has ended.
#[test]
fn a_request_is_repeated() {
    for kind in [Kind::Standing, Kind::OneMachine, Kind::Roster, Kind::OnDemand] {
        seeds::each(SEEDS, |rng| {
            let mut run = cluster(rng, kind, 2, vec![short_job(0)]);
            run.clients[0].repeats = vec![30_000, 4000, READY_AT, READY_AT];
            assert_eq!(run.end_of(0), (Reason::None, 1));
        });
    }
}

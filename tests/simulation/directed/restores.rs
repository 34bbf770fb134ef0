//! A coordinator starts from an older copy of its store, while nodes hold what the copy lacks.

use mpictl_common::spec::MAX_MOVES;
use mpictl_proto::v1::Reason;

use super::{LONG, SEEDS, cluster, long_job, short_job};
use crate::faults::Fault;
use crate::kind::Kind;
use crate::seeds;

#[test]
fn a_job_that_runs_in_the_copy_too_carries_on() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 2, vec![long_job(0)]);
        run.run_until_stored(0, |job| job.running);
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        run.run_for(5000);
        run.inflict_for(Fault::BackUpOrRestore, 0, 1000);
        assert_eq!(run.end_of(0), (Reason::None, 1));
    });
}

#[test]
fn a_job_that_waits_in_the_copy_has_started_since() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 1, vec![short_job(0), long_job(1)]);
        run.run_until_stored(1, |job| job.plan.is_none());
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        run.run_until_stored(1, |job| job.running);
        run.inflict_for(Fault::BackUpOrRestore, 0, 1000);
        run.finish();
    });
}

#[test]
fn a_later_attempt_runs_on_a_node_that_is_cut_off() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 2, vec![long_job(0)]);
        run.run_until_stored(0, |job| job.running);
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        run.inflict_for(Fault::Reboot, 0, 20_000);
        run.run_until_stored(0, |job| job.running && job.attempt == 2);
        run.run_for(10_000);
        run.inflict_for(Fault::Partition, 1, LONG);
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        run.finish();
    });
}

/// The last attempt has the long lease, and only an idle node can tell that the copy is old.
#[test]
fn a_job_that_waits_in_the_copy_runs_on_a_node_that_is_cut_off() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 2, vec![long_job(0)]);
        run.clients[0].spec.restart = None;
        run.run_until("both nodes", |run| run.coordinator.disk.contents.nodes.len() == 2);
        run.inflict_for(Fault::Drain, 0, 4000);
        run.inflict_for(Fault::Drain, 1, 8000);
        run.run_until_stored(0, |job| job.plan.is_none());
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        run.run_until_stored(0, |job| job.running);
        run.run_for(10_000);
        run.inflict_for(Fault::Partition, 0, LONG);
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        assert_eq!(run.end_of(0), (Reason::None, 2 + MAX_MOVES));
    });
}

#[test]
fn a_node_is_still_tearing_down_a_share_that_runs_in_the_copy() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 1, vec![short_job(0)]);
        let job = run.run_until_stored(0, |job| job.running);
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        run.run_until("the end", |run| run.coordinator.disk.contents.ended(job).is_some());
        run.inflict_for(Fault::FreezeShepherd, 0, 4000);
        run.run_for(1000);
        run.inflict_for(Fault::BackUpOrRestore, 0, 0);
        assert_eq!(run.end_of(0), (Reason::NodeLost, 1));
    });
}

//! However a share is lost, the next attempt waits until its ranks are gone.

use std::time::Duration;

use fastrand::Rng;
use mpictl_proto::v1::Reason;

use super::{LONG, SEEDS, cluster, long_job};
use crate::faults::Fault;
use crate::kind::Kind;
use crate::run::Simulation;
use crate::seeds;

/// Runs a job on n0 of two nodes until it has started.
fn running(rng: Rng, kind: Kind) -> Simulation {
    let mut run = cluster(rng, kind, 2, vec![long_job(0)]);
    run.run_until_stored(0, |job| job.running);
    run
}

/// Checks that the job finishes in a second attempt after these faults.
fn restarts_after(kind: Kind, faults: impl Fn(&mut Simulation)) {
    seeds::each(SEEDS, |rng| {
        let mut run = running(rng, kind);
        faults(&mut run);
        assert_eq!(run.end_of(0), (Reason::None, 2));
    });
}

#[test]
fn a_silent_node_is_removed() {
    restarts_after(Kind::Standing, |run| {
        run.inflict_for(Fault::Partition, 0, LONG);
        run.inflict_for(Fault::Remove, 0, 0);
    });
}

#[test]
fn the_coordinator_restarts_while_it_waits_for_a_removed_node() {
    restarts_after(Kind::Standing, |run| {
        run.inflict_for(Fault::Partition, 0, LONG);
        run.inflict_for(Fault::Remove, 0, 0);
        run.run_until_stored(0, |job| job.attempt == 2);
        run.restart_coordinator();
    });
}

#[test]
fn the_coordinator_restarts_with_shorter_timeouts() {
    restarts_after(Kind::Standing, |run| {
        run.inflict_for(Fault::Partition, 0, LONG);
        run.inflict_for(Fault::ShortenTimeouts, 0, 0);
    });
}

/// A new link would renew the lease, and the share could not be torn down yet.
#[test]
fn a_lost_node_comes_back_before_its_loss_is_stored() {
    restarts_after(Kind::Standing, |run| {
        run.inflict_for(Fault::Partition, 0, 6000);
        run.inflict_for(Fault::ShortenTimeouts, 0, 0);
        run.inflict_for(Fault::BreakDisk, 0, 20_000);
        run.run_for(19_500);
        run.inflict_for(Fault::Partition, 0, LONG);
    });
}

#[test]
fn an_agent_comes_back_with_a_new_incarnation() {
    restarts_after(Kind::Standing, |run| run.inflict_for(Fault::LoseAgentState, 0, 100));
}

#[test]
fn an_agent_comes_back_without_a_share() {
    restarts_after(Kind::Standing, |run| run.inflict_for(Fault::LoseShareRecord, 0, 100));
}

#[test]
fn a_shepherd_is_frozen_on_a_node_that_is_cut_off() {
    for kind in [Kind::Standing, Kind::Roster] {
        restarts_after(kind, |run| {
            run.inflict_for(Fault::FreezeShepherd, 0, LONG);
            run.inflict_for(Fault::Partition, 0, LONG);
        });
    }
}

/// The old lease is shorter than the new heartbeat.
#[test]
fn much_longer_timeouts_cost_a_running_job_nothing() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Standing, 1, vec![long_job(0)]);
        run.inflict_for(Fault::ShortenTimeouts, 0, 0);
        run.run_until_stored(0, |job| job.running);
        run.coordinator.timeouts.node = Duration::from_secs(80);
        run.restart_coordinator();
        assert_eq!(run.end_of(0), (Reason::None, 1));
    });
}

/// On one machine there are no leases, so nothing says when the ranks of a silent agent are gone.
#[test]
fn an_agent_is_frozen_where_there_are_no_leases() {
    seeds::each(SEEDS, |rng| {
        let mut run = running(rng, Kind::OneMachine);
        run.inflict_for(Fault::FreezeAgent, 0, LONG);
        assert_eq!(run.end_of(0), (Reason::NodeLost, 1));
    });
}

//! What a provider says decides how its one job goes on.

use mpictl_proto::v1::Reason;

use super::{SEEDS, cluster, long_job, short_job};
use crate::environment::NEVER;
use crate::faults::Fault;
use crate::kind::Kind;
use crate::network::Ending;
use crate::seeds;

#[test]
fn a_job_moves_to_a_new_agent_when_its_own_is_taken_away() {
    for fault in [Fault::Preempt, Fault::Abandon, Fault::KillAgent, Fault::StopAgent] {
        seeds::each(SEEDS, |rng| {
            let mut run = cluster(rng, Kind::OnDemand, 2, vec![long_job(0)]);
            run.run_until_stored(0, |job| job.running);
            run.inflict_for(fault, 0, 30_000);
            assert_eq!(run.end_of(0), (Reason::None, 2));
        });
    }
}

#[test]
fn a_provider_that_fails_ends_the_job_whatever_restarts_are_left() {
    for kind in [Kind::Roster, Kind::OnDemand] {
        seeds::each(SEEDS, |rng| {
            let mut run = cluster(rng, kind, 2, vec![long_job(0)]);
            run.run_until_stored(0, |job| job.running);
            run.inflict_for(Fault::FailProvider, 0, 0);
            assert_eq!(run.end_of(0), (Reason::Internal, 1));
        });
    }
}

#[test]
fn a_job_waits_for_the_whole_roster() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::Roster, 2, vec![short_job(0)]);
        run.machines[1].start_agent_at(20_000);
        run.run_until_stored(0, |job| job.plan.is_some());
        assert!(run.env.now >= 20_000);
        assert_eq!(run.end_of(0), (Reason::None, 1));
    });
}

#[test]
fn ranks_end_with_their_lease_when_a_coordinator_in_memory_dies() {
    seeds::each(SEEDS, |rng| {
        let mut run = cluster(rng, Kind::OnDemand, 1, vec![long_job(0)]);
        run.clients[0].program.endless = true;
        let job = run.run_until_stored(0, |job| job.running);
        let lease_ends = run.env.now + 13_000;
        run.inflict(Fault::CrashCoordinator(Ending::Silence), 0, NEVER);
        run.run_until("the rank to end", |run| !run.env.checker.has_ranks(job));
        assert!(run.env.now <= lease_ends);
    });
}

//! Random jobs under random faults, in each kind of cluster.

use crate::checker::Situation::{self, *};
use crate::faults::FaultMix;
use crate::kind::Kind;
use crate::run::Simulation;
use crate::seeds;

/// What only a cluster for one job reaches.
const OF_PROVIDERS: [Situation; 4] = [NodeGone, NodePreempted, ProviderFailed, AgentDismissed];

#[track_caller]
fn explore(kind: Kind, mix: FaultMix, runs: u64, situations: &[Situation]) {
    let outcomes =
        seeds::each(seeds::at_least(runs), |rng| Simulation::random(rng, kind, mix).finish());
    seeds::assert_reached(&outcomes, situations);
}

#[test]
fn a_standing_cluster_keeps_the_rules_under_any_faults() {
    let all = Situation::ALL.iter().copied().filter(|it| !OF_PROVIDERS.contains(it));
    explore(Kind::Standing, FaultMix::Any, 400, &all.collect::<Vec<_>>());
}

#[test]
fn one_machine_keeps_the_rules_under_any_faults() {
    explore(Kind::OneMachine, FaultMix::Any, 150, &[NodeGone, JobRestarted, SubmissionRepeated]);
}

#[test]
fn a_roster_keeps_the_rules_under_any_faults() {
    let situations = [ProviderFailed, AgentDismissed, LeaseRanOut, JobRestarted];
    explore(Kind::Roster, FaultMix::Any, 150, &situations);
}

#[test]
fn agents_on_demand_keep_the_rules_under_any_faults() {
    let situations = [NodeGone, NodePreempted, ProviderFailed, JobRestarted, WorldSpawned];
    explore(Kind::OnDemand, FaultMix::Any, 150, &situations);
}

#[test]
fn short_outages_harm_no_job_of_a_standing_cluster() {
    let situations = [CrashSplitARelease, ShepherdAdopted, TimeoutsChanged, StartedOnFullDisk];
    explore(Kind::Standing, FaultMix::Survivable, 150, &situations);
}

#[test]
fn short_outages_harm_no_cluster_for_one_job() {
    for kind in [Kind::OneMachine, Kind::Roster, Kind::OnDemand] {
        explore(kind, FaultMix::Survivable, 50, &[MessageDropped, WorldSpawned]);
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    seeds::each(4, |rng| {
        for kind in [Kind::Standing, Kind::OneMachine, Kind::Roster, Kind::OnDemand] {
            let run = || Simulation::random(rng.clone(), kind, FaultMix::Any).finish();
            assert_eq!(run(), run());
        }
    });
}

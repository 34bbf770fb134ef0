//! The coordinator's and the shepherd's real state machines, in a simulated cluster where time,
//! the network, the disk and every crash follow from a seed.
//!
//! `checker` holds the rules that are checked as a run goes, and `run` and `client` those for its
//! end. `SIMULATION_SEEDS=N` runs N seeds, and `SIMULATION_SEED=N` runs that one with a trace.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

mod agent;
mod checker;
mod client;
mod coordinator;
mod disk;
mod environment;
mod faults;
mod network;
mod program;
mod run;
mod seeds;
mod shepherd;

use mpictl_common::ids::{AttemptId, JobId};

use crate::agent::Machine;
use crate::checker::Situation;
use crate::client::{Client, Kill};
use crate::environment::Ms;
use crate::faults::{Fault, FaultMix};
use crate::network::Ending;
use crate::program::Program;
use crate::run::{Outcome, READY_AT, Simulation};

#[track_caller]
fn assert_reached(outcomes: &[Outcome], situations: &[Situation]) {
    for situation in situations.iter().filter(|_| seeds::only().is_none()) {
        let runs = outcomes.iter().filter(|outcome| outcome.seen.contains(situation)).count();
        println!("{situation:?} in {runs} of {} runs", outcomes.len());
        assert!(runs > 0, "no run reached {situation:?}");
    }
}

#[test]
fn no_faults_break_the_rules_or_keep_a_job_from_ending() {
    let outcomes =
        seeds::each(seeds::at_least(400), |rng| Simulation::random(rng, FaultMix::Any).finish());
    assert_reached(&outcomes, Situation::ALL);
}

#[test]
fn outages_shorter_than_the_node_timeout_harm_no_job() {
    let outcomes = seeds::each(seeds::at_least(200), |rng| {
        Simulation::random(rng, FaultMix::Survivable).finish()
    });
    assert_reached(&outcomes, &[Situation::CrashSplitARelease, Situation::ShepherdAdopted]);
}

/// After the last barrier, the nodes that have the release finish while the coordinator is away.
#[test]
fn a_crash_after_only_some_nodes_have_a_release_strands_none() {
    const NODES: usize = 3;
    seeds::each(24, |mut rng| {
        let id = AttemptId { job: JobId::from_bits(1), attempt: 1 };
        let program = Program { barriers: 3, work: 50, bulky: rng.bool(), ..Program::default() };
        let (barrier, lucky) = (rng.u32(1..=3), rng.usize(1..NODES));
        let machines = (0..NODES).map(|node| Machine::new(node, 2, true)).collect();
        let clients = vec![Client::new(id.job, program, 2 * NODES as u32, READY_AT)];
        let mut run = Simulation::new(rng, FaultMix::None, machines, clients);
        let past = |run: &Simulation| run.env.checker.shares_past(id, barrier);

        run.run_until("the release to be sent", |run| run.coordinator.last_release == barrier);
        let back_at = run.env.now + 5000;
        (lucky..NODES).for_each(|node| run.inflict(Fault::ResetLink(Ending::Silence), node, 0));
        run.run_until("some nodes to have it", |run| past(run) == lucky);
        run.inflict(Fault::CrashCoordinator(Ending::Reset), 0, back_at);
        run.run_until("the restart", |run| run.coordinator.cluster.is_some());
        assert_eq!(past(&run), lucky);

        assert!(run.finish().seen.contains(&Situation::CrashSplitARelease));
        assert_eq!(run.env.checker.ranks_succeeded(id), 2 * NODES);
    });
}

/// One job that runs for a few seconds on a core, from this time.
fn plain_job(number: u64, at: Ms) -> Client {
    let program = Program { barriers: 5, work: 3000, ..Program::default() };
    Client::new(JobId::from_bits(number), program, 1, at)
}

#[test]
fn a_hello_that_arrives_after_a_later_one_costs_no_job() {
    let outcomes = seeds::each(12, |rng| {
        let (machines, clients) = (vec![Machine::new(0, 1, true)], vec![plain_job(1, 4000)]);
        let mut run = Simulation::new(rng, FaultMix::None, machines, clients);
        run.run_until("the first Hello", |run| run.env.network.up_due().is_some());
        run.inflict(Fault::StallLink, 0, 5000);
        run.finish()
    });
    assert_reached(&outcomes, &[Situation::HelloOvertaken]);
}

#[test]
fn a_crash_does_not_bring_back_a_killed_job_whose_core_was_passed_on() {
    seeds::each(12, |rng| {
        let mut clients: Vec<_> = (1..=3).map(|number| plain_job(number, READY_AT)).collect();
        clients[1].kill = Kill::OncePlaced;
        let heir = clients[2].job.to_string();
        let mut run = Simulation::new(rng, FaultMix::None, vec![Machine::new(0, 1, true)], clients);
        run.run_until("the next job's placement to be stored", |run| {
            run.coordinator.disk.live_jobs().iter().any(|job| job.id == heir && job.plan.is_some())
        });
        run.inflict(Fault::CrashCoordinator(Ending::Reset), 0, run.env.now);
        run.finish();
    });
}

#[test]
fn a_seed_always_gives_the_same_run() {
    seeds::each(5, |rng| {
        let run = || Simulation::random(rng.clone(), FaultMix::Any).finish();
        assert_eq!(run(), run());
    });
}

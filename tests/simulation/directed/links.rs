//! Links that break or stall at an awkward moment cost no job.

use mpictl_common::ids::AttemptId;
use mpictl_proto::v1::Reason;

use super::{cluster, short_job};
use crate::agent::Machine;
use crate::checker::Situation;
use crate::client::Client;
use crate::faults::{Fault, FaultMix};
use crate::kind::Kind;
use crate::network::Ending;
use crate::program::Program;
use crate::run::{READY_AT, Simulation};
use crate::seeds;

/// After the last barrier, the nodes that have the release finish while the coordinator is away.
#[test]
fn a_crash_after_only_some_nodes_have_a_release_strands_none() {
    const NODES: usize = 3;
    seeds::each(24, |mut rng| {
        let program = Program { barriers: 3, work: 50, bulky: rng.bool(), ..Program::default() };
        let (barrier, lucky) = (rng.u32(1..=3), rng.usize(1..NODES));
        let machines = (0..NODES).map(|node| Machine::new(node, 2, true)).collect();
        let clients = vec![Client::new(0, program, 2 * NODES as u32, READY_AT)];
        let mut run = Simulation::new(rng, Kind::Standing, FaultMix::None, machines, clients);

        run.run_until("the release to be sent", |run| run.coordinator.last_release == barrier);
        let id = AttemptId { job: run.clients[0].job(&run.env).unwrap(), attempt: 1 };
        let past = |run: &Simulation| run.env.checker.shares_past(id, barrier);
        let back_at = run.env.now + 5000;
        (lucky..NODES).for_each(|node| run.inflict(Fault::ResetLink(Ending::Silence), node, 0));
        run.run_until("some nodes to have it", |run| past(run) == lucky);
        run.inflict(Fault::CrashCoordinator(Ending::Reset), 0, back_at);
        run.run_until("the restart", |run| run.coordinator.cluster.is_some());
        assert_eq!(past(&run), lucky);

        assert_eq!(run.end_of(0), (Reason::None, 1));
        assert!(run.env.checker.seen.contains(&Situation::CrashSplitARelease));
    });
}

#[test]
fn a_hello_that_arrives_after_a_later_one_costs_no_job() {
    let outcomes = seeds::each(12, |rng| {
        let late_job = Client::new(0, short_job(0).program, 1, 4000);
        let mut run = cluster(rng, Kind::Standing, 1, vec![late_job]);
        run.run_until("the first Hello", |run| run.env.network.up_due().is_some());
        run.inflict(Fault::StallLink, 0, 5000);
        assert_eq!(run.end_of(0), (Reason::None, 1));
        run.finish()
    });
    seeds::assert_reached(&outcomes, &[Situation::HelloOvertaken]);
}

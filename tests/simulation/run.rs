//! One run: whoever is due first takes a step, a fault may follow, and so on until all is quiet.

use std::collections::BTreeSet;

use fastrand::Rng;
use mpictl_common::ids::JobId;
use mpictl_proto::v1::NodeState;

use crate::agent::Machine;
use crate::client::Client;
use crate::coordinator::Coordinator;
use crate::faults::{Fault, Faults, Weather};
use crate::network::Network;
use crate::stage::{Ms, Stage};
use crate::witness::Situation;

/// Every agent has joined by then, and the faults and the jobs can begin.
pub const OPENING: Ms = 1000;
/// Far past the last fault and the longest queue timeout.
const PATIENCE: Ms = 600_000;
const MAX_STEPS: usize = 1_000_000;

#[derive(Clone, Copy)]
enum Actor {
    Coordinator,
    Machine(usize),
    Client(usize),
}

pub struct Simulation {
    pub stage: Stage,
    pub coordinator: Coordinator,
    machines: Vec<Machine>,
    clients: Vec<Client>,
    faults: Faults,
    steps: usize,
}

/// Enough to tell two runs apart.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub seen: BTreeSet<Situation>,
    pub steps: usize,
    pub ended_at: Ms,
}

impl Simulation {
    pub fn new(
        mut rng: Rng,
        weather: Weather,
        machines: Vec<Machine>,
        clients: Vec<Client>,
    ) -> Self {
        let faults = Faults::new(weather, &mut rng);
        let stage = Stage {
            now: 0,
            network: Network::new(machines.len(), rng.fork()),
            rng,
            names: Default::default(),
            witness: Default::default(),
            programs: clients.iter().map(|client| (client.job, client.program)).collect(),
            eventful: false,
            tracing: crate::seeds::only().is_some(),
        };
        Self { stage, coordinator: Coordinator::default(), machines, clients, faults, steps: 0 }
    }

    pub fn random(mut rng: Rng, weather: Weather) -> Self {
        let cores: Vec<u32> = (0..rng.usize(2..=4)).map(|_| rng.u32(1..=3)).collect();
        let machine = |(node, cores): (usize, &u32)| Machine::new(node, *cores, rng.u8(..4) > 0);
        let machines = cores.iter().enumerate().map(machine).collect();
        let (jobs, span) = (rng.u64(2..=7), rng.choice([100, 30_000]).unwrap());
        let client = |number| {
            let at = OPENING + rng.u64(..span);
            Client::random(JobId::from_bits(number), cores.iter().sum(), at, &mut rng)
        };
        let clients = (0..jobs).map(client).collect();
        Self::new(rng, weather, machines, clients)
    }

    pub fn run_until(&mut self, what: &str, reached: impl Fn(&Self) -> bool) {
        while !reached(self) {
            assert!(
                self.stage.now < PATIENCE && self.steps < MAX_STEPS,
                "gave up waiting for {what}: {:?}",
                self.coordinator.cluster.as_ref().map(|cluster| cluster.summaries())
            );
            self.step();
        }
    }

    /// Every job ends as it should, and nothing of it is left on a node or in the books.
    pub fn finish(&mut self) -> Outcome {
        self.run_until("every job to end", |it| {
            it.clients.iter().all(|client| it.coordinator.disk.ended(client.job).is_some())
        });
        self.run_until("the nodes to be clean", |it| {
            let is_empty = it.coordinator.cluster.as_ref().is_some_and(|it| it.job_count() == 0);
            is_empty && it.machines.iter().all(|machine| machine.is_clean())
        });
        for node in self.coordinator.cluster.as_ref().unwrap().node_statuses() {
            let all_free = node.free_cores == node.facts.as_ref().unwrap().cores;
            assert!(node.jobs == 0 && (all_free || node.state() == NodeState::Lost), "{node:?}");
        }
        let unharmed = self.faults.weather != Weather::Anything;
        self.clients.iter().for_each(|it| it.judge(&self.coordinator, unharmed, &self.stage));

        let Stage { witness, network, now, .. } = &mut self.stage;
        witness.seen.extend((network.repeated > 0).then_some(Situation::MessageRepeated));
        witness.seen.extend((network.dropped > 0).then_some(Situation::MessageDropped));
        Outcome { seen: witness.seen.clone(), steps: self.steps, ended_at: *now }
    }

    fn step(&mut self) {
        let Self { stage, coordinator, machines, clients, .. } = self;
        let mut next =
            (coordinator.due(stage).unwrap_or(Ms::MAX).max(stage.now), Actor::Coordinator);
        let machines_due = (0..).zip(&*machines).map(|(n, it)| (it.due(stage), Actor::Machine(n)));
        let clients_due =
            (0..).zip(&*clients).map(|(n, it)| (it.due(coordinator), Actor::Client(n)));
        for (due, actor) in machines_due.chain(clients_due) {
            if let Some(due) = due.map(|due| due.max(stage.now)).filter(|due| *due < next.0) {
                next = (due, actor);
            }
        }
        stage.now = next.0;
        match next.1 {
            Actor::Coordinator => coordinator.step(stage),
            Actor::Machine(node) => machines[node].step(stage),
            Actor::Client(number) => clients[number].step(coordinator, stage),
        }
        self.steps += 1;
        if let Some((fault, until)) = self.faults.next(stage).filter(|_| stage.now >= OPENING) {
            let node = stage.rng.usize(..machines.len());
            self.inflict(fault, node, until);
        }
    }

    /// `node` does not matter to a fault of the coordinator.
    pub fn inflict(&mut self, fault: Fault, node: usize, until: Ms) {
        let Self { stage, coordinator, .. } = self;
        let machine = &mut self.machines[node];
        let takes_its_jobs =
            matches!(fault, Fault::KillAgent | Fault::StopAgent) && !machine.stateful;
        if takes_its_jobs && self.faults.weather == Weather::Survivable {
            return;
        }
        stage.trace(format_args!("FAULT {fault:?} (n{node}) until {until}"));
        match fault {
            Fault::ResetLink(ending) => stage.network.end_all_of(node, ending, stage.now),
            Fault::StallLink => stage.network.stall(node, until),
            Fault::Partition => stage.network.partition(node, until),
            Fault::CrashCoordinator(ending) => coordinator.crash(until, ending, stage),
            Fault::FreezeCoordinator => coordinator.freeze(until),
            Fault::FillDisk => coordinator.disk.full_until = until,
            Fault::KillAgent => machine.kill_agent(until, stage),
            Fault::StopAgent => machine.stop_agent(until, stage),
            Fault::FreezeAgent => machine.freeze_agent(until),
            Fault::KillShepherd => machine.kill_a_shepherd(stage),
            Fault::Reboot => machine.reboot(until, stage),
        }
    }
}

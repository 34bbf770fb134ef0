//! One run: whoever is due first takes a step, a fault may follow, and so on until all is quiet.

use std::collections::BTreeSet;

use fastrand::Rng;
use mpictl_common::ids::JobId;
use mpictl_proto::v1::NodeState;

use crate::agent::Machine;
use crate::checker::Situation;
use crate::client::Client;
use crate::coordinator::Coordinator;
use crate::environment::{Environment, Ms};
use crate::faults::{Fault, FaultMix, Faults};
use crate::network::Network;

/// Every agent has joined by then, and the faults and the jobs can begin.
pub const READY_AT: Ms = 1000;
/// A run fails if it lasts this long, which is far past the last fault and the longest queue timeout.
const TIME_LIMIT: Ms = 600_000;
const MAX_STEPS: usize = 1_000_000;

#[derive(Clone, Copy)]
enum Actor {
    Coordinator,
    Machine(usize),
    Client(usize),
}

pub struct Simulation {
    pub env: Environment,
    pub coordinator: Coordinator,
    machines: Vec<Machine>,
    clients: Vec<Client>,
    faults: Faults,
    steps: usize,
}

/// A summary of a run, which is enough to tell two runs apart.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub seen: BTreeSet<Situation>,
    pub steps: usize,
    pub ended_at: Ms,
}

impl Simulation {
    pub fn new(mut rng: Rng, mix: FaultMix, machines: Vec<Machine>, clients: Vec<Client>) -> Self {
        let faults = Faults::new(mix, &mut rng);
        let env = Environment {
            now: 0,
            network: Network::new(machines.len(), rng.fork()),
            rng,
            names: Default::default(),
            checker: Default::default(),
            programs: clients.iter().map(|client| (client.job, client.program)).collect(),
            eventful: false,
            tracing: crate::seeds::only().is_some(),
        };
        Self { env, coordinator: Coordinator::default(), machines, clients, faults, steps: 0 }
    }

    pub fn random(mut rng: Rng, mix: FaultMix) -> Self {
        let cores: Vec<u32> = (0..rng.usize(2..=4)).map(|_| rng.u32(1..=3)).collect();
        let machine = |(node, cores): (usize, &u32)| Machine::new(node, *cores, rng.u8(..4) > 0);
        let machines = cores.iter().enumerate().map(machine).collect();
        let (jobs, span) = (rng.u64(2..=7), rng.choice([100, 30_000]).unwrap());
        let client = |number| {
            let at = READY_AT + rng.u64(..span);
            Client::random(JobId::from_bits(number), cores.iter().sum(), at, &mut rng)
        };
        let clients = (0..jobs).map(client).collect();
        Self::new(rng, mix, machines, clients)
    }

    pub fn run_until(&mut self, what: &str, reached: impl Fn(&Self) -> bool) {
        while !reached(self) {
            assert!(
                self.env.now < TIME_LIMIT && self.steps < MAX_STEPS,
                "gave up waiting for {what}: {:?}",
                self.coordinator.cluster.as_ref().map(|cluster| cluster.summaries())
            );
            self.step();
        }
    }

    /// Runs to the end. Checks that every job ended as it should, and holds and books nothing.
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
        let unharmed = self.faults.mix != FaultMix::Any;
        self.clients.iter().for_each(|it| it.judge(&self.coordinator, unharmed, &self.env));

        let Environment { checker, network, now, .. } = &mut self.env;
        checker.seen.extend((network.repeated > 0).then_some(Situation::MessageRepeated));
        checker.seen.extend((network.dropped > 0).then_some(Situation::MessageDropped));
        Outcome { seen: checker.seen.clone(), steps: self.steps, ended_at: *now }
    }

    fn step(&mut self) {
        let Self { env, coordinator, machines, clients, .. } = self;
        let mut next = (coordinator.due(env).unwrap_or(Ms::MAX).max(env.now), Actor::Coordinator);
        let machines_due = (0..).zip(&*machines).map(|(n, it)| (it.due(env), Actor::Machine(n)));
        let clients_due =
            (0..).zip(&*clients).map(|(n, it)| (it.due(coordinator), Actor::Client(n)));
        for (due, actor) in machines_due.chain(clients_due) {
            if let Some(due) = due.map(|due| due.max(env.now)).filter(|due| *due < next.0) {
                next = (due, actor);
            }
        }
        env.now = next.0;
        match next.1 {
            Actor::Coordinator => coordinator.step(env),
            Actor::Machine(node) => machines[node].step(env),
            Actor::Client(number) => clients[number].step(coordinator, env),
        }
        self.steps += 1;
        if let Some((fault, until)) = self.faults.next(env).filter(|_| env.now >= READY_AT) {
            let node = env.rng.usize(..machines.len());
            self.inflict(fault, node, until);
        }
    }

    /// Causes a fault. `node` does not matter to a fault of the coordinator.
    pub fn inflict(&mut self, fault: Fault, node: usize, until: Ms) {
        let Self { env, coordinator, .. } = self;
        let machine = &mut self.machines[node];
        let takes_its_jobs =
            matches!(fault, Fault::KillAgent | Fault::StopAgent) && !machine.stateful;
        if takes_its_jobs && self.faults.mix == FaultMix::Survivable {
            return;
        }
        env.trace(format_args!("FAULT {fault:?} (n{node}) until {until}"));
        match fault {
            Fault::ResetLink(ending) => env.network.end_all_of(node, ending, env.now),
            Fault::StallLink => env.network.stall(node, until),
            Fault::Partition => env.network.partition(node, until),
            Fault::CrashCoordinator(ending) => coordinator.crash(until, ending, env),
            Fault::FreezeCoordinator => coordinator.freeze(until),
            Fault::FillDisk => coordinator.disk.full_until = until,
            Fault::KillAgent => machine.kill_agent(until, env),
            Fault::StopAgent => machine.stop_agent(until, env),
            Fault::FreezeAgent => machine.freeze_agent(until),
            Fault::KillShepherd => machine.kill_a_shepherd(env),
            Fault::Reboot => machine.reboot(until, env),
        }
    }
}

//! One run: whoever is due first takes a step, a fault may follow, and so on until all is quiet.

use std::collections::BTreeSet;

use fastrand::Rng;
use mpictl_proto::v1::NodeState;

use crate::admin::Admin;
use crate::agent::Machine;
use crate::checker::Situation;
use crate::client::Client;
use crate::coordinator::Coordinator;
use crate::environment::{Environment, Ms, NEVER};
use crate::faults::{FaultMix, Faults};
use crate::kind::Kind;
use crate::provider::Provider;
use crate::restore::OpenRestore;

/// The agents that start at once have joined by then, and the faults and the jobs can begin.
pub const READY_AT: Ms = 1000;
/// A run fails if it lasts this long, which is far past the last fault and the longest queue timeout.
const TIME_LIMIT: Ms = 900_000;
const MAX_STEPS: usize = 1_000_000;

#[derive(Clone, Copy)]
enum Actor {
    Coordinator,
    Provider,
    Admin,
    Machine(usize),
    Client(usize),
}

pub struct Simulation {
    pub env: Environment,
    pub coordinator: Coordinator,
    pub provider: Provider,
    pub admin: Admin,
    pub machines: Vec<Machine>,
    pub clients: Vec<Client>,
    pub faults: Faults,
    pub open_restore: Option<OpenRestore>,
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
    pub fn new(
        mut rng: Rng,
        kind: Kind,
        mix: FaultMix,
        mut machines: Vec<Machine>,
        clients: Vec<Client>,
    ) -> Self {
        let faults = Faults::new(kind, mix, &mut rng);
        let mut env = Environment::new(kind, machines.len(), rng);
        let (coordinator, provider) = (Coordinator::new(), Provider::new(&mut machines, &mut env));
        let admin = Admin::default();
        Self {
            env,
            coordinator,
            provider,
            admin,
            machines,
            clients,
            faults,
            open_restore: None,
            steps: 0,
        }
    }

    pub fn random(mut rng: Rng, kind: Kind, mix: FaultMix) -> Self {
        let nodes = if kind == Kind::OnDemand { 8 } else { rng.usize(2..=4) };
        let machine =
            |node| Machine::new(node, rng.u32(1..=3), kind.is_standing() && rng.u8(..4) > 0);
        let machines: Vec<_> = (0..nodes).map(machine).collect();
        let cores = machines.iter().map(Machine::cores).sum();
        let (jobs, span) = match kind {
            Kind::Standing => (rng.u64(2..=7), rng.choice([100, 30_000]).unwrap()),
            Kind::OneMachine | Kind::Roster | Kind::OnDemand => (1, 1),
        };
        let client = |number| {
            let at = READY_AT + rng.u64(..span);
            Client::random(number, kind, cores, at, &mut rng)
        };
        let clients = (0..jobs).map(client).collect();
        Self::new(rng, kind, mix, machines, clients)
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
        self.run_until("every job to end, and the nodes to be clean", Self::is_quiet);
        let cluster = self.coordinator.cluster.as_ref().unwrap();
        for node in cluster.node_statuses() {
            let all_free = node.free_cores == node.facts.as_ref().unwrap().cores;
            assert!(node.jobs == 0 && (all_free || node.state() == NodeState::Lost), "{node:?}");
        }
        self.env.promises.check_nodes(cluster, false);
        let unharmed = self.faults.mix == FaultMix::Survivable;
        self.clients.iter().for_each(|it| it.judge(&self.coordinator, unharmed, &mut self.env));

        let Environment { checker, network, now, .. } = &mut self.env;
        checker.seen.extend((network.repeated > 0).then_some(Situation::MessageRepeated));
        checker.seen.extend((network.dropped > 0).then_some(Situation::MessageDropped));
        Outcome { seen: checker.seen.clone(), steps: self.steps, ended_at: *now }
    }

    fn is_quiet(&self) -> bool {
        let Self { env, coordinator, .. } = self;
        let is_done = |client: &Client| {
            client.end(coordinator, env).is_some() && client.due(coordinator, env).is_none()
        };
        coordinator.cluster.as_ref().is_some_and(|cluster| cluster.job_count() == 0)
            && self.machines.iter().all(Machine::is_clean)
            && self.clients.iter().all(is_done)
            && self.admin.due().is_none()
            && (env.kind != Kind::Roster || self.machines.iter().all(Machine::is_off))
    }

    fn step(&mut self) {
        self.follow_restore();
        let Self { env, coordinator, provider, admin, machines, clients, .. } = self;
        let mut next = (NEVER, Actor::Coordinator);
        let mut offer = |due: Option<Ms>, actor| {
            if let Some(due) = due.map(|due| due.max(env.now)).filter(|due| *due < next.0) {
                next = (due, actor);
            }
        };
        offer(coordinator.due(env), Actor::Coordinator);
        match env.kind.is_standing() {
            true => offer(admin.due(), Actor::Admin),
            false => offer(provider.due(machines, coordinator), Actor::Provider),
        }
        (0..).zip(&*machines).for_each(|(node, it)| offer(it.due(env), Actor::Machine(node)));
        (0..).zip(&*clients).for_each(|(n, it)| offer(it.due(coordinator, env), Actor::Client(n)));
        assert!(next.0 < NEVER, "nothing more will happen, and the run is not over");
        env.now = next.0;
        match next.1 {
            Actor::Coordinator => coordinator.step(env),
            Actor::Provider => provider.step(machines, coordinator, env),
            Actor::Admin => admin.step(coordinator, env),
            Actor::Machine(node) => machines[node].step(env),
            Actor::Client(number) => clients[number].step(coordinator, env),
        }
        self.steps += 1;
        if let Some((fault, until)) = self.faults.next(env).filter(|_| env.now >= READY_AT) {
            let alive: Vec<_> = (0..machines.len()).filter(|it| !machines[*it].is_off()).collect();
            let node = env.rng.choice(alive).unwrap_or_default();
            self.inflict(fault, node, until);
        }
    }
}

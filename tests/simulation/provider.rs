//! The provider of a cluster for one job. It starts agents, says which have ended, and stops the
//! rest when the job is over. A standing cluster has none.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::verdict;
use mpictl_coordinator::cluster::{Event, ProviderNews};

use crate::agent::Machine;
use crate::checker::Situation;
use crate::coordinator::Coordinator;
use crate::environment::{Environment, Ms, NEVER, delay, earliest, node_index, node_name};
use crate::kind::Kind;
use crate::network::Pipe;

/// The longest that an agent takes to start.
const START_TIME: Ms = 3000;

pub struct Provider {
    /// What it has said, on its way to the coordinator.
    outbox: Pipe<Event>,
    /// The machines on which it started an agent that it has not seen end.
    running: BTreeSet<usize>,
    /// The machines are used in order, and each only once. This many have been.
    used: usize,
    /// When each container that is being taken away ends.
    ends: BTreeMap<usize, Ms>,
    /// The demand that it last acted on.
    wanted: Wanted,
    closed: bool,
}

impl Provider {
    /// Starts the agents that come before any demand.
    pub fn new(machines: &mut [Machine], env: &mut Environment) -> Self {
        let mut outbox = Pipe::new();
        match env.kind {
            Kind::Standing | Kind::OneMachine => {}
            Kind::Roster => {
                outbox.send(0, Event::Expect(Roster { size: machines.len(), ..Roster::default() }));
                machines.iter_mut().for_each(|it| it.start_agent_at(env.rng.u64(..START_TIME)));
            }
            Kind::OnDemand => machines.iter_mut().for_each(|it| it.start_agent_at(NEVER)),
        }
        let used = if env.kind == Kind::OnDemand { 0 } else { machines.len() };
        let (running, (ends, wanted, closed)) = ((0..used).collect(), Default::default());
        Self { outbox, running, used, ends, wanted, closed }
    }

    pub fn due(&self, machines: &[Machine], coordinator: &Coordinator) -> Option<Ms> {
        let has_news = self.running.iter().any(|node| machines[*node].is_off())
            || self.wanted != coordinator.wanted
            || (coordinator.disk.contents.has_ended_job() && !self.closed);
        let said = self.outbox.due().map(|due| due.max(coordinator.absent_until));
        earliest([has_news.then_some(0), said, self.ends.values().copied().min()])
    }

    pub fn step(
        &mut self,
        machines: &mut [Machine],
        coordinator: &mut Coordinator,
        env: &mut Environment,
    ) {
        let now = env.now;
        for (node, _) in self.ends.extract_if(.., |_, at| *at <= now) {
            machines[node].reboot(NEVER, env);
        }
        let ended: Vec<_> = self.running.extract_if(.., |node| machines[*node].is_off()).collect();
        ended.into_iter().for_each(|node| self.report_end(node, &mut machines[node], env));
        self.wanted.clone_from(&coordinator.wanted);
        if coordinator.disk.contents.has_ended_job() {
            self.close(env);
        } else if env.kind == Kind::OnDemand {
            self.meet_demand(machines, env);
        }
        while coordinator.is_present(env)
            && let Some(event) = self.outbox.receive(now)
        {
            coordinator.hear_provider(event, env);
        }
    }

    /// Warns that a container is taken away, and takes it at `until`.
    pub fn preempt(&mut self, node: usize, until: Ms, env: &mut Environment) {
        if self.running.contains(&node) {
            env.checker.note(Situation::NodePreempted);
            self.ends.entry(node).or_insert(until);
            let news = ProviderNews::Preempting(node_name(node), "it was preempted".into());
            self.say(Event::Provider(news), env);
        }
    }

    pub fn abandon(&mut self, node: usize, until: Ms, env: &mut Environment) {
        env.network.partition(node, until);
        let news = ProviderNews::Abandoned(node_name(node), "it cannot be reached".into());
        self.say(Event::Provider(news), env);
    }

    pub fn fail(&mut self, env: &mut Environment) {
        env.checker.note(Situation::ProviderFailed);
        let news = ProviderNews::Failed(verdict::internal("the provider failed"));
        self.say(Event::Provider(news), env);
    }

    fn report_end(&mut self, node: usize, machine: &mut Machine, env: &mut Environment) {
        match env.kind {
            // Ranks may outlive a batch system's launcher, and nobody watches the pods of a roster.
            Kind::Roster if env.rng.bool() => return self.abandon(node, 0, env),
            Kind::Roster => return,
            // The ranks end with the container.
            Kind::OnDemand => machine.reboot(NEVER, env),
            _ => {}
        }
        env.checker.note(Situation::NodeGone);
        self.say(Event::NodeGone(node_name(node), "its agent ended".into()), env);
    }

    /// Gives back the agents that are lost, and starts more until there is room for every rank.
    fn meet_demand(&mut self, machines: &mut [Machine], env: &mut Environment) {
        let lost = self.wanted.nodes.iter().filter(|(_, alive)| !**alive);
        for node in lost.map(|(name, _)| node_index(name)).filter(|it| self.running.contains(it)) {
            self.ends.entry(node).or_insert(env.now + env.rng.u64(..20_000));
        }
        let is_coming = |node: &&usize| !self.wanted.nodes.contains_key(&node_name(**node));
        let coming = self.running.iter().filter(is_coming).map(|node| machines[*node].cores());
        let mut room: u32 = coming.sum();
        while room < self.wanted.ranks
            && let Some(machine) = machines.get_mut(self.used)
        {
            machine.start_agent_at(env.now + env.rng.u64(..START_TIME));
            room += machine.cores();
            self.running.insert(self.used);
            self.used += 1;
        }
    }

    /// Has the agents of a roster dismissed, once the job is over.
    fn close(&mut self, env: &mut Environment) {
        if !std::mem::replace(&mut self.closed, true) {
            self.say(Event::Dismiss, env);
        }
    }

    fn say(&mut self, event: Event, env: &mut Environment) {
        self.outbox.send(env.now + delay(&mut env.rng), event);
    }
}

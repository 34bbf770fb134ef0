//! The real [`Cluster`], driven as `coordinator/src/engine` drives it. A crash keeps only the disk.

mod calls;
mod standby;

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::demand::Wanted;
use mpictl_common::ids::{JobId, NodeName};
use mpictl_coordinator::cluster::{Cluster, Effect, Event, Hello, Settings, Time, Timeouts};
use mpictl_proto::v1::{self as pb, from_node::Message, order, to_node};

use self::calls::Calls;
use self::standby::Succession;
use crate::checker::Situation;
use crate::disk::{Disk, Write};
use crate::environment::{Environment, Ms, TIMEOUTS, earliest, node_index, node_name};
use crate::network::{Connection, Ending};

/// The coordinator's clock is this far ahead of the nodes'.
const CLOCK_OFFSET: Ms = 1 << 40;

pub struct Coordinator {
    /// Absent between a crash and the restart.
    pub cluster: Option<Cluster>,
    pub disk: Disk,
    /// The options that it is started with. They change only while it is down.
    pub timeouts: Timeouts,
    pub longest_timeouts: Timeouts,
    pub calls: Calls,
    succession: Succession,
    links: BTreeMap<usize, Connection>,
    /// It is dead or frozen until then.
    pub absent_until: Ms,
    /// The last demand that it published.
    pub wanted: Wanted,
    /// The jobs that it has given nodes.
    pub placed: BTreeSet<JobId>,
    /// The nodes that it has taken for lost.
    pub lost: BTreeSet<usize>,
    /// The number of the barrier whose release was sent last.
    pub last_release: u32,
}

impl Coordinator {
    pub fn new() -> Self {
        Self {
            cluster: None,
            disk: Disk::default(),
            timeouts: TIMEOUTS,
            longest_timeouts: TIMEOUTS,
            calls: Calls::default(),
            succession: Succession::default(),
            links: BTreeMap::new(),
            absent_until: 0,
            wanted: Wanted::default(),
            placed: BTreeSet::new(),
            lost: BTreeSet::new(),
            last_release: 0,
        }
    }

    pub fn is_present(&self, env: &Environment) -> bool {
        self.cluster.is_some() && env.now >= self.absent_until
    }

    pub fn due(&self, env: &Environment) -> Option<Ms> {
        let Some(cluster) = &self.cluster else { return Some(self.absent_until) };
        let deadline = cluster.next_deadline().map(|time| time.0.saturating_sub(CLOCK_OFFSET));
        let due = earliest([deadline, self.disk.due, env.network.up_due()]);
        earliest([due.map(|due| due.max(self.absent_until)), self.succession.due()])
    }

    pub fn step(&mut self, env: &mut Environment) {
        self.take_over_if_due(env);
        if self.cluster.is_none() {
            return self.start(env);
        }
        self.notice_stall(env);
        self.hear_disk(env);
        while let Some((connection, message)) = env.network.receive_up(env.now) {
            self.hear(connection, message, env);
            if env.rng.bool() {
                break;
            }
        }
        self.drain_effects(env);
    }

    pub fn freeze(&mut self, until: Ms) {
        self.absent_until = until.max(self.absent_until);
    }

    pub fn crash(&mut self, until: Ms, ending: Ending, env: &mut Environment) {
        (self.cluster, self.absent_until, env.network.listening) = (None, until, false);
        self.links.clear();
        self.succession.cancel();
        self.calls = Calls::default();
        self.disk.crash(env);
        (0..env.network.nodes()).for_each(|node| env.network.turn_away(node, ending, env.now));
    }

    fn start(&mut self, env: &mut Environment) {
        env.trace(format_args!("the coordinator starts with {:?}", self.timeouts));
        let settings = Settings { timeouts: self.timeouts, policy: env.kind.policy() };
        let stored = &self.disk.contents;
        env.promises.check_stored(stored);
        let (saved, epoch_id) = (stored.saved_state(), env.rng.u64(1..));
        self.cluster = Some(match env.kind.is_standing() {
            true => Cluster::restore(settings, saved, epoch_id, time(env)).unwrap(),
            false => Cluster::new(settings, time(env)),
        });
        if !self.disk.has_room(env) {
            env.checker.note(Situation::StartedOnFullDisk);
        }
        env.checker.coordinator_restarts += 1;
        env.network.listening = true;
        self.drain_effects(env);
        env.promises.check_nodes(self.cluster(), false);
    }

    fn cluster(&mut self) -> &mut Cluster {
        self.cluster.as_mut().unwrap()
    }

    fn notice_stall(&mut self, env: &mut Environment) {
        let deadline = self.cluster().next_deadline();
        if deadline.is_some_and(|due| time(env) > due + self.timeouts.heartbeat()) {
            env.checker.note(Situation::CoordinatorFrozen);
            self.handle(Event::WasFrozen, env);
        }
    }

    fn handle(&mut self, event: Event, env: &Environment) {
        if !matches!(event, Event::Ping(..) | Event::ClientSpoke { .. }) {
            env.trace(format_args!("the coordinator hears {event:?}"));
        }
        self.cluster().handle(event, time(env));
    }

    fn hear_disk(&mut self, env: &mut Environment) {
        self.disk.finish(env).into_iter().for_each(|outcome| self.handle(outcome, env));
    }

    fn hear(&mut self, connection: Connection, message: Option<Message>, env: &mut Environment) {
        let name = node_name(connection.node);
        let event = match message {
            Some(Message::Hello(hello)) => {
                return self.link(connection, hello.try_into().unwrap(), env);
            }
            _ if self.links.get(&connection.node) != Some(&connection) => return,
            None => return self.unlink(connection.node, env),
            Some(Message::UrgentLaneOf(_)) => unreachable!("the network stands for both lanes"),
            Some(Message::Ping(heartbeat)) => Event::Ping(name, heartbeat),
            Some(Message::FreePort(port)) => Event::FreePort(name, port),
            Some(Message::Fault(fault)) => Event::Fault(name, fault),
            Some(Message::Leaving(_)) => unreachable!("the simulated provider gives all warnings"),
            Some(Message::Goodbye(_)) => Event::Goodbye(name),
            Some(Message::News(pb::ShareNews { id, news })) => Event::News(
                name,
                (&id.unwrap()).try_into().unwrap(),
                Box::new(news.unwrap().kind.unwrap()),
            ),
        };
        self.handle(event, env);
    }

    fn link(&mut self, connection: Connection, hello: Hello, env: &mut Environment) {
        self.drain_effects(env);
        let name = node_name(connection.node);
        if self.links.get(&connection.node).is_some_and(|present| *present > connection) {
            env.checker.note(Situation::HelloOvertaken);
        }
        if env.network.is_banned(connection) || self.reaches_former_leader(&name, &hello, env) {
            return env.network.end(connection, Ending::Reset, env.now);
        }
        if self.cluster().turns_away(&name, &hello) {
            self.handle(Event::TurnedAway(hello.last_epoch), env);
            return env.network.end(connection, Ending::Reset, env.now);
        }
        if let Some(replaced) = self.links.insert(connection.node, connection) {
            env.network.end(replaced, Ending::Reset, env.now);
        }
        self.node_joined(connection.node, env);
        self.handle(Event::LinkUp(name, hello.into()), env);
        env.promises.check_nodes(self.cluster(), false);
    }

    fn unlink(&mut self, node: usize, env: &mut Environment) {
        if let Some(connection) = self.links.remove(&node) {
            env.network.end(connection, Ending::Reset, env.now);
            self.handle(Event::LinkDown(node_name(node)), env);
        }
    }

    /// Revokes a node's key, which closes the connections that were made with it.
    fn revoke(&mut self, node: usize, env: &mut Environment) {
        env.ledger.revoke(node);
        env.network.ban(node, env.now);
        self.unlink(node, env);
    }

    fn drain_effects(&mut self, env: &mut Environment) {
        loop {
            let effects = self.cluster().drain_effects(time(env));
            let last = effects.is_empty();
            let writes = effects.into_iter().filter_map(|it| self.carry_out(it, env)).collect();
            self.disk.write(writes, env);
            if last {
                return;
            }
            if !env.kind.is_standing() {
                self.hear_disk(env);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect, env: &mut Environment) -> Option<Write> {
        match effect {
            Effect::Save(job, record) => {
                env.trace(format_args!("the coordinator saves {job}: {record:?}"));
                return Some(Write::Job(job, record));
            }
            Effect::SaveNode(name, node) => {
                env.trace(format_args!("the coordinator saves {node:?}"));
                env.checker.seen.extend(node.lost.then_some(Situation::NodeLost));
                self.lost.extend(node.lost.then(|| node_index(&name)));
                return Some(Write::Node(name, Some(node)));
            }
            Effect::ForgetNode(name) => {
                self.lost.insert(node_index(&name));
                env.promises.node_forgotten(node_index(&name));
                return Some(Write::Node(name, None));
            }
            Effect::SaveEpoch(epoch) => {
                env.trace(format_args!("the coordinator saves {epoch:?}"));
                return Some(Write::Epoch(epoch));
            }
            Effect::SaveTerm(term) => {
                env.checker.note(Situation::TermRaised);
                return Some(Write::Term(term));
            }
            Effect::AnswerNode(node, result) => self.answer_node(node_index(&node), &result, env),
            Effect::Send(node, message) => self.send(&node, *message, env),
            Effect::SendLargeResult(result) => {
                for message in result.messages(result.data.clone().pack()) {
                    result.nodes.iter().for_each(|node| self.send(node, message.clone(), env));
                }
            }
            Effect::CloseLink(node) => self.unlink(node_index(&node), env),
            Effect::FreeName(node) if env.kind.is_standing() => self.revoke(node_index(&node), env),
            Effect::Acknowledge(job) => self.acknowledge(job, env),
            Effect::Unstored(job, _) | Effect::Reject(job, _) => self.reject(job, env),
            Effect::Publish(job, summary) => env.promises.show_verdict(job, &summary.verdict?),
            Effect::AttemptPlaced(id, _) => _ = self.placed.insert(id.job),
            Effect::Wanted(wanted) => self.wanted = wanted,
            _ => {}
        }
        None
    }

    fn send(&mut self, node: &NodeName, message: to_node::Message, env: &mut Environment) {
        self.inspect(&message, env);
        if let Some(connection) = self.links.get(&node_index(node)) {
            env.network.send_down(*connection, message, env.now);
        }
    }

    /// Looks at a message on its way to a node.
    fn inspect(&mut self, message: &to_node::Message, env: &Environment) {
        let to_node::Message::Order(pb::ShareOrder { id: Some(id), order: Some(order) }) = message
        else {
            return;
        };
        match order.kind.as_ref().unwrap() {
            order::Kind::Assign(_) => env.promises.check_assign(id.try_into().unwrap()),
            order::Kind::ReleaseChunk(chunk) => {
                self.last_release = chunk.id.as_ref().unwrap().sequence as u32;
            }
            _ => {}
        }
    }
}

fn time(env: &Environment) -> Time {
    Time(CLOCK_OFFSET + env.now)
}

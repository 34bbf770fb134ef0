//! The real [`Cluster`], driven as `coordinator/src/engine` drives it. A crash keeps only the disk.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::JobId;
use mpictl_coordinator::cluster::{Cluster, Effect, Event, Hello, Policy, Settings, Time};
use mpictl_proto::v1::{self as pb, from_node::Message, order, to_node};

use crate::checker::Situation;
use crate::disk::{Disk, Write};
use crate::environment::{Environment, Ms, TIMEOUTS, earliest, node_index, node_name};
use crate::network::{Connection, Ending};

const SETTINGS: Settings = Settings { timeouts: TIMEOUTS, policy: Policy::STANDING };
/// The coordinator's clock shares no origin with the nodes'.
const EPOCH: Ms = 1 << 40;

#[derive(Default)]
pub struct Coordinator {
    /// Absent between a crash and the restart.
    pub cluster: Option<Cluster>,
    pub disk: Disk,
    links: BTreeMap<usize, Connection>,
    /// It is dead or frozen until then.
    absent_until: Ms,
    /// Jobs whose last save failed. What is said of those is not promised to last.
    unsaved: BTreeSet<JobId>,
    pub crashed_with_unsaved: BTreeSet<JobId>,
    /// Jobs about which a call waits for its answer, and those whose last call was acknowledged.
    asked: BTreeSet<JobId>,
    pub acknowledged: BTreeSet<JobId>,
    /// The verdicts that watchers have been shown.
    pub announced: BTreeMap<JobId, pb::Verdict>,
    /// The number of the barrier whose release was sent last.
    pub last_release: u32,
}

impl Coordinator {
    pub fn due(&self, env: &Environment) -> Option<Ms> {
        let Some(cluster) = &self.cluster else { return Some(self.absent_until) };
        let deadline = cluster.next_deadline().map(|time| time.0.saturating_sub(EPOCH));
        let due = earliest([deadline, self.disk.due, env.network.up_due()]);
        due.map(|due| due.max(self.absent_until))
    }

    pub fn step(&mut self, env: &mut Environment) {
        let Some(cluster) = &self.cluster else { return self.restart(env) };
        if cluster.next_deadline().is_some_and(|due| time(env) > due + TIMEOUTS.heartbeat()) {
            env.checker.note(Situation::CoordinatorStalled);
            self.handle(Event::Stalled, env);
        }
        for outcome in self.disk.finish(env) {
            match outcome {
                Event::Saved(job, Ok(())) => self.unsaved.remove(&job),
                Event::Saved(job, Err(_)) => self.unsaved.insert(job),
                _ => false,
            };
            self.handle(outcome, env);
        }
        while let Some((connection, message)) = env.network.receive_up(env.now) {
            self.hear(connection, message, env);
            if env.rng.bool() {
                break;
            }
        }
        self.drain_effects(env);
    }

    /// Takes a client's call. Nothing comes of it while the coordinator is absent.
    pub fn call(&mut self, job: JobId, event: Event, env: &mut Environment) {
        self.acknowledged.remove(&job);
        if self.cluster.is_some() && env.now >= self.absent_until {
            self.asked.insert(job);
            self.handle(event, env);
            self.drain_effects(env);
        }
    }

    pub fn freeze(&mut self, until: Ms) {
        self.absent_until = until.max(self.absent_until);
    }

    pub fn crash(&mut self, until: Ms, ending: Ending, env: &mut Environment) {
        (self.cluster, self.absent_until, env.network.listening) = (None, until, false);
        self.links.clear();
        self.crashed_with_unsaved.append(&mut self.unsaved);
        self.asked.clear();
        self.disk.crash(env);
        (0..env.network.nodes()).for_each(|node| env.network.turn_away(node, ending, env.now));
    }

    fn restart(&mut self, env: &mut Environment) {
        env.trace(format_args!("the coordinator starts"));
        let (saved, epoch) = (self.disk.saved_state(), env.now + 1);
        self.cluster = Some(Cluster::restore(SETTINGS, saved, epoch, time(env)).unwrap());
        env.checker.coordinator_restarts += 1;
        env.network.listening = true;
        self.drain_effects(env);
    }

    fn handle(&mut self, event: Event, env: &Environment) {
        if !matches!(event, Event::Ping(..)) {
            env.trace(format_args!("the coordinator hears {event:?}"));
        }
        self.cluster.as_mut().unwrap().handle(event, time(env));
    }

    fn hear(&mut self, connection: Connection, message: Option<Message>, env: &mut Environment) {
        let name = node_name(connection.node);
        let event = match message {
            Some(Message::Hello(hello)) => {
                return self.link(connection, hello.try_into().unwrap(), env);
            }
            _ if self.links.get(&connection.node) != Some(&connection) => return,
            None => return self.unlink(connection.node, env),
            Some(Message::UrgentLaneOf(_)) => unreachable!("a simulated link has one lane"),
            Some(Message::Ping(heartbeat)) => Event::Ping(name, heartbeat),
            Some(Message::FreePort(port)) => Event::FreePort(name, port),
            Some(Message::Goodbye(_)) => Event::NodeGone(name, "its agent was stopped".into()),
            Some(Message::News(pb::ShareNews { id, news })) => {
                Event::News(name, (&id.unwrap()).try_into().unwrap(), news.unwrap().kind.unwrap())
            }
        };
        self.handle(event, env);
    }

    fn link(&mut self, connection: Connection, hello: Hello, env: &mut Environment) {
        self.drain_effects(env);
        let name = node_name(connection.node);
        if self.links.get(&connection.node).is_some_and(|present| *present > connection) {
            env.checker.note(Situation::HelloOvertaken);
        }
        if env.names.revoked.contains(&hello.incarnation)
            || self.cluster.as_ref().unwrap().turns_away(&name, &hello)
        {
            return env.network.end(connection, Ending::Reset, env.now);
        }
        if let Some(replaced) = self.links.insert(connection.node, connection) {
            env.network.end(replaced, Ending::Reset, env.now);
        }
        self.handle(Event::LinkUp(name, hello.into()), env);
    }

    fn unlink(&mut self, node: usize, env: &mut Environment) {
        if let Some(connection) = self.links.remove(&node) {
            env.network.end(connection, Ending::Reset, env.now);
            self.handle(Event::LinkDown(node_name(node)), env);
        }
    }

    fn drain_effects(&mut self, env: &mut Environment) {
        loop {
            let effects = self.cluster.as_mut().unwrap().drain_effects(time(env));
            let last = effects.is_empty();
            let writes = effects.into_iter().filter_map(|it| self.carry_out(it, env)).collect();
            self.disk.write(writes, env);
            if last {
                return;
            }
        }
    }

    fn carry_out(&mut self, effect: Effect, env: &mut Environment) -> Option<Write> {
        match effect {
            Effect::Save(job, record) => {
                env.trace(format_args!("the coordinator saves {job}: {record:?}"));
                return Some(Write::Job(job, record));
            }
            Effect::SaveEpoch(epoch) => return Some(Write::Epoch(epoch)),
            Effect::SaveNode(name, node) => {
                env.trace(format_args!("the coordinator saves {node:?}"));
                env.checker.seen.extend(node.lost.then_some(Situation::NodeLost));
                return Some(Write::Node(name, node));
            }
            Effect::ForgetNode(node) => return Some(Write::NoNode(node)),
            Effect::Send(node, message) => {
                self.last_release = barrier_released_by(&message).unwrap_or(self.last_release);
                env.network.send_down(*self.links.get(&node_index(&node))?, *message, env.now);
            }
            Effect::CloseLink(node) => self.unlink(node_index(&node), env),
            Effect::FreeName(node) => {
                env.names.revoked.extend(env.names.bound.remove(&node_index(&node)));
            }
            Effect::Acknowledge(job) if self.asked.remove(&job) && !self.unsaved.contains(&job) => {
                assert!(self.disk.record(job).is_some(), "{job} was acknowledged and not stored");
                self.acknowledged.insert(job);
            }
            Effect::Publish(job, summary) if !self.unsaved.contains(&job) => {
                let verdict = summary.verdict?;
                let first = self.announced.entry(job).or_insert(verdict.clone());
                assert_eq!(*first, verdict, "the verdict of {job} changed after it was shown");
            }
            _ => {}
        }
        None
    }
}

fn barrier_released_by(message: &to_node::Message) -> Option<u32> {
    let to_node::Message::Order(order) = message else { return None };
    let order::Kind::ReleaseChunk(chunk) = order.order.as_ref()?.kind.as_ref()? else {
        return None;
    };
    Some(chunk.id.as_ref()?.sequence as u32)
}

fn time(env: &Environment) -> Time {
    Time(EPOCH + env.now)
}

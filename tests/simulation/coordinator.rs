//! The real [`Cluster`], driven as `coordinator/src/engine` drives it. A crash keeps only the disk.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::JobId;
use mpictl_coordinator::cluster::{Cluster, Effect, Event, Hello, Policy, Settings, Time};
use mpictl_proto::v1::{self as pb, from_node::Message, order, to_node};

use crate::disk::{Disk, Write};
use crate::network::{Connection, Ending};
use crate::stage::{Ms, Stage, TIMEOUTS, earliest, node_index, node_name};
use crate::witness::Situation;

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
    pub fn due(&self, stage: &Stage) -> Option<Ms> {
        let Some(cluster) = &self.cluster else { return Some(self.absent_until) };
        let deadline = cluster.next_deadline().map(|time| time.0.saturating_sub(EPOCH));
        let due = earliest([deadline, self.disk.due, stage.network.up_due()]);
        due.map(|due| due.max(self.absent_until))
    }

    pub fn step(&mut self, stage: &mut Stage) {
        let Some(cluster) = &self.cluster else { return self.restart(stage) };
        if cluster.next_deadline().is_some_and(|due| time(stage) > due + TIMEOUTS.heartbeat()) {
            stage.witness.note(Situation::CoordinatorStalled);
            self.handle(Event::Stalled, stage);
        }
        for outcome in self.disk.finish(stage) {
            match outcome {
                Event::Saved(job, Ok(())) => self.unsaved.remove(&job),
                Event::Saved(job, Err(_)) => self.unsaved.insert(job),
                _ => false,
            };
            self.handle(outcome, stage);
        }
        while let Some((connection, message)) = stage.network.receive_up(stage.now) {
            self.hear(connection, message, stage);
            if stage.rng.bool() {
                break;
            }
        }
        self.settle(stage);
    }

    /// A client's call. Nothing comes of it while the coordinator is absent.
    pub fn call(&mut self, job: JobId, event: Event, stage: &mut Stage) {
        self.acknowledged.remove(&job);
        if self.cluster.is_some() && stage.now >= self.absent_until {
            self.asked.insert(job);
            self.handle(event, stage);
            self.settle(stage);
        }
    }

    pub fn freeze(&mut self, until: Ms) {
        self.absent_until = until.max(self.absent_until);
    }

    pub fn crash(&mut self, until: Ms, ending: Ending, stage: &mut Stage) {
        (self.cluster, self.absent_until, stage.network.listening) = (None, until, false);
        self.links.clear();
        self.crashed_with_unsaved.append(&mut self.unsaved);
        self.asked.clear();
        self.disk.crash(stage);
        (0..stage.network.nodes())
            .for_each(|node| stage.network.turn_away(node, ending, stage.now));
    }

    fn restart(&mut self, stage: &mut Stage) {
        stage.trace(format_args!("the coordinator starts"));
        let (nodes, jobs) = (self.disk.nodes.values().cloned().collect(), self.disk.live_jobs());
        self.cluster = Some(Cluster::restore(SETTINGS, nodes, jobs, time(stage)).unwrap());
        stage.witness.coordinator_restarts += 1;
        stage.network.listening = true;
        self.settle(stage);
    }

    fn handle(&mut self, event: Event, stage: &Stage) {
        if !matches!(event, Event::Ping(..)) {
            stage.trace(format_args!("the coordinator hears {event:?}"));
        }
        self.cluster.as_mut().unwrap().handle(event, time(stage));
    }

    fn hear(&mut self, connection: Connection, message: Option<Message>, stage: &mut Stage) {
        let name = node_name(connection.node);
        let event = match message {
            Some(Message::Hello(hello)) => {
                return self.link(connection, hello.try_into().unwrap(), stage);
            }
            _ if self.links.get(&connection.node) != Some(&connection) => return,
            None => return self.unlink(connection.node, stage),
            Some(Message::Ping(heartbeat)) => Event::Ping(name, heartbeat),
            Some(Message::Goodbye(_)) => Event::NodeGone(name, "its agent was stopped".into()),
            Some(Message::News(pb::ShareNews { id, news })) => {
                Event::News(name, (&id.unwrap()).try_into().unwrap(), news.unwrap().kind.unwrap())
            }
        };
        self.handle(event, stage);
    }

    fn link(&mut self, connection: Connection, hello: Hello, stage: &mut Stage) {
        self.settle(stage);
        let name = node_name(connection.node);
        if self.links.get(&connection.node).is_some_and(|present| *present > connection) {
            stage.witness.note(Situation::HelloOvertaken);
        }
        if stage.names.revoked.contains(&hello.incarnation)
            || self.cluster.as_ref().unwrap().is_overtaken(&name, &hello)
        {
            return stage.network.end(connection, Ending::Reset, stage.now);
        }
        if let Some(replaced) = self.links.insert(connection.node, connection) {
            stage.network.end(replaced, Ending::Reset, stage.now);
        }
        self.handle(Event::LinkUp(name, hello.into()), stage);
    }

    fn unlink(&mut self, node: usize, stage: &mut Stage) {
        if let Some(connection) = self.links.remove(&node) {
            stage.network.end(connection, Ending::Reset, stage.now);
            self.handle(Event::LinkDown(node_name(node)), stage);
        }
    }

    fn settle(&mut self, stage: &mut Stage) {
        loop {
            let effects = self.cluster.as_mut().unwrap().drain_effects(time(stage));
            let last = effects.is_empty();
            let writes = effects.into_iter().filter_map(|it| self.carry_out(it, stage)).collect();
            self.disk.write(writes, stage);
            if last {
                return;
            }
        }
    }

    fn carry_out(&mut self, effect: Effect, stage: &mut Stage) -> Option<Write> {
        match effect {
            Effect::Save(job, record) => {
                stage.trace(format_args!("the coordinator saves {job}: {record:?}"));
                return Some(Write::Job(job, record));
            }
            Effect::SaveNode(node) => {
                stage.trace(format_args!("the coordinator saves {node:?}"));
                stage.witness.seen.extend(node.lost.then_some(Situation::NodeLost));
                return Some(Write::Node(node));
            }
            Effect::ForgetNode(node) => return Some(Write::NoNode(node)),
            Effect::Send(node, message) => {
                self.last_release = barrier_released_by(&message).unwrap_or(self.last_release);
                stage.network.send_down(*self.links.get(&node_index(&node))?, *message, stage.now);
            }
            Effect::CloseLink(node) => self.unlink(node_index(&node), stage),
            Effect::FreeName(node) => {
                stage.names.revoked.extend(stage.names.bound.remove(&node_index(&node)));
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

fn time(stage: &Stage) -> Time {
    Time(EPOCH + stage.now)
}

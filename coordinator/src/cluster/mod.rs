//! Every decision of the coordinator, with no I/O and no clock.
//!
//! Feed any number of events to [`Cluster::handle`], then call [`Cluster::drain_effects`] and carry out its
//! effects in order. Call `settle` again no later than [`Cluster::next_deadline`]. Events about
//! jobs, attempts or nodes that are gone are ordinary, and are dropped.

mod arrangement;
mod attempt;
mod collectives;
mod job;
mod lifecycle;
mod links;
mod market;
mod named_hosts;
mod node;
mod orders;
mod placement;
mod policy;
mod provision;
mod queue;
mod records;
mod requests;
mod roster;
mod spawn;
mod staging;
mod status;
#[cfg(test)]
mod tests;
mod time;
mod traces;
mod world;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::ids::{AttemptId, JobId, NodeName, UserName};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

use self::job::Job;
pub use self::links::Hello;
use self::node::Node;
pub use self::policy::{LeaseRule, Policy, Settings};
pub use self::provision::ProviderNews;
pub use self::records::RestoreError;
use self::roster::Muster;
use self::time::{Alarm, Alarms};
pub use self::time::{Time, Timeouts};

impl Settings {
    /// How long a job or a spawn waits for nodes that have not joined.
    fn patience(self, spec: &Spec) -> Option<Duration> {
        spec.queue_timeout().or(self.policy.has_provider.then(|| spec.start_timeout()))
    }
}

#[derive(Debug, Clone)]
pub enum Event {
    /// A new link, which replaces the node's last. Ask [`Cluster::is_overtaken`] first.
    LinkUp(NodeName, Box<Hello>),
    LinkDown(NodeName),
    Ping(NodeName, pb::Heartbeat),
    News(NodeName, AttemptId, pb::news::Kind),
    /// The node is known to have ended, with its ranks, for this cause.
    NodeGone(NodeName, String),
    /// Whether the node is to take no new jobs.
    Drain(NodeName, bool),
    Remove(NodeName),
    /// The agent is stopping for good, and has killed its ranks.
    Goodbye(NodeName),
    Submit {
        job: JobId,
        owner: UserName,
        request_id: String,
        spec: Spec,
    },
    Kill {
        job: JobId,
        signal: Signal,
        now: bool,
        by: UserName,
    },
    Signal(JobId, Signal),
    Trace(JobId),
    ClientSpoke {
        job: JobId,
        suspended: bool,
    },
    ClientDown(JobId),
    /// The outcome of the job's one outstanding [`Effect::Save`].
    Saved(JobId, Result<(), String>),
    Provider(ProviderNews),
    /// The agents are this fixed set. It comes before the job.
    Expect(Roster),
    /// The job is over, so the agents of a roster are to stop.
    Dismiss,
    /// The coordinator itself did not run for a while, so silence proves nothing.
    Stalled,
}

#[derive(Debug, Clone)]
pub enum Effect {
    Send(NodeName, Box<pb::to_node::Message>),
    CloseLink(NodeName),
    /// Answer with [`Event::Saved`].
    Save(JobId, Record),
    SaveNode(Box<pb::StoredNode>),
    /// Delete what `SaveNode` stored.
    ForgetNode(NodeName),
    /// A node with no state is lost, so another agent may take its name.
    FreeName(NodeName),
    /// Everything asked of the job so far is stored, so those who asked may be answered.
    Acknowledge(JobId),
    /// The submission could not be stored. The job never existed.
    Reject(JobId, String),
    /// The job's summary, which may be the same as the last.
    Publish(JobId, Box<pb::JobStatus>),
    AttemptPlaced(AttemptId, Vec<NodeName>),
    AttemptOver(AttemptId),
    /// The attached client is gone for good.
    Detach(JobId),
    /// The last effect that watchers of the job need.
    Over(JobId),
    /// The stacks that an [`Event::Trace`] asked for.
    Traced(JobId, Vec<pb::Stack>),
    /// For the provider. It may be the same as the last.
    Wanted(Wanted),
}

#[derive(Debug, Clone)]
pub enum Record {
    Live(Box<pb::StoredJob>),
    Ended { request_id: String, status: Box<pb::JobStatus> },
}

pub struct Cluster {
    settings: Settings,
    /// The time of the call in progress.
    now: Time,
    nodes: BTreeMap<NodeName, Node>,
    jobs: HashMap<JobId, Job>,
    /// Jobs that wait for nodes, by order of arrival.
    queue: BTreeMap<u64, JobId>,
    /// Jobs with a spawn that waits for cores.
    spawning: BTreeSet<JobId>,
    arrivals: u64,
    alarms: Alarms,
    /// Jobs that `settle` must look at.
    touched: BTreeSet<JobId>,
    /// A job may have become able to start.
    reschedule: bool,
    /// The set of enrolled nodes changed, and with it what could ever run.
    nodes_changed: bool,
    /// Only if the agents are a fixed set.
    muster: Option<Muster>,
    effects: Vec<Effect>,
}

impl Cluster {
    pub fn new(settings: Settings, now: Time) -> Self {
        Self {
            settings,
            now,
            nodes: BTreeMap::new(),
            jobs: HashMap::new(),
            queue: BTreeMap::new(),
            spawning: BTreeSet::new(),
            arrivals: 0,
            alarms: Alarms::default(),
            touched: BTreeSet::new(),
            reschedule: false,
            nodes_changed: false,
            muster: None,
            effects: Vec::new(),
        }
    }

    /// Carries on from what an earlier coordinator stored. `jobs` are in order of arrival. Every
    /// node and client gets a full timeout to come back.
    pub fn restore(
        settings: Settings,
        nodes: Vec<pb::StoredNode>,
        jobs: Vec<pb::StoredJob>,
        now: Time,
    ) -> Result<Self, RestoreError> {
        let mut cluster = Self::new(settings, now);
        for stored in nodes {
            let name: NodeName = stored.name.parse()?;
            cluster.nodes.insert(name.clone(), Node::restore(stored, now));
            cluster.check_silence(&name);
        }
        for stored in jobs {
            let job = Job::restore(stored, cluster.next_arrival(), now)?;
            cluster.admit(job);
        }
        Ok(cluster)
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        self.now = now;
        match event {
            Event::LinkUp(node, hello) => self.link_up(node, *hello),
            Event::LinkDown(node) => self.link_down(&node),
            Event::Ping(node, heartbeat) => self.ping(node, heartbeat),
            Event::News(node, id, news) => self.news(&node, id, news),
            Event::NodeGone(node, cause) => self.lose_node(&node, &cause),
            Event::Drain(node, draining) => self.drain(&node, draining),
            Event::Remove(node) => self.remove(&node),
            Event::Trace(job) => self.trace(job),
            Event::Goodbye(node) => self.goodbye(&node),
            Event::Submit { job, owner, request_id, spec } => {
                let arrival = self.next_arrival();
                self.admit(Job::new(job, owner, request_id, spec, arrival, now));
            }
            Event::Kill { job, signal, now, by } => {
                self.change(job, |job| job.kill(signal, now, &by))
            }
            Event::Signal(job, signal) => self.deliver(job, signal),
            Event::ClientSpoke { job, suspended } => {
                self.change(job, |job| job.client_spoke(suspended, now))
            }
            Event::ClientDown(job) => self.change(job, |job| job.client_down(now)),
            Event::Saved(job, result) => self.saved(job, result),
            Event::Provider(news) => self.hear_provider(&news),
            Event::Expect(roster) => self.expect(roster),
            Event::Dismiss => self.dismiss(),
            Event::Stalled => {
                self.nodes.values_mut().for_each(|node| node.heard = now);
                self.jobs.values_mut().for_each(|job| job.client.heard = now);
            }
        }
    }

    /// Acts on the time and on everything handled since the last call.
    pub fn drain_effects(&mut self, now: Time) -> Vec<Effect> {
        self.now = now;
        while let Some(alarm) = self.alarms.pop_due(now) {
            match alarm {
                Alarm::Node(name) => self.check_silence(&name),
                Alarm::Job(job) => self.change(job, |_| ()),
            }
        }
        // Each job is stored and published once, after it has made every move that it can.
        let mut moved = BTreeSet::new();
        while !self.touched.is_empty() || self.reschedule || self.nodes_changed {
            self.schedule();
            for job in std::mem::take(&mut self.touched) {
                self.advance(job);
                moved.insert(job);
            }
        }
        moved.into_iter().for_each(|job| self.follow_up(job));
        std::mem::take(&mut self.effects)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.alarms.next()
    }

    fn next_arrival(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    fn change(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        if let Some(job) = self.jobs.get_mut(&id) {
            change(job);
            self.touched.insert(id);
        }
    }
}

//! The one task that owns the [`Cluster`]: it gives it events and the time, and carries out its
//! effects. Others send it closures through a [`Handle`]. Nothing here waits on a peer or a disk.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use mpictl_common::demand::Wanted;
use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::states::State;
use mpictl_common::units::millis;
use mpictl_common::verdict::reason_name;
use mpictl_proto::v1 as pb;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;
use tonic::Status;

use crate::cluster::{Cluster, Effect, Event, Hello, Settings, Time};
use crate::metrics::Totals;
use crate::store::{Outcome, Store, Write};
use crate::streams::Streams;
use crate::trust::Trust;

/// Senders wait when this many commands are queued, which slows the peers that they read from.
const QUEUE: usize = 1024;

type Command = Box<dyn FnOnce(&mut Engine) + Send>;

/// Resolves once what was asked of a job is stored, or to the reason that it was not.
pub type Receipt = oneshot::Receiver<Result<(), String>>;

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Command>);

pub struct Inbox(mpsc::Receiver<Command>);

pub fn channel() -> (Handle, Inbox) {
    let (sender, receiver) = mpsc::channel(QUEUE);
    (Handle(sender), Inbox(receiver))
}

impl Handle {
    pub async fn tell(&self, command: impl FnOnce(&mut Engine) + Send + 'static) {
        // The engine only stops with the runtime.
        let _ = self.0.send(Box::new(command)).await;
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.tell(move |engine| drop(reply.send(question(engine)))).await;
        answer.await.map_err(|_| Status::unavailable("the coordinator is shutting down"))
    }

    /// For the store's thread.
    pub fn report(&self, outcomes: Vec<Outcome>) {
        let _ = self.0.blocking_send(Box::new(|engine| engine.stored(outcomes)));
    }
}

/// The wall clock as it was at the start, moved on by the monotonic one.
#[derive(Clone, Copy)]
pub struct Clock {
    start: Instant,
    start_time: Time,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            start: Instant::now(),
            start_time: Time(millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())),
        }
    }

    pub fn now(self) -> Time {
        self.start_time + self.start.elapsed()
    }

    fn instant(self, time: Time) -> Instant {
        self.start + Duration::from_millis(time.0.saturating_sub(self.start_time.0))
    }
}

/// Tells a node's present link, or a job's present attachment, from those that it replaced.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Session(u64);

/// Dropping this ends the call in both directions.
pub struct Link {
    pub outbox: mpsc::Sender<pb::ToNode>,
    pub _open: oneshot::Sender<()>,
}

struct Watched {
    summary: watch::Sender<pb::JobStatus>,
    receipts: Vec<oneshot::Sender<Result<(), String>>>,
    attachment: Session,
    tracers: Vec<oneshot::Sender<Vec<pb::Stack>>>,
}

pub struct Engine {
    pub cluster: Cluster,
    pub totals: Totals,
    settings: Settings,
    clock: Clock,
    store: Store,
    streams: Streams,
    trust: Option<Trust>,
    links: HashMap<NodeName, (Session, Link)>,
    link_count: watch::Sender<usize>,
    wanted: watch::Sender<Wanted>,
    watched: HashMap<JobId, Watched>,
    sessions: u64,
}

impl Engine {
    pub fn new(
        cluster: Cluster,
        settings: Settings,
        clock: Clock,
        store: Store,
        streams: Streams,
        trust: Option<Trust>,
    ) -> Self {
        let (links, link_count, wanted, watched) = Default::default();
        Self {
            cluster,
            settings,
            clock,
            store,
            streams,
            trust,
            links,
            link_count,
            wanted,
            watched,
            sessions: 0,
            totals: Totals::default(),
        }
    }

    pub async fn run(mut self, Inbox(mut inbox): Inbox) {
        let mut commands = Vec::new();
        loop {
            self.settle();
            let deadline = self.cluster.next_deadline();
            let wake = self.clock.instant(deadline.unwrap_or_default());
            tokio::select! {
                received = inbox.recv_many(&mut commands, QUEUE) => if received == 0 { return },
                () = tokio::time::sleep_until(wake), if deadline.is_some() => {}
            }
            if deadline
                .is_some_and(|due| self.clock.now() > due + self.settings.timeouts.heartbeat())
            {
                self.handle(Event::Stalled);
            }
            commands.drain(..).for_each(|command| command(&mut self));
        }
    }

    pub fn handle(&mut self, event: Event) {
        self.cluster.handle(event, self.clock.now());
    }

    /// Makes room for the watchers and streams of a job that the cluster has just taken in.
    pub fn track(&mut self, job: JobId, attached: bool) {
        let summary = watch::Sender::new(self.cluster.summary(job).unwrap_or_default());
        self.watched.insert(
            job,
            Watched {
                summary,
                receipts: Vec::new(),
                attachment: Session::default(),
                tracers: Vec::new(),
            },
        );
        self.streams.job_live(job, attached);
    }

    /// Call right after an event about the job.
    pub fn receipt(&mut self, job: JobId) -> Receipt {
        let (sender, receipt) = oneshot::channel();
        match self.watched.get_mut(&job) {
            Some(watched) => watched.receipts.push(sender),
            None => drop(sender.send(Ok(()))),
        }
        receipt
    }

    /// The job's summaries, until it is over.
    pub fn watch(&self, job: JobId) -> Option<watch::Receiver<pb::JobStatus>> {
        self.watched.get(&job).map(|watched| watched.summary.subscribe())
    }

    /// The answer never comes for a job that is over.
    pub fn trace(&mut self, job: JobId) -> oneshot::Receiver<Vec<pb::Stack>> {
        let (sender, stacks) = oneshot::channel();
        self.watched.entry(job).and_modify(|watched| watched.tracers.push(sender));
        self.handle(Event::Trace(job));
        stacks
    }

    pub fn attach(&mut self, job: JobId) -> Session {
        let session = self.next_session();
        self.watched.entry(job).and_modify(|watched| watched.attachment = session);
        session
    }

    pub fn hear_client(&mut self, job: JobId, session: Session, event: Event) -> Receipt {
        if self.watched.get(&job).is_some_and(|watched| watched.attachment == session) {
            self.handle(event);
            return self.receipt(job);
        }
        oneshot::channel().1
    }

    pub fn link(&mut self, node: NodeName, hello: Hello, link: Link) -> Session {
        // What is still to be sent was meant for the old link.
        self.settle();
        let session = self.next_session();
        if self.cluster.is_overtaken(&node, &hello) {
            return session;
        }
        self.links.insert(node.clone(), (session, link));
        self.link_count.send_replace(self.links.len());
        self.handle(Event::LinkUp(node, Box::new(hello)));
        session
    }

    /// `None` means that the link has closed.
    pub fn hear_node(&mut self, node: &NodeName, session: Session, event: Option<Event>) {
        if self.links.get(node).is_some_and(|(present, _)| *present == session) {
            match event {
                Some(event) => self.handle(event),
                None => self.unlink(node),
            }
        }
    }

    pub fn link_count(&self) -> watch::Receiver<usize> {
        self.link_count.subscribe()
    }

    pub fn wanted(&self) -> watch::Receiver<Wanted> {
        self.wanted.subscribe()
    }

    fn unlink(&mut self, node: &NodeName) {
        if self.links.remove(node).is_some() {
            tracing::info!(%node, "link closed");
            self.link_count.send_replace(self.links.len());
            self.handle(Event::LinkDown(node.clone()));
        }
    }

    fn next_session(&mut self) -> Session {
        self.sessions += 1;
        Session(self.sessions)
    }

    fn stored(&mut self, outcomes: Vec<Outcome>) {
        for outcome in outcomes {
            match outcome {
                Outcome::Saved(job, result) => self.handle(Event::Saved(job, result)),
                Outcome::Expired(job) => self.streams.expire(job),
            }
        }
    }

    /// Carrying out an effect can raise an event, so this goes on until none is left.
    pub fn settle(&mut self) {
        loop {
            let effects = self.cluster.drain_effects(self.clock.now());
            if effects.is_empty() {
                return;
            }
            let writes: Vec<Write> =
                effects.into_iter().filter_map(|effect| self.carry_out(effect)).collect();
            if !writes.is_empty() {
                let outcomes = self.store.write(writes);
                self.stored(outcomes);
            }
        }
    }

    /// Returns what is to be written, so that one round's writes share a commit.
    fn carry_out(&mut self, effect: Effect) -> Option<Write> {
        match effect {
            Effect::Save(job, record) => return Some(Write::Job(job, record)),
            Effect::SaveNode(node) => {
                tracing::info!(
                    node = node.name,
                    "{}",
                    if node.lost {
                        "node lost"
                    } else if node.draining {
                        "node draining"
                    } else {
                        "node in service"
                    }
                );
                return Some(Write::Node(node));
            }
            Effect::ForgetNode(node) => return Some(Write::NoNode(node)),
            Effect::Send(node, message) => {
                // A node that is this far behind gets everything again on a new link.
                if self
                    .links
                    .get(&node)?
                    .1
                    .outbox
                    .try_send(pb::ToNode { message: Some(*message) })
                    .is_err()
                {
                    self.unlink(&node);
                }
            }
            Effect::CloseLink(node) => self.unlink(&node),
            Effect::FreeName(node) => {
                let trust = self.trust.clone()?;
                tokio::spawn(async move {
                    if let Err(error) = trust.unbind(&node).await {
                        tracing::error!(%node, %error, "cannot free the name of a lost node");
                    }
                });
            }
            Effect::Acknowledge(job) => self.answer(job, &Ok(())),
            Effect::Reject(job, cause) => {
                self.answer(job, &Err(cause));
                self.watched.remove(&job);
                self.streams.job_over(job);
            }
            Effect::Publish(job, summary) => {
                let publish = |last: &mut pb::JobStatus| std::mem::replace(last, *summary) != *last;
                self.watched.get(&job)?.summary.send_if_modified(publish);
            }
            Effect::AttemptPlaced(id, nodes) => {
                tracing::info!(job = %id.job, attempt = id.attempt, nodes = nodes.len(), "job placed");
                self.streams.attempt_placed(id, nodes);
            }
            Effect::Wanted(wanted) => {
                self.wanted.send_if_modified(|last| std::mem::replace(last, wanted) != *last);
            }
            Effect::Traced(job, stacks) => {
                self.watched
                    .get_mut(&job)?
                    .tracers
                    .drain(..)
                    .for_each(|it| drop(it.send(stacks.clone())));
            }
            Effect::AttemptOver(id) => self.streams.attempt_over(id),
            Effect::Detach(job) => self.streams.detach(job),
            Effect::Over(job) => {
                self.streams.job_over(job);
                let watched = self.watched.remove(&job)?;
                let last = watched.summary.borrow();
                self.totals.job_ended(&last);
                let reason = last.verdict.as_ref().and_then(reason_name);
                tracing::info!(%job, user = last.user, state = last.state().name(), reason, "job ended");
            }
        }
        None
    }

    fn answer(&mut self, job: JobId, result: &Result<(), String>) {
        for receipt in
            self.watched.get_mut(&job).into_iter().flat_map(|watched| watched.receipts.drain(..))
        {
            let _ = receipt.send(result.clone());
        }
    }
}

//! The task that drives the [`Cluster`]. It gives the cluster events and the time, and carries out
//! the cluster's effects. It never waits for a peer or a disk.
//!
//! A request passes through these files in order:
//!
//! 1. `handle.rs`: a service calls a method of [`EngineHandle`], which queues a command.
//! 2. `commands.rs`: the engine runs each command whole, with no other command in between.
//! 3. `effects.rs`: after each batch of commands, the engine does what the cluster decided.
//!
//! `node_links.rs` and `job_watchers.rs` hold the channels to the nodes and to the clients.

mod commands;
mod effects;
mod handle;
mod job_watchers;
mod node_links;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::future::OptionFuture;
use mpictl_common::demand::Wanted;
use mpictl_common::ids::{AttemptId, JobId, NodeName};
use mpictl_common::task;
use mpictl_proto::v1 as pb;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until};

use self::commands::Command;

pub use self::commands::{ClientChanged, Kill, NeedsSubmitter, NodeMessage, ONLOOKER, Submission};
pub use self::handle::{EngineHandle, EngineStopped, Inbox, channel};
use self::job_watchers::JobWatchers;
pub use self::job_watchers::SaveReceipt;
pub use self::node_links::NodeLink;
use self::node_links::NodeLinks;
use crate::clock::Clock;
use crate::cluster::{Cluster, Event, Settings, Time};
use crate::metrics::JobTotals;
use crate::store::Store;
use crate::trust::Trust;

/// How many commands may be queued. Past this, senders wait, which slows the peers that they read from.
const MAX_QUEUED_COMMANDS: usize = 1024;

/// A step in the life of a job or an attempt, which the engine publishes to its listener.
///
/// The listener is called on the engine's task, in the order of the cluster's effects, and must not
/// block. So it has dealt with `AttemptPlaced` before any node is told to start that attempt.
#[derive(Debug)]
pub enum LifecycleEvent {
    /// A job was submitted, or was found unfinished after a restart.
    JobLive { job: JobId, attached: bool },
    /// An attempt has these nodes, in the order of their shares. A spawn repeats it with more nodes.
    AttemptPlaced(AttemptId, Vec<NodeName>),
    /// An attempt has ended on all of its nodes.
    AttemptOver(AttemptId),
    /// The job's attached client is gone for good.
    ClientDetached(JobId),
    /// The job has a new client, or none.
    ClientChanged(JobId, pb::JobClient),
    /// The job has ended, or its submission could not be stored.
    JobOver(JobId),
    /// The record of an ended job was deleted because of its age.
    JobExpired(JobId),
}

/// The state of the engine's task. Once it is started, only an [`EngineHandle`] reaches it.
pub struct Engine {
    cluster: Cluster,
    settings: Settings,
    clock: Clock,
    /// The cluster's next deadline, as it was before the present batch of commands.
    due: Option<Time>,
    store: Store,
    /// Frees the names of lost nodes. Only a standing coordinator has one.
    trust: Option<Trust>,
    publish: Box<dyn Fn(LifecycleEvent) + Send>,
    links: NodeLinks,
    watchers: JobWatchers,
    /// The callers that wait for a change of each node to be stored.
    node_receipts: HashMap<NodeName, Vec<oneshot::Sender<Result<(), String>>>>,
    /// The agents that the cluster wants from its provider.
    wanted: watch::Sender<Wanted>,
    totals: JobTotals,
}

impl Engine {
    pub fn new(
        cluster: Cluster,
        settings: Settings,
        clock: Clock,
        store: Store,
        trust: Option<Trust>,
        listener: impl Fn(LifecycleEvent) + Send + 'static,
    ) -> Self {
        Self {
            cluster,
            settings,
            clock,
            due: None,
            store,
            trust,
            publish: Box::new(listener),
            links: NodeLinks::default(),
            watchers: JobWatchers::default(),
            node_receipts: HashMap::new(),
            wanted: watch::Sender::default(),
            totals: JobTotals::default(),
        }
    }

    /// Starts the engine's task. `restored` lists the jobs that the cluster already holds, each with
    /// whether it is attached. The listener has heard of them and their attempts when this returns.
    pub fn start(mut self, inbox: Inbox, restored: Vec<(JobId, bool)>) {
        for (job, attached) in restored {
            self.track_job(job, attached);
        }
        self.drain_effects();
        let engine = Arc::new(Mutex::new(self));
        let _ = inbox.engine.set(Arc::downgrade(&engine));
        task::spawn(Self::run(engine, inbox));
    }

    /// Runs commands and wakes the cluster at its deadlines, until every handle is dropped.
    async fn run(engine: Arc<Mutex<Self>>, mut inbox: Inbox) {
        let (mut commands, mut wake) = (Vec::new(), lock(&engine).next_wake());
        loop {
            tokio::select! {
                count = inbox.commands.recv_many(&mut commands, MAX_QUEUED_COMMANDS) => if count == 0 { return },
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
            }
            let Ok(next) = lock(&engine).take_turn(commands.drain(..)) else { break };
            wake = next;
        }
        // Another coordinator may have taken over. Later commands wait until this process steps down.
        std::future::pending().await
    }

    /// Runs commands and carries out their effects. Returns when the cluster must next be woken.
    fn take_turn(
        &mut self,
        commands: impl IntoIterator<Item = Command>,
    ) -> Result<Option<Instant>, EngineStopped> {
        self.run_batch(commands)?;
        self.drain_effects();
        Ok(self.next_wake())
    }

    fn next_wake(&self) -> Option<Instant> {
        self.cluster.next_deadline().map(|deadline| self.clock.instant(deadline))
    }

    /// Runs commands. Their effects are left for the engine's task.
    fn run_batch(
        &mut self,
        commands: impl IntoIterator<Item = Command>,
    ) -> Result<(), EngineStopped> {
        // A coordinator that may have been replaced must renew no lease. Its process is about to step down.
        if self.store.database().is_some_and(|database| !database.is_ours()) {
            return Err(EngineStopped);
        }
        self.due = self.cluster.next_deadline();
        commands.into_iter().for_each(|command| self.execute(command));
        Ok(())
    }

    /// Gives the cluster one event, at the present time.
    fn apply(&mut self, event: Event) {
        let now = self.read_clock();
        self.cluster.handle(event, now);
    }

    /// Returns the cluster for a question whose answer depends on the time, and that time.
    fn cluster_now(&mut self) -> (&Cluster, Time) {
        let now = self.read_clock();
        self.cluster.set_time(now);
        (&self.cluster, now)
    }

    /// Returns the time to give the cluster. If that is well past its deadline, the coordinator itself was
    /// frozen and no peer is to blame, so the cluster is told that first. A freeze can come between any two
    /// readings.
    fn read_clock(&mut self) -> Time {
        let (now, heartbeat) = (self.clock.now(), self.settings.timeouts.heartbeat());
        if self.due.take_if(|due| now > *due + heartbeat).is_some() {
            self.cluster.handle(Event::WasFrozen, now);
        }
        now
    }

    /// Tells the watchers and the listener about a job that the cluster has just taken in.
    fn track_job(&mut self, job: JobId, attached: bool) {
        self.watchers.add(job, self.cluster.summary(job).unwrap_or_default());
        (self.publish)(LifecycleEvent::JobLive { job, attached });
    }

    /// Closes a node's link, if it has one, and tells the cluster.
    fn close_link(&mut self, node: &NodeName) {
        if self.links.remove(node) {
            tracing::info!(%node, "link closed");
            self.apply(Event::LinkDown(node.clone()));
        }
    }
}

/// Locks the engine, and blocks the thread meanwhile. An async lock would be handed to the engine's task while that
/// task still waits to be run, behind those of thousands of nodes. Every `status` would then wait with it.
fn lock(engine: &Mutex<Engine>) -> MutexGuard<'_, Engine> {
    engine.lock().unwrap_or_else(PoisonError::into_inner)
}

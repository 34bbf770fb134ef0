//! The shares that an agent holds, each from its Assign until nothing of it is left.
//!
//! [`ShareSet`] routes the coordinator's orders to one task for each share, which runs a
//! [`ShareSupervisor`]. The other modules serve that supervisor:
//!
//! - `resources` acquires and frees what a share holds, with the help of `job_dir` and `strays`.
//!   `account` finds the user that it runs as.
//! - `spawned_worlds` deals devices to the ranks that it spawns.
//! - `spare`, `shepherd_process` and `shepherd_socket` start a shepherd and connect to it.
//! - `control_relay`, `stream_relay`, `file_relay` and `exec_relay` each serve one kind of connection to it.
//! - `mailbox` holds its orders, and `watchdog` notices if it stops answering after a Stop or at the
//!   end of its `lease`.

mod account;
mod context;
mod control_relay;
mod exec_relay;
mod file_relay;
mod job_dir;
mod lease;
mod mailbox;
mod resources;
mod shepherd_process;
mod shepherd_socket;
mod spare;
mod spawned_worlds;
mod strays;
mod stream_relay;
mod supervisor;
mod watchdog;

use std::collections::HashMap;
use std::sync::Arc;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::plan;
use mpictl_proto::v1 as pb;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::account::name_of;
pub use self::context::NodeContext;
use self::mailbox::{Mailbox, Overflow};
pub use self::spare::SpareSlot;
pub use self::strays::own_children;
use self::supervisor::{Origin, ShareSupervisor};
use crate::AgentError;
use crate::link::LinkWatch;
use crate::ports::{PortClaim, Ports};

/// All the shares of one agent. Because it remembers each share, a repeated Assign starts nothing.
/// Dropping it ends the supervisors' tasks and leaves the shepherds running.
pub struct ShareSet {
    context: Arc<NodeContext>,
    link_watch: LinkWatch,
    mailboxes: HashMap<AttemptId, Mailbox>,
    /// How many mailboxes there are.
    count: watch::Sender<usize>,
    tasks: JoinSet<AttemptId>,
    last_epoch: Option<pb::Epoch>,
    pub ports: Ports,
    /// The port of each share that has rank 0.
    port_claims: HashMap<AttemptId, PortClaim>,
}

impl ShareSet {
    /// Makes the set, and takes back the shares that the state directory records.
    pub async fn recover(
        context: Arc<NodeContext>,
        link_watch: LinkWatch,
    ) -> Result<Self, AgentError> {
        let records = context.store.as_ref().map(|store| store.records()).transpose()?;
        let mut shares = Self {
            last_epoch: None,
            context,
            link_watch,
            mailboxes: HashMap::new(),
            count: watch::Sender::new(0),
            tasks: JoinSet::new(),
            ports: Ports::default(),
            port_claims: HashMap::new(),
        };
        for (id, record) in records.into_iter().flatten() {
            if record.shepherd_pid.is_some() {
                shares.start_supervisor(id, Origin::Recorded(Box::new(record)));
            } else {
                supervisor::discard(id, &shares.context, record).await;
            }
        }
        Ok(shares)
    }

    /// Lists the shares, for a Hello.
    pub fn held(&self) -> Vec<pb::ShareId> {
        self.mailboxes.keys().map(|&id| id.into()).collect()
    }

    /// Returns a receiver of the number of shares.
    pub fn watch_count(&self) -> watch::Receiver<usize> {
        self.count.subscribe()
    }

    /// Follows the node's fault.
    pub fn faults(&self) -> watch::Receiver<String> {
        self.context.health.faults()
    }

    pub fn holds(&self, id: AttemptId) -> bool {
        self.mailboxes.contains_key(&id)
    }

    /// The last epoch that a coordinator has told this node, for a Hello.
    pub fn last_epoch(&self) -> Option<pb::Epoch> {
        self.last_epoch.or_else(|| self.context.store.as_ref()?.last_epoch())
    }

    /// Remembers the epoch in a message. A coordinator of protocol 1 sends none.
    pub fn note_epoch(&mut self, epoch: Option<pb::Epoch>) {
        // An Assign may arrive after a later message of the same coordinator.
        let is_known = |new: &pb::Epoch| {
            self.last_epoch.is_some_and(|last| {
                last.id == new.id && (last.restores, last.writes) >= (new.restores, new.writes)
            })
        };
        let Some(epoch) = epoch.filter(|epoch| !is_known(epoch)) else { return };
        self.last_epoch = Some(epoch);
        if let Some(Err(error)) = self.context.store.as_ref().map(|store| store.save_epoch(epoch)) {
            tracing::debug!(%error, "cannot save the coordinator's epoch");
        }
    }

    /// Starts a share, unless the agent already holds it.
    pub fn assign(&mut self, id: AttemptId, node: &NodeName, mut assign: pb::Assign) {
        self.note_epoch(assign.epoch);
        if !self.mailboxes.contains_key(&id) {
            let claim = self.hand_over_port(&mut assign);
            self.port_claims.extend(claim.map(|claim| (id, claim)));
            self.start_supervisor(id, Origin::Assigned(node.clone(), Box::new(assign)));
        }
    }

    /// Queues an order for a share's shepherd. An order for a share that is not held is late, and
    /// is dropped.
    pub fn forward(&mut self, id: AttemptId, order: pb::Order) -> Result<(), Overflow> {
        let Some(mailbox) = self.mailboxes.get(&id) else { return Ok(()) };
        mailbox.post(order)
    }

    /// Whether Ctrl-Z has stopped any job's `run`. The coordinator may be in that process, so its
    /// silence is then expected.
    pub fn any_suspended(&self) -> bool {
        self.mailboxes.values().any(Mailbox::is_suspended)
    }

    /// Starts to release a share, which `next_released` returns once it is gone. Returns false if
    /// the agent does not hold it.
    pub fn release(&self, id: AttemptId) -> bool {
        let Some(mailbox) = self.mailboxes.get(&id) else { return false };
        mailbox.release();
        true
    }

    /// Waits until nothing is left of some share, then forgets it and returns its id.
    pub async fn next_released(&mut self) -> AttemptId {
        while let Some(ended) = self.tasks.join_next().await {
            if let Ok(id) = ended {
                self.mailboxes.remove(&id);
                self.count.send_replace(self.mailboxes.len());
                self.port_claims.remove(&id);
                return id;
            }
        }
        std::future::pending().await
    }

    /// Releases every share, and waits until all are gone.
    pub async fn release_all(mut self) {
        self.mailboxes.values().for_each(Mailbox::release);
        while self.tasks.join_next().await.is_some() {}
    }

    /// Frees the leader's port, if this share has rank 0. A share that has all ranks is first given one.
    fn hand_over_port(&mut self, assign: &mut pb::Assign) -> Option<PortClaim> {
        let shares = plan::shares(assign.plan.as_ref()?);
        if shares.first() != Some(&assign.share) {
            return None;
        }
        let leader = assign.leader.as_mut()?;
        if shares.len() == 1 {
            leader.port = self.ports.offer();
        }
        self.ports.hand_over(leader.port)
    }

    fn start_supervisor(&mut self, id: AttemptId, origin: Origin) {
        let mailbox = Mailbox::default();
        self.mailboxes.insert(id, mailbox.clone());
        self.count.send_replace(self.mailboxes.len());
        let (context, link_watch) = (Arc::clone(&self.context), self.link_watch.clone());
        self.tasks.spawn(ShareSupervisor { id, context, link_watch, mailbox }.run(origin));
    }
}

//! The shares that an agent holds, each from its Assign until nothing of it is left. Holding one is
//! what keeps a repeated Assign from starting it twice.
//!
//! Each has a task of its own. Dropping this ends the tasks and leaves the shepherds running.

mod account;
mod context;
mod control_relay;
mod file_relay;
mod job_dir;
mod mailbox;
mod resources;
mod shepherd_process;
mod shepherd_socket;
mod spare;
mod strays;
mod stream_relay;
mod supervisor;
mod watchdog;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_proto::v1::{self as pb, order};
use tokio::task::JoinSet;

pub use self::context::NodeContext;
use self::mailbox::{Mailbox, Overflow};
pub use self::spare::SpareSlot;
use self::supervisor::{Origin, ShareSupervisor};
use crate::AgentError;
use crate::link::LinkWatch;

pub struct ShareSet {
    context: Arc<NodeContext>,
    link_watch: LinkWatch,
    mailboxes: HashMap<AttemptId, Mailbox>,
    suspended: HashSet<AttemptId>,
    tasks: JoinSet<AttemptId>,
}

impl ShareSet {
    /// Starts with the shares that the state directory records.
    pub async fn recover(
        context: Arc<NodeContext>,
        link_watch: LinkWatch,
    ) -> Result<Self, AgentError> {
        let records = context.store.as_ref().map(|store| store.records()).transpose()?;
        let mut shares = Self {
            context,
            link_watch,
            mailboxes: HashMap::new(),
            suspended: HashSet::new(),
            tasks: JoinSet::new(),
        };
        for (id, record) in records.into_iter().flatten() {
            if record.shepherd_pid.is_some() {
                shares.start_supervisor(id, Origin::Recorded(record));
            } else {
                supervisor::discard(id, &shares.context, record).await;
            }
        }
        Ok(shares)
    }

    pub fn held(&self) -> Vec<pb::ShareId> {
        self.mailboxes.keys().map(|&id| id.into()).collect()
    }

    pub fn assign(&mut self, id: AttemptId, node: &NodeName, assign: pb::Assign) {
        if !self.mailboxes.contains_key(&id) {
            self.start_supervisor(id, Origin::Assigned(node.clone(), Box::new(assign)));
        }
    }

    pub fn forward(&mut self, id: AttemptId, order: pb::Order) -> Result<(), Overflow> {
        let Some(mailbox) = self.mailboxes.get(&id) else { return Ok(()) };
        if let Some(order::Kind::Suspend(pb::Suspend { suspended })) = order.kind {
            if suspended {
                self.suspended.insert(id);
            } else {
                self.suspended.remove(&id);
            }
        }
        mailbox.post(order)
    }

    /// Whether Ctrl-Z has stopped a job's `run`, which may be the coordinator.
    pub fn any_suspended(&self) -> bool {
        !self.suspended.is_empty()
    }

    /// False if there is no such share. Otherwise `next_released` gives it in time.
    pub fn release(&self, id: AttemptId) -> bool {
        let Some(mailbox) = self.mailboxes.get(&id) else { return false };
        mailbox.release();
        true
    }

    pub async fn next_released(&mut self) -> AttemptId {
        while let Some(ended) = self.tasks.join_next().await {
            if let Ok(id) = ended {
                self.mailboxes.remove(&id);
                self.suspended.remove(&id);
                return id;
            }
        }
        std::future::pending().await
    }

    pub async fn release_all(mut self) {
        self.mailboxes.values().for_each(Mailbox::release);
        while self.tasks.join_next().await.is_some() {}
    }

    fn start_supervisor(&mut self, id: AttemptId, origin: Origin) {
        let mailbox = Mailbox::default();
        self.mailboxes.insert(id, mailbox.clone());
        let (context, link_watch) = (Arc::clone(&self.context), self.link_watch.clone());
        self.tasks.spawn(ShareSupervisor { id, context, link_watch, mailbox }.run(origin));
    }
}

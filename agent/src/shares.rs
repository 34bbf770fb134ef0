//! The shares that an agent holds, each from its Assign until nothing of it is left. Holding one is
//! what keeps a repeated Assign from starting it twice.
//!
//! Each has a task of its own. Dropping this ends the tasks and leaves the shepherds running.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_proto::v1::{self as pb, order};
use tokio::task::JoinSet;

use crate::AgentError;
use crate::share::{self, Mailbox, Origin, Overflow, Share, Site};
use crate::uplink::Signals;

pub struct Shares {
    site: Arc<Site>,
    signals: Signals,
    mailboxes: HashMap<AttemptId, Mailbox>,
    suspended: HashSet<AttemptId>,
    tasks: JoinSet<AttemptId>,
}

impl Shares {
    /// Starts with the shares that the state directory records.
    pub async fn recover(site: Arc<Site>, signals: Signals) -> Result<Self, AgentError> {
        let records = site.store.as_ref().map(|store| store.records()).transpose()?;
        let mut shares = Self {
            site,
            signals,
            mailboxes: HashMap::new(),
            suspended: HashSet::new(),
            tasks: JoinSet::new(),
        };
        for (id, record) in records.into_iter().flatten() {
            if record.shepherd_pid.is_some() {
                shares.hold(id, Origin::Recorded(record));
            } else {
                share::discard(id, &shares.site, record).await;
            }
        }
        Ok(shares)
    }

    pub fn held(&self) -> Vec<pb::ShareId> {
        self.mailboxes.keys().map(|&id| id.into()).collect()
    }

    pub fn assign(&mut self, id: AttemptId, node: &NodeName, assign: pb::Assign) {
        if !self.mailboxes.contains_key(&id) {
            self.hold(id, Origin::Assigned(node.clone(), Box::new(assign)));
        }
    }

    pub fn pass_on(&mut self, id: AttemptId, order: pb::Order) -> Result<(), Overflow> {
        let Some(mailbox) = self.mailboxes.get(&id) else { return Ok(()) };
        match order.kind {
            Some(order::Kind::Suspend(pb::Suspend { suspended: true })) => {
                self.suspended.insert(id)
            }
            Some(order::Kind::Suspend(_)) => self.suspended.remove(&id),
            _ => false,
        };
        mailbox.post(order)
    }

    /// Whether Ctrl-Z has stopped a job's `run`, which may be the coordinator.
    pub fn any_suspended(&self) -> bool {
        !self.suspended.is_empty()
    }

    /// False if there is no such share. Otherwise `next_released` gives it in time.
    pub fn release(&self, id: AttemptId) -> bool {
        self.mailboxes.get(&id).map(Mailbox::release).is_some()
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

    fn hold(&mut self, id: AttemptId, origin: Origin) {
        let mailbox = Mailbox::default();
        self.mailboxes.insert(id, mailbox.clone());
        let (site, signals) = (Arc::clone(&self.site), self.signals.clone());
        self.tasks.spawn(Share { id, site, signals, mailbox }.live(origin));
    }
}

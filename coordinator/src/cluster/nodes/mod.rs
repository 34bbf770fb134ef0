//! Holds the enrolled nodes and their bookings, and remembers what has changed for the scheduler.

mod node;
mod ports;
mod records;
mod roster;

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::demand::Roster;
use mpictl_common::ids::{AttemptId, JobId, NameError, NodeName};
use mpictl_proto::v1 as pb;

pub use self::node::{LinkState, Node};
pub use self::ports::PortOffer;
use self::records::Unsaved;
use self::roster::RosterState;
use super::resources::Resources;
use super::{Hello, Time};

/// The longest reason for which a node is drained.
pub const MAX_REASON_CHARS: usize = 256;

/// How far the nodes have changed since the scheduler last looked. Each value includes the one before.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeChange {
    #[default]
    None,
    /// More may be free, so a waiting job may now start.
    Availability,
    /// Nodes have come, gone or changed, and with them what could ever run.
    Membership,
}

/// A method that is given the name of an unknown node does nothing.
#[derive(Default)]
pub struct Nodes {
    by_name: BTreeMap<NodeName, Node>,
    /// Present only if the agents are a fixed set.
    roster: Option<RosterState>,
    change: NodeChange,
    unsaved: BTreeMap<NodeName, Unsaved>,
}

/// Reading.
impl Nodes {
    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.by_name.get(name)
    }

    /// All nodes, in natural order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Node> {
        self.by_name.values()
    }

    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    /// Whether a later Hello from the same agent has already been taken in.
    pub fn is_overtaken(&self, name: &NodeName, hello: &Hello) -> bool {
        self.get(name).is_some_and(|node| {
            !node.is_lost()
                && node.incarnation == hello.incarnation
                && node.greeted_at_ms > hello.sent_at_ms
        })
    }

    pub fn has_roster(&self) -> bool {
        self.roster.is_some()
    }

    /// Whether some agents of a fixed set have yet to join.
    pub fn is_gathering(&self) -> bool {
        self.roster.as_ref().is_some_and(RosterState::is_gathering)
    }

    /// Whether the agents are a fixed set, and no more will join.
    pub fn is_complete(&self) -> bool {
        self.has_roster() && !self.is_gathering()
    }

    pub fn is_dismissed(&self) -> bool {
        self.roster.as_ref().is_some_and(RosterState::is_dismissed)
    }
}

/// Membership and links.
impl Nodes {
    /// Says how far the nodes have changed since the last call.
    pub fn take_change(&mut self) -> NodeChange {
        std::mem::take(&mut self.change)
    }

    /// Adds a node that an earlier coordinator stored, and returns its name.
    pub fn restore(&mut self, stored: pb::StoredNode, now: Time) -> Result<NodeName, NameError> {
        let name: NodeName = stored.name.parse()?;
        self.by_name.insert(name.clone(), Node::restore(name.clone(), stored, now));
        Ok(name)
    }

    /// Takes in the Hello of a new link.
    pub fn link_up(&mut self, name: &NodeName, hello: &Hello, now: Time) {
        let new = || Node::restore(name.clone(), pb::StoredNode::default(), now);
        let node = self.by_name.entry(name.clone()).or_insert_with(new);
        let before = node.stored();
        node.facts = hello.facts.clone();
        node.incarnation = hello.incarnation.clone();
        node.given_up = false;
        node.awaiting_epilog.clear();
        node.stateful = hello.stateful;
        node.free_ports = ports::offered(&hello.free_ports);
        (node.link, node.heard_at, node.greeted_at_ms) = (LinkState::Up, now, hello.sent_at_ms);
        if let Some(cores) = self.roster.as_ref().and_then(|roster| roster.cores_of(name)) {
            node.facts.cores = cores;
        }
        if node.stored() != before {
            self.record_changed(name);
            self.note(NodeChange::Membership);
        }
        self.set_fault(name, &hello.fault);
        self.note(NodeChange::Availability);
        self.check_roster();
    }

    pub fn link_down(&mut self, name: &NodeName) {
        // The provider of a fixed set is told of silent nodes after the scheduler has run.
        let change = if self.has_roster() { NodeChange::Availability } else { NodeChange::None };
        self.edit(name, change, |node| node.link = LinkState::Down);
    }

    pub fn lose(&mut self, name: &NodeName) {
        self.edit(name, NodeChange::Membership, |node| node.link = LinkState::Lost);
        self.record_changed(name);
    }

    /// Notes that the provider has ended a node's agent, or is about to.
    pub fn give_up(&mut self, name: &NodeName) {
        self.edit(name, NodeChange::None, |node| node.given_up = true);
    }

    /// Whether a Hello comes from an agent that its provider has given up.
    pub fn is_given_up(&self, name: &NodeName, hello: &Hello) -> bool {
        self.get(name).is_some_and(|node| node.given_up && node.incarnation == hello.incarnation)
    }

    /// Notes a sign of life. Returns false if the node has no link that it could have come by.
    pub fn hear(&mut self, name: &NodeName, now: Time) -> bool {
        let Some(node) = self.by_name.get_mut(name).filter(|node| node.is_linked()) else {
            return false;
        };
        node.heard_at = now;
        true
    }

    /// Gives every node a full timeout from now.
    pub fn forgive_silence(&mut self, now: Time) {
        self.by_name.values_mut().for_each(|node| node.heard_at = now);
    }

    /// Drains a node for this reason, or with `None` puts it back in service.
    pub fn set_drain(&mut self, name: &NodeName, reason: Option<String>) {
        self.edit(name, NodeChange::Membership, |node| node.drain = reason);
        self.record_changed(name);
    }

    /// Takes in why an agent takes no job. An empty text means that it does.
    pub fn set_fault(&mut self, name: &NodeName, fault: &str) {
        let fault: String = fault.chars().take(MAX_REASON_CHARS).collect();
        if self.get(name).is_some_and(|node| node.fault != fault) {
            self.edit(name, NodeChange::Membership, |node| node.fault = fault);
        }
    }

    /// Makes a lost node due to be forgotten at once, even if its agent has state.
    pub fn expire(&mut self, name: &NodeName) {
        self.edit(name, NodeChange::None, |node| (node.stateful, node.heard_at) = (false, Time(0)));
        self.record_changed(name);
    }

    pub fn forget(&mut self, name: &NodeName) {
        self.by_name.remove(name);
        self.record_changed(name);
    }

    /// Declares that the agents are this fixed set.
    pub fn expect(&mut self, roster: Roster) {
        self.roster = Some(RosterState::new(roster));
        self.check_roster();
    }

    /// Notes that the agents of a fixed set are to stop.
    pub fn dismiss(&mut self) {
        if let Some(roster) = &mut self.roster {
            roster.dismiss();
        }
    }

    fn check_roster(&mut self) {
        let present = || self.by_name.values().filter(|node| !node.is_lost()).count();
        if self.roster.as_mut().is_some_and(|roster| roster.complete_with(present)) {
            self.note(NodeChange::Membership);
        }
    }

    fn edit(&mut self, name: &NodeName, change: NodeChange, edit: impl FnOnce(&mut Node)) {
        if let Some(node) = self.by_name.get_mut(name) {
            edit(node);
            self.note(change);
        }
    }

    fn note(&mut self, change: NodeChange) {
        self.change = self.change.max(change);
    }
}

/// What jobs hold on nodes.
impl Nodes {
    pub fn book(&mut self, name: &NodeName, booking: Resources) {
        self.edit(name, NodeChange::None, |node| node.booked = node.booked + booking);
    }

    pub fn unbook(&mut self, name: &NodeName, booking: Resources) {
        self.edit(name, NodeChange::Availability, |node| node.booked = node.booked - booking);
    }

    /// Keeps what a job has just given back from other jobs, if the node has an epilog to run first.
    pub fn await_epilog(&mut self, name: &NodeName, job: JobId, booking: Resources) {
        if let Some(node) = self.by_name.get_mut(name).filter(|node| node.facts.has_epilog) {
            node.awaiting_epilog.insert(job, booking);
        }
    }

    pub fn epilog_done(&mut self, name: &NodeName, job: JobId) {
        if self.by_name.get_mut(name).is_some_and(|it| it.awaiting_epilog.remove(&job).is_some()) {
            self.note(NodeChange::Availability);
        }
    }

    /// Records that the job's present attempt has the share of this number on the node.
    pub fn add_share(&mut self, name: &NodeName, job: JobId, share: u32) {
        self.edit(name, NodeChange::None, |node| _ = node.shares.insert(job, share));
    }

    /// Undoes [`Self::add_share`], and returns whether the node had the share.
    pub fn remove_share(&mut self, name: &NodeName, job: JobId) -> bool {
        self.by_name.get_mut(name).is_some_and(|node| node.shares.remove(&job).is_some())
    }

    /// Keeps new jobs off the node until [`Self::job_saved`] is called for this job.
    pub fn await_save(&mut self, name: &NodeName, job: JobId) {
        self.edit(name, NodeChange::None, |node| _ = node.awaited_saves.insert(job));
    }

    pub fn job_saved(&mut self, name: &NodeName, job: JobId) {
        self.edit(name, NodeChange::Availability, |node| _ = node.awaited_saves.remove(&job));
    }

    /// Keeps new jobs off the node until it has torn these shares down.
    pub fn set_stale(&mut self, name: &NodeName, shares: BTreeSet<AttemptId>) {
        self.edit(name, NodeChange::None, |node| node.stale = shares);
    }

    /// Records that the job waits for the node to tear a share down.
    pub fn await_teardown(&mut self, name: &NodeName, job: JobId) {
        self.edit(name, NodeChange::None, |node| _ = node.tearing_down.insert(job));
    }

    /// Records that the node has torn a share down. `job_still_waits` means that the same job has
    /// another share there that it waits for.
    pub fn torn_down(&mut self, name: &NodeName, id: AttemptId, job_still_waits: bool) {
        let Some(node) = self.by_name.get_mut(name) else { return };
        if !job_still_waits {
            node.tearing_down.remove(&id.job);
        }
        if node.stale.remove(&id) {
            self.note(NodeChange::Availability);
        }
    }

    /// Takes the jobs that wait for the node to tear a share down.
    pub fn take_teardowns(&mut self, name: &NodeName) -> BTreeSet<JobId> {
        let node = self.by_name.get_mut(name);
        node.map(|node| std::mem::take(&mut node.tearing_down)).unwrap_or_default()
    }
}

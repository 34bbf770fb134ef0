//! What the coordinator knows of one node: its facts, its link, and what jobs have booked on it.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::host_names::NodeNames;
use mpictl_common::ids::{AttemptId, JobId, NodeName};
use mpictl_proto::v1 as pb;

use super::ports::FreePorts;
use crate::cluster::Time;
use crate::cluster::resources::Resources;

/// The state of the control link to a node's agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinkState {
    Up,
    /// The link is closed, but the node's ranks may still be running.
    Down,
    /// The node is taken for dead, and its shares are lost.
    Lost,
}

/// Only [`super::Nodes`] changes a node.
pub struct Node {
    pub(super) name: NodeName,
    pub(super) facts: pb::NodeFacts,
    pub(super) incarnation: String,
    pub(super) stateful: bool,
    pub(super) link: LinkState,
    /// An admin's reason for draining it, if one has.
    pub(super) drain: Option<String>,
    /// What the store has for that. This is what users are shown.
    pub(super) stored_drain: Option<String>,
    /// Why its agent takes no job, or nothing. Each Hello says it again, so it is not stored.
    pub(super) fault: String,
    /// Its provider has ended this incarnation of its agent, or is about to.
    pub(super) given_up: bool,
    pub(super) heard_at: Time,
    /// When its last Hello was sent, by its own clock.
    pub(super) greeted_at_ms: u64,
    pub(super) booked: Resources,
    /// What jobs whose ranks are gone keep until the node has run its epilog.
    pub(super) awaiting_epilog: BTreeMap<JobId, Resources>,
    pub(super) free_ports: FreePorts,
    /// The jobs whose present attempt has a share here, with the share's number.
    pub(super) shares: BTreeMap<JobId, u32>,
    /// The jobs that wait for this node to tear a share down.
    pub(super) tearing_down: BTreeSet<JobId>,
    /// Shares that were already over when its last Hello named them. Until they are torn down, their
    /// ranks may be using cores and GPUs that count as free.
    pub(super) stale: BTreeSet<AttemptId>,
    /// Jobs that gave up a share here without the node's word, and have yet to store that. After a
    /// crash the share would be assigned again, to cores that another job had been given.
    pub(super) awaited_saves: BTreeSet<JobId>,
}

impl Node {
    pub(super) fn restore(name: NodeName, stored: pb::StoredNode, now: Time) -> Self {
        let drain = stored.draining.then_some(stored.drain_reason);
        Self {
            name,
            facts: stored.facts.unwrap_or_default(),
            incarnation: stored.incarnation,
            stateful: stored.stateful,
            link: if stored.lost { LinkState::Lost } else { LinkState::Down },
            stored_drain: drain.clone(),
            drain,
            fault: String::new(),
            given_up: false,
            heard_at: now,
            greeted_at_ms: 0,
            booked: Resources::default(),
            awaiting_epilog: BTreeMap::new(),
            free_ports: None,
            shares: BTreeMap::new(),
            tearing_down: BTreeSet::new(),
            stale: BTreeSet::new(),
            awaited_saves: BTreeSet::new(),
        }
    }

    pub fn stored(&self) -> Box<pb::StoredNode> {
        Box::new(pb::StoredNode {
            name: self.name.to_string(),
            facts: Some(self.facts.clone()),
            incarnation: self.incarnation.clone(),
            stateful: self.stateful,
            lost: self.link == LinkState::Lost,
            draining: self.drain.is_some(),
            drain_reason: self.drain.clone().unwrap_or_default(),
        })
    }

    /// The node as `mpictl nodes` shows it.
    pub fn status(&self) -> pb::NodeStatus {
        let free = self.free();
        pb::NodeStatus {
            name: self.name.to_string(),
            state: self.state().into(),
            facts: Some(self.facts.clone()),
            free_cores: free.cores as u32,
            free_memory_bytes: free.memory,
            free_gpus: free.gpus as u32,
            jobs: self.shares.len() as u32,
            drain_reason: self.stored_drain.clone(),
            fault: self.fault.clone(),
        }
    }

    pub fn state(&self) -> pb::NodeState {
        match self.link {
            LinkState::Up if self.stored_drain.is_some() || !self.fault.is_empty() => {
                pb::NodeState::Draining
            }
            LinkState::Up => pb::NodeState::Initialized,
            LinkState::Down => pb::NodeState::Suspect,
            LinkState::Lost => pb::NodeState::Lost,
        }
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub fn facts(&self) -> &pb::NodeFacts {
        &self.facts
    }

    /// A text that changes whenever the agent may have forgotten its shares.
    pub fn incarnation(&self) -> &str {
        &self.incarnation
    }

    /// Whether the agent has a state directory, and so keeps its name while it is lost.
    pub fn is_stateful(&self) -> bool {
        self.stateful
    }

    pub fn link(&self) -> LinkState {
        self.link
    }

    pub fn is_linked(&self) -> bool {
        self.link == LinkState::Up
    }

    pub fn is_lost(&self) -> bool {
        self.link == LinkState::Lost
    }

    /// Whether the node is to take no new shares.
    pub fn is_draining(&self) -> bool {
        self.drain.is_some() || !self.fault.is_empty()
    }

    /// When the agent last gave a sign of life.
    pub fn heard_at(&self) -> Time {
        self.heard_at
    }

    /// The number of the share that the job's present attempt has here.
    pub fn share_of(&self, job: JobId) -> Option<u32> {
        self.shares.get(&job).copied()
    }

    /// Each job with a share here, and the share's number.
    pub fn shares(&self) -> Vec<(JobId, u32)> {
        self.shares.iter().map(|(job, share)| (*job, *share)).collect()
    }

    /// Whether it has yet to tear down a share that was over when its last Hello named it.
    pub fn has_stale_shares(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Whether what counts as free may still be in use by an earlier job.
    pub fn is_clearing_up(&self) -> bool {
        self.has_stale_shares() || !self.awaited_saves.is_empty()
    }

    /// Returns the names by which a user can mean this node.
    pub fn names(&self) -> NodeNames<'_> {
        NodeNames { name: self.name.as_str(), host: &self.facts.host, address: &self.facts.address }
    }

    /// Looks up an attribute that the agent declared, or else one that every node has.
    pub fn attribute(&self, key: &str) -> Option<&str> {
        let facts = &self.facts;
        facts.attributes.get(key).map(String::as_str).or(match key {
            "node" => Some(self.name.as_str()),
            "host" | "hostname" => Some(&facts.host),
            "arch" => Some(&facts.arch),
            "cpu_model" => Some(&facts.cpu_model),
            _ => None,
        })
    }

    pub fn capacity(&self) -> Resources {
        Resources {
            cores: self.facts.cores.into(),
            memory: self.facts.memory_bytes,
            gpus: self.facts.gpus.into(),
        }
    }

    pub fn free(&self) -> Resources {
        self.capacity() - self.booked - self.kept_for_epilogs()
    }

    /// What will be free once the node has run the epilogs that it owes.
    pub fn kept_for_epilogs(&self) -> Resources {
        self.awaiting_epilog.values().copied().sum()
    }

    pub fn owes_epilog_for(&self, job: JobId) -> bool {
        self.awaiting_epilog.contains_key(&job)
    }
}

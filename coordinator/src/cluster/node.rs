//! What the coordinator knows of one node: its facts, its link, and what jobs have booked on it.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::{AttemptId, JobId, NodeName};
use mpictl_proto::v1 as pb;

use super::Time;
use super::placement::Resources;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Up,
    Down,
    Lost,
}

pub struct Node {
    pub facts: pb::NodeFacts,
    pub incarnation: String,
    pub stateful: bool,
    pub link: Link,
    /// It takes no new shares.
    pub draining: bool,
    pub heard: Time,
    /// When its last Hello was sent, by its own clock.
    pub greeted_at_ms: u64,
    pub booked: Resources,
    /// The jobs whose present attempt has a share here, with the share's number.
    pub shares: BTreeMap<JobId, u32>,
    /// The jobs that wait for this node to release a share.
    pub releasing: BTreeSet<JobId>,
    /// Shares that were over when its last Hello named them. Until they are released, their ranks
    /// may be using cores and GPUs that the books show as free.
    pub stale: BTreeSet<AttemptId>,
    /// Jobs that gave up a share here without the node's word, and have yet to store that. After a
    /// crash the share would be assigned again, to cores that another job had been given.
    pub unsettled: BTreeSet<JobId>,
}

impl Node {
    pub fn restore(stored: pb::StoredNode, now: Time) -> Self {
        Self {
            facts: stored.facts.unwrap_or_default(),
            incarnation: stored.incarnation,
            stateful: stored.stateful,
            link: if stored.lost { Link::Lost } else { Link::Down },
            draining: stored.draining,
            heard: now,
            greeted_at_ms: 0,
            booked: Resources::default(),
            shares: BTreeMap::new(),
            releasing: BTreeSet::new(),
            stale: BTreeSet::new(),
            unsettled: BTreeSet::new(),
        }
    }

    pub fn stored(&self, name: &NodeName) -> pb::StoredNode {
        pb::StoredNode {
            name: name.to_string(),
            facts: Some(self.facts.clone()),
            incarnation: self.incarnation.clone(),
            stateful: self.stateful,
            lost: self.link == Link::Lost,
            draining: self.draining,
        }
    }

    pub fn state(&self) -> pb::NodeState {
        match self.link {
            Link::Up if self.draining => pb::NodeState::Draining,
            Link::Up => pb::NodeState::Initialized,
            Link::Down => pb::NodeState::Suspect,
            Link::Lost => pb::NodeState::Lost,
        }
    }

    pub fn is_linked(&self) -> bool {
        self.link == Link::Up
    }

    /// Whether what the books show as free can be given to a job.
    pub fn is_clear(&self) -> bool {
        self.stale.is_empty() && self.unsettled.is_empty()
    }

    /// Whether a host that a user wrote means this node: its name, its address, or its host's name
    /// with or without the domain, in any letter case.
    pub fn answers_to(&self, name: &NodeName, host: &str) -> bool {
        let short = self.facts.host.split('.').next().unwrap_or_default();
        let adds_domain = |(first, _): (&str, _)| first.eq_ignore_ascii_case(&self.facts.host);
        [name.as_str(), &self.facts.host, short, &self.facts.address]
            .iter()
            .any(|known| known.eq_ignore_ascii_case(host))
            || host.split_once('.').is_some_and(adds_domain)
    }

    /// What the agent declared, or else one of those that every node has.
    pub fn attribute<'a>(&'a self, name: &'a NodeName, key: &str) -> Option<&'a str> {
        let facts = &self.facts;
        facts.attributes.get(key).map(String::as_str).or(match key {
            "node" => Some(name.as_str()),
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
        self.capacity() - self.booked
    }
}

//! Finds out whether this coordinator started from a backup, and says how long the jobs that it
//! inherited must wait because of that.
//!
//! A state directory cannot show that it is an old copy, but the nodes can. Each is told the
//! coordinator's epoch and count of writes, and says the last that it was told in its next Hello. So each
//! start begins with a roll call, and no inherited job starts ranks before that is over.
//!
//! | The roll call is over | when |
//! |---|---|
//! | After an ordinary restart | every node has answered or is lost |
//! | After a restore | every node has answered and a short lease has run out, or else the longest lease has |
//!
//! A node has answered once it has said Hello and has torn down the shares that are over.
//!
//! The epoch's term tells a coordinator from one that it took over from. A node that knows a later term is turned
//! away, and the coordinator tries to store a term above that. If it started from a backup, that succeeds and the
//! node is welcome. If it has been replaced, the store refuses.

use std::collections::BTreeSet;

use mpictl_common::ids::NodeName;
use mpictl_proto::v1 as pb;

use super::nodes::Node;
use super::{Time, Timeouts};

/// The most restores that are counted. A node that claims more is not believed. With this many, attempt
/// numbers still fit their type.
pub const MAX_RESTORES: u32 = 100_000;

/// A node that claims a later term than this is not believed.
const MAX_TERM: u64 = 1 << 48;

/// A coordinator that stores nothing has the default, and never finds a restore.
#[derive(Default)]
pub struct Epoch {
    current: pb::Epoch,
    writes_at_start: u64,
    started_at: Time,
    /// The nodes that have not answered, apart from the lost ones.
    unheard: BTreeSet<NodeName>,
    unheard_lost: BTreeSet<NodeName>,
    roll_call: RollCall,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum RollCall {
    AfterRestart,
    AfterRestore {
        found_at: Time,
    },
    #[default]
    Over,
}

impl Epoch {
    /// Begins the epoch `id`, and its roll call of the stored nodes.
    pub fn start<'a>(
        id: u64,
        stored: pb::StoredEpoch,
        nodes: impl Iterator<Item = &'a Node>,
        now: Time,
    ) -> Self {
        let (lost, others): (Vec<_>, Vec<_>) = nodes.partition(|node| node.is_lost());
        let names = |nodes: Vec<&Node>| nodes.into_iter().map(|it| it.name().clone()).collect();
        Self {
            current: pb::Epoch {
                id,
                restores: stored.restores,
                writes: stored.writes,
                term: stored.term,
            },
            writes_at_start: stored.writes,
            started_at: now,
            unheard: names(others),
            unheard_lost: names(lost),
            roll_call: match stored.awaits_nodes {
                true => RollCall::AfterRestore { found_at: now },
                false => RollCall::AfterRestart,
            },
        }
    }

    /// The epoch as nodes are told it.
    pub fn current(&self) -> pb::Epoch {
        self.current
    }

    pub fn restores(&self) -> u32 {
        self.current.restores
    }

    pub fn stored(&self) -> pb::StoredEpoch {
        let pb::Epoch { restores, writes, term, .. } = self.current;
        let awaits_nodes = matches!(self.roll_call, RollCall::AfterRestore { .. });
        pb::StoredEpoch { restores, writes, awaits_nodes, term }
    }

    /// Returns the term that must be stored before a node that was told `seen` can be welcomed, if there is one.
    pub fn term_needed_for(&self, seen: Option<pb::Epoch>) -> Option<u64> {
        seen.map(|seen| seen.term)
            .filter(|term| (self.current.term + 1..MAX_TERM).contains(term))
            .map(|term| term + 1)
    }

    pub fn term_saved(&mut self, term: u64) {
        self.current.term = self.current.term.max(term);
    }

    /// Counts a write of a job that has succeeded.
    pub fn count_write(&mut self) {
        self.current.writes += 1;
    }

    /// Whether a node that was told `seen` has met a coordinator that stored more than this one read.
    pub fn is_behind(&self, seen: pb::Epoch) -> bool {
        seen.id != self.current.id
            && (seen.restores, seen.writes) > (self.current.restores, self.writes_at_start)
    }

    /// Notes that the state is a backup, which lacks work that was done when the cluster had had this
    /// many restores. Returns how much that raised the count, which is 0 if it was already known.
    pub fn note_restore(&mut self, restores: u32, now: Time) -> u32 {
        if !(self.current.restores..MAX_RESTORES).contains(&restores) {
            return 0;
        }
        self.roll_call = RollCall::AfterRestore { found_at: now };
        restores + 1 - std::mem::replace(&mut self.current.restores, restores + 1)
    }

    pub fn node_answered(&mut self, name: &NodeName) {
        self.unheard.remove(name);
        self.unheard_lost.remove(name);
    }

    pub fn node_lost(&mut self, name: &NodeName) {
        self.unheard_lost.extend(self.unheard.take(name));
    }

    /// When the roll call ends if no more nodes answer. `None` if it is over, or waits for nodes to
    /// answer or be lost.
    pub fn roll_call_ends_at(&self, timeouts: Timeouts) -> Option<Time> {
        match self.roll_call {
            RollCall::Over => None,
            RollCall::AfterRestart => self.unheard.is_empty().then_some(self.started_at),
            RollCall::AfterRestore { found_at } => {
                // Nodes that joined after the backup are not on the roll. This is their time to stop.
                let mut end = found_at + timeouts.lost_after();
                if !self.unheard.is_empty() || !self.unheard_lost.is_empty() {
                    end = end.max(self.started_at + timeouts.orphaned_after());
                }
                Some(end + timeouts.lease_margin())
            }
        }
    }

    pub fn end_roll_call(&mut self) {
        self.roll_call = RollCall::Over;
    }
}

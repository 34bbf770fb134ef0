//! A cluster for one job whose agents are a fixed set, as in a batch allocation.
//!
//! ```text
//! Gathering -> Complete   every agent has joined: the job may start, and nothing waits for more
//! any       -> Dismissed  the job is over: agents are told to stop, now and as they join
//! ```

use std::time::Duration;

use mpictl_common::demand::Roster;
use mpictl_common::ids::NodeName;
use mpictl_common::spec::Spec;
use mpictl_proto::v1::{self as pb, to_node::Message};

use super::node::Link;
use super::{Cluster, Effect};

pub struct Muster {
    roster: Roster,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Gathering,
    Complete,
    Dismissed,
}

impl Cluster {
    pub(super) fn expect(&mut self, roster: Roster) {
        self.muster = Some(Muster { roster, stage: Stage::Gathering });
        self.count_heads();
    }

    /// Until all have joined, where ranks went would depend on which agents were quickest.
    pub(super) fn is_gathering(&self) -> bool {
        self.muster.as_ref().is_some_and(|muster| muster.stage == Stage::Gathering)
    }

    /// How long a job or a spawn waits for nodes that have not joined, if any can.
    pub(super) fn patience(&self, spec: &Spec) -> Option<Duration> {
        self.settings.patience(spec).filter(|_| self.muster.is_none() || self.is_gathering())
    }

    /// Call this once the node has been welcomed.
    pub(super) fn check_in(&mut self, name: &NodeName) {
        let Some(Muster { roster, stage }) = &self.muster else { return };
        if let Some((node, cores)) = self.nodes.get_mut(name).zip(roster.cores.get(name)) {
            node.facts.cores = *cores;
        }
        if *stage == Stage::Dismissed {
            self.effects.push(dismissal(name));
        }
        self.count_heads();
    }

    pub(super) fn dismiss(&mut self) {
        let Some(muster) = &mut self.muster else { return };
        muster.stage = Stage::Dismissed;
        let linked = self.nodes.iter().filter(|(_, node)| node.is_linked());
        self.effects.extend(linked.map(|(name, _)| dismissal(name)));
    }

    pub(super) fn goodbye(&mut self, name: &NodeName) {
        // A provider of containers knows why it stopped an agent, and is about to say.
        if !self.settings.policy.has_provider || self.muster.is_some() {
            self.lose_node(name, "its agent was stopped");
        }
    }

    fn count_heads(&mut self) {
        let present = || self.nodes.values().filter(|node| node.link != Link::Lost).count();
        if let Some(muster) = &mut self.muster
            && muster.stage == Stage::Gathering
            && present() >= muster.roster.size
        {
            (muster.stage, self.nodes_changed) = (Stage::Complete, true);
        }
    }
}

fn dismissal(name: &NodeName) -> Effect {
    Effect::Send(name.clone(), Message::Dismissal(pb::Dismissal {}).into())
}

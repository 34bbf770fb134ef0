//! The coordinator's view of one share: the part of an attempt that lies on one node.

use std::collections::BTreeMap;

use mpictl_common::capability::SPAWN_GPUS;
use mpictl_common::ids::{NameError, NodeName, ProcessId};
use mpictl_common::states::State;
use mpictl_proto::v1::{self as pb, RankState, ShareState};

use super::results::ShareResults;
use crate::cluster::nodes::Node;
use crate::cluster::resources::Resources;

pub struct Placement {
    pub node: NodeName,
    /// The incarnation of the agent that was given the share. A later one has forgotten it.
    pub incarnation: String,
    /// What the ranks of world 0 have booked on the node.
    pub booking: Resources,
    /// The lease that the share was granted. It holds even if the coordinator's timeouts change.
    pub lease: Option<pb::Lease>,
    pub enforcement: pb::Enforcement,
    /// Whether ranks that are spawned here can be given GPUs. That depends on the agent that started the
    /// share, so an upgrade of the node does not change it.
    pub spawns_with_gpus: bool,
    pub state: ShareState,
    pub reporting: Reporting,
    /// The node may have been sent its assignment.
    pub assigned: bool,
    /// The last world that has ranks here. The share cannot end before it has dealt with that one.
    pub last_world: u32,
    /// How many spawned worlds the shepherd has started its ranks of, or failed to.
    pub worlds_dealt_with: u32,
    pub results: ShareResults,
    pub transfer: pb::Transfer,
    pub ranks: BTreeMap<ProcessId, pb::RankStatus>,
}

/// Whether more news can come from a share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reporting {
    Open,
    /// Its ranks are gone and its output is delivered, or it never started.
    Done,
    /// Its node was lost.
    Lost,
}

impl Placement {
    pub fn new(node: &Node, booking: Resources) -> Self {
        Self {
            enforcement: node.facts().enforcement(),
            spawns_with_gpus: SPAWN_GPUS.is_in(node.facts().capabilities.as_ref()),
            ..Self::on(node.name().clone(), node.incarnation().to_owned(), booking)
        }
    }

    fn on(node: NodeName, incarnation: String, booking: Resources) -> Self {
        Self {
            node,
            incarnation,
            booking,
            lease: None,
            enforcement: pb::Enforcement::default(),
            spawns_with_gpus: false,
            state: ShareState::Assigned,
            reporting: Reporting::Open,
            assigned: false,
            last_world: 0,
            worlds_dealt_with: 0,
            results: ShareResults::default(),
            transfer: pb::Transfer::default(),
            ranks: BTreeMap::new(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.reporting == Reporting::Open
    }

    pub fn is_lost(&self) -> bool {
        self.reporting == Reporting::Lost
    }

    /// Whether a shepherd may be running that could act on an order.
    pub fn takes_orders(&self) -> bool {
        self.assigned && self.is_open()
    }

    /// The share's ranks of one world.
    pub fn ranks_of(&self, world: u32) -> impl Iterator<Item = &pb::RankStatus> {
        let all = ProcessId { world, rank: 0 }..=ProcessId { world, rank: u32::MAX };
        self.ranks.range(all).map(|(_, rank)| rank)
    }

    /// Whether every participant of a collective that the share has is dead.
    pub fn is_excused_from(&self, id: &pb::CollectiveId) -> bool {
        id.participants.iter().all(|pb::Participants { world, ranks }| {
            let takes_part = |rank: u32| ranks.is_empty() || ranks.binary_search(&rank).is_ok();
            self.ranks_of(*world).all(|it| it.died || !takes_part(ProcessId::from(it.process).rank))
        })
    }

    /// Shows the ranks that were not known to have ended as killed, and returns them.
    pub fn mark_ranks_killed(&mut self) -> Vec<ProcessId> {
        let alive = self.ranks.iter_mut().filter(|(_, rank)| !rank.state().is_final());
        alive
            .map(|(process, rank)| {
                rank.set_state(RankState::Killed);
                *process
            })
            .collect()
    }

    pub fn stored(&self) -> pb::StoredShare {
        pb::StoredShare {
            node: self.node.to_string(),
            incarnation: self.incarnation.clone(),
            cores: self.booking.cores as u32,
            memory_bytes: self.booking.memory,
            gpus: self.booking.gpus as u32,
            lost: false,
            lease: self.lease,
            spawns_with_gpus: self.spawns_with_gpus,
        }
    }

    /// Rebuilds a share, which its node may or may not have been sent. The caller marks it as lost.
    pub fn restore(stored: &pb::StoredShare) -> Result<Self, NameError> {
        let (cores, gpus) = (stored.cores.into(), stored.gpus.into());
        let booking = Resources { cores, memory: stored.memory_bytes, gpus };
        let share = Self::on(stored.node.parse()?, stored.incarnation.clone(), booking);
        let pb::StoredShare { lease, spawns_with_gpus, .. } = *stored;
        Ok(Self { assigned: true, lease, spawns_with_gpus, ..share })
    }
}

//! One world of an attempt: where its ranks are, how far they have got, and what a spawned one holds.

use std::ops::Range;

use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_common::states::State;
use mpictl_proto::v1 as pb;
use prost::Message;

use super::RequestId;
use crate::cluster::caps::apps_overhead;
use crate::cluster::resources::Resources;

pub struct World {
    pub plan: pb::WorldPlan,
    /// Absent for world 0.
    pub spawned: Option<Spawned>,
    /// The memory that its announcement holds.
    memory: usize,
    /// The numbers of the shares that no earlier world has ranks in.
    pub added_shares: Range<usize>,
    /// How many ranks are not known to have ended.
    alive: u32,
    /// The most barriers that any rank has entered.
    most_barriers: u64,
    /// Of the ranks that have exited, the one that entered the fewest barriers: that count, the rank
    /// and its share.
    first_out: Option<(u64, ProcessId, u32)>,
}

/// What only a spawned world has.
pub struct Spawned {
    /// What every share is told about the world.
    pub announcement: pb::SpawnedWorld,
    /// What the world has booked on each share's node. It is given back when its last rank ends.
    pub bookings: Vec<(u32, Resources)>,
    /// The request that waits for the world to start.
    pub request: Option<RequestId>,
}

impl World {
    pub fn new(plan: pb::WorldPlan, spawned: Option<Spawned>) -> Self {
        let announcement = spawned.as_ref().map(|spawned| &spawned.announcement);
        let memory = announcement.map_or(0, |it| it.encoded_len() + apps_overhead(&it.apps));
        let (alive, added_shares) = (plan::size(&plan), 0..0);
        Self { alive, plan, spawned, memory, added_shares, most_barriers: 0, first_out: None }
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    /// Takes in the news of a rank that had not ended.
    pub fn note(&mut self, rank: &pb::RankStatus, share: u32) {
        self.most_barriers = self.most_barriers.max(rank.barriers);
        if rank.state().is_final() {
            let out = (rank.barriers, rank.process.into(), share);
            self.first_out = Some(self.first_out.map_or(out, |first| first.min(out)));
            self.alive = self.alive.saturating_sub(1);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.alive == 0
    }

    pub fn announcement(&self) -> Option<&pb::SpawnedWorld> {
        self.spawned.as_ref().map(|spawned| &spawned.announcement)
    }

    pub fn is_cancelled(&self) -> bool {
        self.announcement().is_some_and(|world| world.cancelled)
    }

    pub fn bookings(&self) -> &[(u32, Resources)] {
        self.spawned.as_ref().map_or(&[], |spawned| &spawned.bookings)
    }

    /// Finds a rank that has exited while others wait in a barrier that it never entered. Returns it
    /// with its share.
    pub fn absentee(&self) -> Option<(ProcessId, u32)> {
        let (barriers, process, share) = self.first_out.filter(|_| !self.is_cancelled())?;
        (barriers < self.most_barriers).then_some((process, share))
    }

    pub fn share_of(&self, rank: u32) -> Option<u32> {
        plan::runs(&self.plan).find(|(_, ranks)| ranks.contains(&rank)).map(|(share, _)| share)
    }
}

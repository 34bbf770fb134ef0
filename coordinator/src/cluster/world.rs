//! One world of an attempt: where its ranks are, how far they have got, and what a spawned one holds.

use mpictl_common::ids::ProcessId;
use mpictl_common::plan;
use mpictl_common::states::State;
use mpictl_proto::v1 as pb;

use super::placement::Resources;
use super::requests::Asker;

pub struct World {
    pub plan: pb::WorldPlan,
    /// Ranks that are not known to have ended.
    pub alive: u32,
    /// Absent for world 0.
    pub spawned: Option<Spawned>,
    most_barriers: u64,
    /// Of the ranks that have exited, the one that entered the fewest barriers, and its share.
    first_out: Option<(u64, ProcessId, u32)>,
}

pub struct Spawned {
    pub message: pb::SpawnedWorld,
    /// By share. They are given back when the world's last rank ends.
    pub bookings: Vec<(u32, Resources)>,
    /// Who is waiting for it to start.
    pub asker: Option<Asker>,
}

impl World {
    pub fn new(plan: pb::WorldPlan, spawned: Option<Spawned>) -> Self {
        Self { alive: plan::size(&plan), plan, spawned, most_barriers: 0, first_out: None }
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

    /// A rank that has exited while others wait in a barrier that it never entered, and its share.
    pub fn absentee(&self) -> Option<(ProcessId, u32)> {
        let cancelled = self.spawned.as_ref().is_some_and(|spawned| spawned.message.cancelled);
        let (barriers, process, share) = self.first_out.filter(|_| !cancelled)?;
        (barriers < self.most_barriers).then_some((process, share))
    }

    pub fn share_of(&self, rank: u32) -> Option<u32> {
        plan::runs(&self.plan).find(|(_, ranks)| ranks.contains(&rank)).map(|(share, _)| share)
    }
}

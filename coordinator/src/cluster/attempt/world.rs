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
    /// How many ranks the attempt goes on without.
    pub dead: u32,
    barriers: Meetings,
    later_programs: Meetings,
}

/// Follows a series of meetings that every rank of a world must come to.
#[derive(Default)]
struct Meetings {
    /// The most that any rank has come to.
    most: u64,
    /// Of the ranks that have exited and are not excused as dead, the one that came to the fewest: that count, the rank and its share.
    first_out: Option<(u64, ProcessId, u32)>,
}

impl Meetings {
    /// Takes in that a rank has come to `count` of them.
    fn note(&mut self, count: u64, rank: &pb::RankStatus, share: u32) {
        self.most = self.most.max(count);
        if rank.state().is_final() && !rank.died {
            let out = (count, rank.process.into(), share);
            self.first_out = Some(self.first_out.map_or(out, |first| first.min(out)));
        }
    }

    fn absentee(&self) -> Option<(ProcessId, u32)> {
        let (count, process, share) = self.first_out?;
        (count < self.most).then_some((process, share))
    }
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
        let (barriers, later_programs) = Default::default();
        Self { alive, dead: 0, plan, spawned, memory, added_shares, barriers, later_programs }
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    /// Takes in the news of a rank that had not ended.
    pub fn note(&mut self, rank: &pb::RankStatus, share: u32) {
        self.barriers.note(rank.barriers, rank, share);
        if let Some(count) = rank.later_programs {
            self.later_programs.note(count, rank, share);
        }
        if rank.state().is_final() {
            self.note_end();
        }
    }

    /// Takes in that one more rank has ended.
    pub fn note_end(&mut self) {
        self.alive = self.alive.saturating_sub(1);
    }

    /// How many of its ranks count towards `--min-ranks`.
    pub fn ranks_left(&self) -> u32 {
        let is_over = self.spawned.is_some() && (self.is_cancelled() || self.has_ended());
        if is_over { 0 } else { plan::size(&self.plan).saturating_sub(self.dead) }
    }

    pub fn alive(&self) -> u32 {
        self.alive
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

    /// Finds a rank that has exited while others wait in a barrier that it never entered, or in a program
    /// that it never started. Returns it with its share.
    pub fn absentee(&self) -> Option<(ProcessId, u32)> {
        self.barriers.absentee().or(self.later_programs.absentee()).filter(|_| !self.is_cancelled())
    }

    pub fn share_of(&self, rank: u32) -> Option<u32> {
        plan::runs(&self.plan).find(|(_, ranks)| ranks.contains(&rank)).map(|(share, _)| share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_whose_shepherd_counts_no_programs_has_missed_none() {
        for (counted, is_absent) in [(None, false), (Some(1), false), (Some(0), true)] {
            let mut world = World::new(plan::from_runs(0, [(0, 1), (1, 1)]), None);
            let ended = |rank, later_programs| pb::RankStatus {
                process: Some(pb::Process { world: 0, rank }),
                state: pb::RankState::Finished.into(),
                barriers: 1,
                later_programs,
                ..Default::default()
            };
            world.note(&ended(0, Some(1)), 0);
            world.note(&ended(1, counted), 1);
            assert_eq!(world.absentee().is_some(), is_absent, "{counted:?}");
        }
    }
}

//! Adds spawned worlds to the share. One that cannot be started fails its `MPI_Comm_spawn`, and not the job.

use mpictl_common::signal::Signal;
use mpictl_common::states::State;
use mpictl_proto::v1::{self as pb, FailureKind, ShareState};

use super::{Effect, Phase, RankSet};

impl RankSet {
    /// Whether this is the next world, whose ranks here will take the next slots.
    pub fn is_new_world(&self, world: &pb::SpawnedWorld) -> bool {
        world.plan.as_ref().is_some_and(|plan| plan.world == self.last_world + 1)
    }

    /// Whether no rank is alive, and none will start unless another world comes.
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Sweeping | Phase::Swept | Phase::Drained)
    }

    pub(super) fn hear_of_world(&mut self, world: &pb::SpawnedWorld, effects: &mut Vec<Effect>) {
        let Some(plan) = &world.plan else { return };
        if self.is_new_world(world) {
            self.last_world = plan.world;
            self.add_world(plan);
        }
        if world.cancelled {
            let live = self.ranks.cancel(plan.world);
            effects.extend((!live.is_empty()).then_some(Effect::Inspect));
            effects.extend(live.into_iter().map(|pid| Effect::SignalRank(pid, Signal::KILL)));
        }
        if self.has_ended() && self.ranks.next_unstarted().is_some() && !self.is_ending() {
            self.phase = Phase::Live;
            if self.summary.state().is_final() {
                self.summary.set_state(ShareState::Running);
            }
        }
    }

    pub(super) fn cannot_start(&mut self, slot: usize, verdict: pb::Verdict) {
        match self.ranks.world_of(slot) {
            0 => self.fail(FailureKind::Share, verdict),
            world => {
                self.summary.failed_worlds.entry(world).or_insert(verdict.message);
                self.ranks.skip_unstarted(world);
            }
        }
    }

    pub(super) fn spawned_worlds_dealt_with(&self) -> u32 {
        match self.ranks.next_unstarted().filter(|_| !self.is_ending()) {
            Some(slot) => self.ranks.world_of(slot).saturating_sub(1),
            None => self.last_world,
        }
    }
}

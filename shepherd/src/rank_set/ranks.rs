//! Tracks the state of each rank, and describes its failure if it has one.
//!
//! ```text
//! NOT_STARTED -> STARTED -> WIRING_UP <-> FINALIZED
//!                   any of these three -> FINISHED, ERROR_FINISHED or KILLED
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use mpictl_common::ids::{NodeName, ProcessId};
use mpictl_common::states::State;
use mpictl_common::units::millis;
use mpictl_common::verdict::{self, Culprit};
use mpictl_proto::v1::{self as pb, FailureKind, RankState};

use super::{Ending, RankEvent};

#[derive(Debug, Default)]
struct Rank {
    status: pb::RankStatus,
    /// It failed while alive, so however it ends, it did not end well.
    at_fault: bool,
    /// Its world was given up, so however it ends, it is no failure.
    cancelled: bool,
    /// It has connected through PMIx.
    joined: bool,
    /// Why it is being killed, in a job that goes on without it.
    cause_of_end: Option<pb::Verdict>,
    /// How it died, if the job goes on without it.
    death: Option<pb::Verdict>,
}

#[derive(Debug, Default)]
pub(super) struct Ranks {
    slots: Vec<Rank>,
    /// How many slots have been started or skipped. Ranks start in order of slot.
    started: usize,
    /// The slot of each live rank, by pid.
    live: BTreeMap<u32, usize>,
    /// The slots that have changed since the last report.
    changed: BTreeSet<usize>,
    /// Some rank has spoken PMI or PMIx.
    pub any_spoke: bool,
}

impl Ranks {
    pub fn add(&mut self, process: ProcessId) {
        let status = pb::RankStatus { process: Some(process.into()), ..Default::default() };
        self.slots.push(Rank { status, ..Rank::default() });
    }

    pub fn next_unstarted(&self) -> Option<usize> {
        (self.started < self.slots.len()).then_some(self.started)
    }

    pub fn live_pids(&self) -> impl Iterator<Item = u32> {
        self.live.keys().copied()
    }

    pub fn slot_of(&self, pid: u32) -> Option<usize> {
        self.live.get(&pid).copied()
    }

    pub fn status(&self, slot: usize) -> Option<pb::RankStatus> {
        self.slots.get(slot).map(|rank| rank.status)
    }

    pub fn has_joined(&self, slot: usize) -> bool {
        self.slots[slot].joined
    }

    pub fn pids_without_pmix(&self, world: u32) -> impl Iterator<Item = u32> {
        let is_wanted = move |slot: usize| self.world_of(slot) == world && !self.has_joined(slot);
        self.live.iter().filter(move |(_, slot)| is_wanted(**slot)).map(|(pid, _)| *pid)
    }

    /// Makes this the verdict on a live rank's end, however that comes.
    pub fn blame_end_on(&mut self, slot: usize, verdict: pb::Verdict) {
        self.slots[slot].cause_of_end.get_or_insert(verdict);
    }

    /// Has a rank's death reported with its status.
    pub fn record_death(&mut self, slot: usize, verdict: pb::Verdict) {
        self.slots[slot].death = Some(verdict);
    }

    pub fn all_finished(&self) -> bool {
        self.slots.iter().all(|rank| rank.cancelled || rank.status.state() == RankState::Finished)
    }

    /// Whether some rank ran to an end of its own while none spoke PMI. A code of 126 or more does not
    /// count: it is a loader's or a signal's, and the program may not have got to `MPI_Init`.
    pub fn ended_unwired(&self) -> bool {
        let ran = |rank: &Rank| {
            rank.status.state() != RankState::Killed && matches!(rank.status.exit_code, Some(..126))
        };
        !self.any_spoke && self.slots.iter().any(ran)
    }

    pub fn world_of(&self, slot: usize) -> u32 {
        self.slots.get(slot).map_or(0, |rank| ProcessId::from(rank.status.process).world)
    }

    /// Gives up a world, and returns the pids of its live ranks.
    pub fn cancel(&mut self, world: u32) -> Vec<u32> {
        let own = |rank: &&mut Rank| ProcessId::from(rank.status.process).world == world;
        self.slots.iter_mut().filter(own).for_each(|rank| rank.cancelled = true);
        self.pass_cancelled();
        self.live
            .iter()
            .filter(|(_, slot)| self.world_of(**slot) == world)
            .map(|(pid, _)| *pid)
            .collect()
    }

    /// Gives up the unstarted ranks of the world that is being started.
    pub fn skip_unstarted(&mut self, world: u32) {
        let own = |rank: &&mut Rank| ProcessId::from(rank.status.process).world == world;
        self.slots[self.started..]
            .iter_mut()
            .take_while(own)
            .for_each(|rank| rank.cancelled = true);
        self.pass_cancelled();
    }

    fn pass_cancelled(&mut self) {
        while let Some(rank) = self.slots.get_mut(self.started).filter(|rank| rank.cancelled) {
            rank.status.set_state(RankState::Killed);
            self.changed.insert(self.started);
            self.started += 1;
        }
    }

    pub fn mark_all_changed(&mut self) {
        self.changed.extend(0..self.slots.len());
    }

    /// Takes the ranks that have changed, and the deaths among them.
    pub fn take_changes(
        &mut self,
        outlived: &BTreeSet<ProcessId>,
    ) -> (Vec<pb::RankStatus>, Vec<pb::Death>) {
        let changed = mem::take(&mut self.changed);
        let ranks = || changed.iter().map(|slot| &self.slots[*slot]);
        let dead = ranks().filter(|rank| rank.death.is_some());
        let deaths = dead.map(|it| pb::Death {
            process: it.status.process,
            verdict: it.death.clone(),
            outlived: outlived.contains(&it.status.process.into()),
        });
        (ranks().map(|rank| rank.status).collect(), deaths.collect())
    }

    /// Takes in what a rank has done, and returns its failure if that is one. Nothing that a rank does
    /// once it is `stopped` is a failure.
    pub fn apply(
        &mut self,
        slot: usize,
        event: RankEvent,
        stopped: bool,
        node: &NodeName,
    ) -> Option<(FailureKind, pb::Verdict)> {
        let Rank { status, at_fault, cancelled, joined, cause_of_end, .. } =
            self.slots.get_mut(slot)?;
        let stopped = stopped || *cancelled;
        let state = status.state();
        let in_turn = match event {
            RankEvent::Started { .. } => slot == self.started,
            _ => state != RankState::NotStarted && !state.is_final(),
        };
        if !in_turn {
            return None;
        }
        self.changed.insert(slot);
        self.any_spoke |=
            matches!(event, RankEvent::Initialized | RankEvent::Joined | RankEvent::Aborted { .. });
        let who = Culprit { process: status.process.into(), node, pid: status.pid() };
        let verdict = match event {
            RankEvent::Started { pid } => {
                self.started += 1;
                self.live.insert(pid, slot);
                (status.pid, status.later_programs) = (Some(pid), Some(0));
                status.set_state(RankState::Started);
                self.pass_cancelled();
                return None;
            }
            RankEvent::Initialized => {
                // MPICH waits for its peers in shared memory before it enters any barrier.
                let is_later = state == RankState::Finalized && status.barriers > 0;
                *status.later_programs.get_or_insert(0) += u64::from(is_later);
                status.set_state(RankState::WiringUp);
                None
            }
            RankEvent::Joined => {
                *status.later_programs.get_or_insert(0) += u64::from(status.barriers > 0);
                (status.barriers, *joined) = (status.barriers.max(1), true);
                status.set_state(RankState::WiringUp);
                None
            }
            RankEvent::EnteredBarrier => {
                status.barriers += 1;
                None
            }
            RankEvent::Finalized => {
                status.set_state(RankState::Finalized);
                None
            }
            RankEvent::Aborted { code } => Some(verdict::abort(who, code)),
            RankEvent::Violated(cause) => {
                Some(verdict::internal(format!("{who} broke the PMI protocol: {cause}")))
            }
            RankEvent::Used(usage) => {
                status.cpu_ms = Some(millis(usage.cpu));
                status.peak_memory_bytes = Some(usage.peak_bytes);
                status.current_millicores = Some(usage.millicores);
                status.current_memory_bytes = Some(usage.held_bytes);
                None
            }
            RankEvent::OutOfMemory { limit, peak } => {
                Some(verdict::out_of_memory(who, limit, peak))
            }
            RankEvent::Exited(exit) => {
                self.live.remove(&who.pid);
                let verdict =
                    cause_of_end.take().or_else(|| describe_exit(who, state, exit.ending));
                let verdict = verdict.filter(|_| !stopped);
                status.set_state(match (verdict.is_some() || *at_fault, stopped) {
                    (true, _) => RankState::ErrorFinished,
                    (false, true) => RankState::Killed,
                    (false, false) => RankState::Finished,
                });
                status.exit_code = Some(match exit.ending {
                    Ending::Code(code) => code.into(),
                    Ending::Signal(signal) | Ending::DumpedCore(signal) => signal.exit_code(),
                });
                status.cpu_ms = Some(millis(exit.cpu));
                status.peak_memory_bytes = Some(exit.peak_memory_bytes);
                (status.current_millicores, status.current_memory_bytes) = (None, None);
                let kind = match state {
                    RankState::Finalized => FailureKind::RankEndedAfterFinalize,
                    _ => FailureKind::RankEnded,
                };
                return verdict.map(|verdict| (kind, verdict));
            }
        };
        let verdict = verdict.filter(|_| !stopped)?;
        *at_fault = true;
        Some((FailureKind::RankAlive, verdict))
    }
}

/// Describes a rank's exit from this state. `None` if it ended well.
fn describe_exit(who: Culprit<'_>, state: RankState, ending: Ending) -> Option<pb::Verdict> {
    match ending {
        // Its parents would wait for it for ever.
        Ending::Code(0) if state == RankState::Started && who.process.world > 0 => {
            Some(verdict::missed_barrier(who))
        }
        Ending::Code(0) => (state == RankState::WiringUp).then(|| verdict::no_finalize(who)),
        Ending::Code(code) => Some(verdict::rank_exit(who, code)),
        Ending::Signal(signal) => Some(verdict::rank_signal(who, signal)),
        Ending::DumpedCore(signal) => Some(verdict::rank_dumped_core(who, signal)),
    }
}

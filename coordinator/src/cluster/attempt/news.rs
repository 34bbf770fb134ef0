//! Takes in what happens to an attempt's shares: their reports, their links and their loss.

use mpictl_common::ids::ProcessId;
use mpictl_common::states::State;
use mpictl_proto::v1::{self as pb, ShareState};

use super::placement::{Placement, Reporting};
use super::{Attempt, WireUp};
use crate::cluster::Time;

impl Attempt {
    /// Takes in the ranks and the state from a share's report. Neither ever moves backwards.
    pub fn update(&mut self, number: u32, report: &pb::Report) {
        let Some(share) = self.shares.get_mut(number as usize) else { return };
        for rank in &report.ranks {
            self.may_have_started |= rank.pid.is_some();
            let process = ProcessId::from(rank.process);
            let known = share.ranks.get_mut(&process).filter(|known| !known.state().is_final());
            let Some(known) = known else { continue };
            *known = pb::RankStatus { process: known.process, died: known.died, ..*rank };
            if let Some(world) = self.worlds.get_mut(process.world as usize) {
                world.note(known, number);
            }
        }
        match &mut self.wire_up {
            _ if report.wired_up => self.wire_up = WireUp::Seen,
            WireUp::NotYet(warning) if !report.unwired_warning.is_empty() => {
                *warning = Some(report.unwired_warning.clone());
            }
            WireUp::NotYet(_) | WireUp::Seen => {}
        }
        share.worlds_dealt_with = share.worlds_dealt_with.max(report.spawned_worlds);
        match report.quiet {
            true => self.quiet.insert(number),
            false => self.quiet.remove(&number),
        };
        share.transfer = report.transfer.unwrap_or_default();
        // A report that knows nothing of a later world cannot end the share.
        let mut state = report.state();
        if report.spawned_worlds < share.last_world {
            state = state.min(ShareState::Running);
        } else {
            share.results.update(report);
        }
        if report.undo() == pb::UndoState::Waiting {
            self.sent.revisit(number);
        }
        self.raise(number, state, report.drained && state.is_final());
    }

    /// Takes the warning that no rank wired up, once every share has ended without one doing so.
    pub fn take_unwired_warning(&mut self) -> Option<String> {
        match &mut self.wire_up {
            WireUp::NotYet(warning) if self.tally.ended == self.shares.len() => warning.take(),
            WireUp::NotYet(_) | WireUp::Seen => None,
        }
    }

    /// Returns a warning if this report is the attempt's first to speak of files that are discarded.
    pub fn warn_of_discarded_files(&mut self, number: u32, report: &pb::Report) -> Option<String> {
        let file = &report.discarded_file;
        if file.is_empty() || std::mem::replace(&mut self.discards_files, true) {
            return None;
        }
        Some(format!(
            "warning: files that the job made in its job directory, such as {file:?} on node {}, \
             are deleted with it; to keep them, write them in the {{NAME}} of --stage-out NAME=URI",
            self.share(number)?.node
        ))
    }

    /// Remembers which links are down at the moment of the attempt's first failure.
    pub fn note_first_failure(&mut self) {
        self.silent_first.extend(&self.unlinked);
    }

    pub fn unlink(&mut self, number: u32) {
        self.unlinked.insert(number);
    }

    /// Takes a share up again on its node's new link. `held` says whether the node's Hello named it.
    /// Returns false if the node has forgotten a share that it had.
    pub fn relink(&mut self, number: u32, incarnation: &str, held: bool, stopping: bool) -> bool {
        let has_run = self.has_run();
        let Some(share) = self.shares.get_mut(number as usize) else { return false };
        let in_first_world = share.ranks.keys().next().is_some_and(|first| first.world == 0);
        let has_started = (has_run && in_first_world) || share.state != ShareState::Assigned;
        if share.incarnation != incarnation || (share.assigned && has_started && !held) {
            return false;
        }
        share.assigned = held;
        self.unlinked.remove(&number);
        self.silent_first.remove(&number);
        self.sent.forget(number);
        self.stop_sent_at = None;
        if stopping && !held {
            self.cut_short(number);
        }
        true
    }

    /// Ends a share whose node is lost. Its ranks are surely dead by `safe_at`. Returns whether the
    /// node had gone quiet before any rank failed.
    pub fn lose_share(&mut self, number: u32, safe_at: Time) -> bool {
        let was_open = self.share(number).is_some_and(Placement::is_open);
        self.mark_lost(number);
        self.unlinked.remove(&number);
        self.fence = self.fence.max(was_open.then_some(safe_at));
        let was_silent_first = was_open && self.silent_first.contains(&number);
        if was_silent_first {
            self.silent_first.clear();
        }
        was_silent_first
    }

    /// Ends the shares that no node has been sent, since a stopped attempt starts no more.
    pub fn cancel_unassigned(&mut self) {
        for number in 0..self.shares.len() as u32 {
            if self.share(number).is_some_and(|share| !share.assigned) {
                self.cut_short(number);
            }
        }
    }

    /// Ends a share that has no shepherd.
    pub fn note_broken(&mut self, number: u32, never_started: bool) {
        self.may_have_started |= !never_started;
        self.cut_short(number);
    }

    /// Ends a share that will report no more.
    pub fn cut_short(&mut self, number: u32) {
        let Some(share) = self.shares.get_mut(number as usize) else { return };
        for process in share.mark_ranks_killed() {
            self.worlds[process.world as usize].note_end();
        }
        self.raise(number, ShareState::ErrorFinished, true);
    }

    pub(super) fn mark_lost(&mut self, number: u32) {
        self.cut_short(number);
        if let Some(share) = self.shares.get_mut(number as usize).filter(|share| !share.is_lost()) {
            share.reporting = Reporting::Lost;
            self.tally.lost += 1;
            self.quiet.insert(number);
        }
    }

    /// Moves a share forward to `state`, and keeps the tally.
    fn raise(&mut self, number: u32, state: ShareState, done: bool) {
        let Some(share) = self.shares.get_mut(number as usize) else { return };
        if !share.state.is_final() && state > share.state {
            let starts = share.state < ShareState::Running && state >= ShareState::Running;
            self.tally.started += usize::from(starts);
            self.tally.ended += usize::from(state.is_final());
            share.state = state;
        }
        if done && share.is_open() {
            share.reporting = Reporting::Done;
            self.tally.closed += 1;
        }
    }
}

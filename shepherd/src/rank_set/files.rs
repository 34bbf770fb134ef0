//! Decides when a share's files move. It fetches before any rank starts. If the job has outputs, it stays
//! RUNNING after its ranks until the results of all shares are final, or are undone.
//!
//! ```text
//! Unfetched -> FETCH -> Ready --the ranks have finished--> at RANKS_FINISHED
//!     --cleared--> UPLOAD -> at UPLOADED --cleared--> COMMIT -> at COMMITTED --cleared--> CONFIRM -> Over
//! at RANKS_FINISHED --a spawned world with ranks here--> Ready
//! from RANKS_FINISHED until COMMITTED is cleared --the job fails or is stopped--> Halted
//! Halted --an order to undo--> DISCARD -> Over        Halted --another share has undone--> Over
//! ```
//!
//! Only results that nodes write themselves need `Halted`, `DISCARD` and `CONFIRM`. The client undoes or
//! confirms its own.

use mpictl_common::files::has_scheme;
use mpictl_proto::v1::{self as pb, FailureKind, Milestone, StageStep, UndoState};

use super::{Effect, Phase, RankSet};

/// What a staging child has to say.
#[derive(Debug, Clone, PartialEq)]
pub enum FileEvent {
    Progress(pb::Transfer),
    Done,
    Failed(pb::Verdict),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unfetched,
    Doing(StageStep),
    Ready,
    At(Milestone),
    /// The share writes no more, and waits to hear who undoes the attempt's results.
    Halted,
    Over,
}

#[derive(Debug)]
pub(super) struct Files {
    stage: Stage,
    has_outputs: bool,
    /// Some result is in a storage that nodes write themselves.
    writes_to_storage: bool,
    /// The last milestone that every share has reached.
    pub cleared: Milestone,
    pub undo: Option<pb::Undo>,
    /// An upload has failed, here or elsewhere.
    pub keep_results: bool,
}

impl Files {
    pub fn new(spec: Option<&pb::JobSpec>) -> Self {
        let files = spec.and_then(|spec| spec.files.as_ref());
        Self {
            stage: if files.is_some() { Stage::Unfetched } else { Stage::Ready },
            has_outputs: files.is_some_and(|files| !files.outputs.is_empty()),
            writes_to_storage: files
                .iter()
                .flat_map(|it| &it.outputs)
                .any(|it| has_scheme(&it.uri)),
            cleared: Milestone::None,
            undo: None,
            keep_results: false,
        }
    }

    /// Whether the inputs have yet to be fetched.
    pub fn are_awaited(&self) -> bool {
        matches!(self.stage, Stage::Unfetched | Stage::Doing(StageStep::Fetch))
    }

    /// Whether results have yet to be made final or undone. The share does not end before they are.
    pub fn are_unfinished(&self) -> bool {
        self.has_outputs && self.stage != Stage::Over
    }
}

impl RankSet {
    pub(super) fn hear_of_files(&mut self, event: FileEvent) {
        let Stage::Doing(step) = self.files.stage else { return };
        self.files.stage = match (event, step) {
            (FileEvent::Progress(transfer), _) => return self.summary.transfer = Some(transfer),
            (FileEvent::Done, StageStep::Discard) => self.end_undo(UndoState::Done),
            (FileEvent::Failed(verdict), StageStep::Discard) => {
                self.notice(verdict.message);
                self.end_undo(UndoState::Failed)
            }
            // The results are final all the same. Only the records of their commit are left.
            (_, StageStep::Confirm) => Stage::Over,
            (FileEvent::Failed(verdict), _) => {
                self.files.keep_results |= step != StageStep::Fetch;
                return self.fail(FailureKind::Share, verdict);
            }
            (FileEvent::Done, StageStep::Fetch) => Stage::Ready,
            (FileEvent::Done, StageStep::Upload) => self.reach(Milestone::Uploaded),
            (FileEvent::Done, StageStep::Commit) => self.reach(Milestone::Committed),
        };
    }

    /// Begins the next step of moving files, if one is due.
    pub(super) fn move_files(&mut self, effects: &mut Vec<Effect>) {
        let swept = matches!(self.phase, Phase::Swept | Phase::Drained);
        let (ending, before) = (self.is_ending(), self.files.stage);
        let are_final = self.files.cleared == Milestone::Committed;
        let next = match before {
            Stage::Over | Stage::Doing(StageStep::Discard | StageStep::Confirm) => return,
            Stage::At(Milestone::Committed) | Stage::Halted if are_final => {
                let has_records = self.files.writes_to_storage;
                if has_records { Stage::Doing(StageStep::Confirm) } else { Stage::Over }
            }
            Stage::Unfetched | Stage::Doing(StageStep::Fetch) if ending => Stage::Over,
            Stage::Unfetched if self.phase == Phase::Live => Stage::Doing(StageStep::Fetch),
            Stage::Ready if swept && self.files.has_outputs => {
                let failed = ending || !self.summary.failures.is_empty();
                if failed { Stage::Over } else { self.reach(Milestone::RanksFinished) }
            }
            Stage::Unfetched | Stage::Ready => return,
            Stage::At(Milestone::RanksFinished) if !swept => {
                self.reach(Milestone::None);
                Stage::Ready
            }
            Stage::At(_) | Stage::Doing(_) if ending => {
                effects.extend(self.files.keep_results.then_some(Effect::KeepResults));
                self.halt()
            }
            Stage::Halted => match self.halt() {
                Stage::Halted => return,
                next => next,
            },
            Stage::At(Milestone::RanksFinished)
                if self.files.cleared >= Milestone::RanksFinished =>
            {
                Stage::Doing(StageStep::Upload)
            }
            Stage::At(Milestone::Uploaded) if self.files.cleared >= Milestone::Uploaded => {
                Stage::Doing(StageStep::Commit)
            }
            Stage::At(_) | Stage::Doing(_) => return,
        };
        self.files.stage = next;
        match (before, next) {
            (_, Stage::Doing(step)) => effects.push(Effect::Stage(Some(step))),
            (Stage::Doing(_), _) => effects.push(Effect::Stage(None)),
            _ => {}
        }
    }

    /// Returns what a share does whose attempt has failed after its ranks had finished.
    fn halt(&mut self) -> Stage {
        let must_undo = match self.files.undo {
            _ if !self.files.writes_to_storage => false,
            Some(undo) => undo.perform,
            // No order will come. Once this share has said that it has committed, the coordinator
            // may have made the results final. Before that, it cannot have.
            None if self.leaving.is_some() => {
                self.files.cleared > Milestone::None
                    && self.summary.milestone() < Milestone::Committed
            }
            None => {
                self.summary.set_undo(UndoState::Waiting);
                return Stage::Halted;
            }
        };
        if must_undo { Stage::Doing(StageStep::Discard) } else { self.end_undo(UndoState::None) }
    }

    fn end_undo(&mut self, state: UndoState) -> Stage {
        self.summary.set_undo(state);
        Stage::Over
    }

    fn reach(&mut self, milestone: Milestone) -> Stage {
        self.summary.set_milestone(milestone);
        self.summary.transfer.take_if(|_| milestone == Milestone::RanksFinished);
        Stage::At(milestone)
    }
}

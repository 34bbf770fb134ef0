//! Decides when a share's files move. It fetches before any rank starts. If the job has outputs, it stays
//! RUNNING after its ranks until every share's results have their names.
//!
//! ```text
//! Unfetched -> FETCH -> Ready --the ranks have finished--> at RANKS_FINISHED
//!     --cleared--> UPLOAD -> at UPLOADED --cleared--> COMMIT -> at COMMITTED --cleared--> Over
//! at RANKS_FINISHED --a spawned world with ranks here--> Ready
//! anything from UPLOAD on --the job fails or is stopped--> DISCARD -> Over
//! ```

use mpictl_proto::v1::{self as pb, FailureKind, Milestone, StageStep};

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
    Over,
}

#[derive(Debug)]
pub(super) struct Files {
    stage: Stage,
    has_outputs: bool,
    /// The last milestone that every share has reached.
    pub cleared: Milestone,
    /// An upload has failed, here or elsewhere.
    pub keep_results: bool,
}

impl Files {
    pub fn new(spec: Option<&pb::JobSpec>) -> Self {
        let files = spec.and_then(|spec| spec.files.as_ref());
        Self {
            stage: if files.is_some() { Stage::Unfetched } else { Stage::Ready },
            has_outputs: files.is_some_and(|files| !files.outputs.is_empty()),
            cleared: Milestone::None,
            keep_results: false,
        }
    }

    /// Whether the inputs have yet to be fetched.
    pub fn are_awaited(&self) -> bool {
        matches!(self.stage, Stage::Unfetched | Stage::Doing(StageStep::Fetch))
    }

    /// Whether results have yet to be uploaded or discarded. The share does not end before they are.
    pub fn are_unfinished(&self) -> bool {
        self.has_outputs && self.stage != Stage::Over
    }
}

impl RankSet {
    pub(super) fn hear_of_files(&mut self, event: FileEvent) {
        let Stage::Doing(step) = self.files.stage else { return };
        self.files.stage = match (event, step) {
            (FileEvent::Progress(transfer), _) => return self.summary.transfer = Some(transfer),
            (_, StageStep::Discard) => Stage::Over,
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
        let next = match before {
            Stage::Over | Stage::Doing(StageStep::Discard) => return,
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
                let begun = before != Stage::At(Milestone::RanksFinished);
                if begun { Stage::Doing(StageStep::Discard) } else { Stage::Over }
            }
            Stage::At(milestone) if milestone <= self.files.cleared => match milestone {
                Milestone::None | Milestone::RanksFinished => Stage::Doing(StageStep::Upload),
                Milestone::Uploaded => Stage::Doing(StageStep::Commit),
                Milestone::Committed => Stage::Over,
            },
            Stage::At(_) | Stage::Doing(_) => return,
        };
        self.files.stage = next;
        match (before, next) {
            (_, Stage::Doing(step)) => effects.push(Effect::Stage(Some(step))),
            (Stage::Doing(_), _) => effects.push(Effect::Stage(None)),
            _ => {}
        }
    }

    fn reach(&mut self, milestone: Milestone) -> Stage {
        self.summary.set_milestone(milestone);
        self.summary.transfer.take_if(|_| milestone == Milestone::RanksFinished);
        Stage::At(milestone)
    }
}

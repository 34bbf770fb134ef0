//! Decides when a share's files move. It fetches before any rank starts. If the job has outputs, it stays
//! RUNNING after its ranks until the results of all shares are final, or are undone.
//!
//! ```text
//! Unfetched -> FETCH -> Ready --the ranks have finished--> at RANKS_FINISHED
//!     --cleared--> UPLOAD -> at UPLOADED --cleared--> COMMIT -> at COMMITTED --cleared--> CONFIRM -> Over
//! at RANKS_FINISHED --a spawned world with ranks here--> Ready
//! from RANKS_FINISHED until COMMITTED is cleared --the job fails or is stopped--> Halted
//! Halted --an order to undo--> DISCARD -> Over        Halted --another share has undone--> Over
//! Ready --ranks are to start--> Restoring -> Saving --the ranks are gone--> SavingLast -> Ready
//! ```
//!
//! Only results that nodes write themselves need `Halted`, `DISCARD` and `CONFIRM`. The client undoes or
//! confirms its own. Only checkpoints in a storage need the last line, which is one step of the stager.
//! Under `--stage-out-on always`, a failure halts the share only if the coordinator salvages nothing.

use std::time::Duration;

use mpictl_common::files::has_scheme;
use mpictl_common::units::show_duration;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, FailureKind, Milestone, StageStep, UndoState};

use super::{Effect, Phase, RankSet};

/// What a staging child has to say.
#[derive(Debug, Clone, PartialEq)]
pub enum FileEvent {
    Progress(pb::Transfer),
    /// The checkpoints are in place.
    Restored,
    /// Checkpoints were saved at this time since the Unix epoch.
    Saved {
        at_ms: u64,
    },
    Notice(String),
    Done,
    Failed(pb::Verdict),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unfetched,
    Doing(StageStep),
    Ready,
    Restoring,
    /// Checkpoints are saved as the ranks make them.
    Saving,
    SavingLast {
        give_up_at: Duration,
    },
    At(Milestone),
    /// The share writes no more, and waits to hear who undoes the attempt's results.
    Halted,
    Over,
}

impl Stage {
    /// Returns the step that the stager is at.
    fn step(self) -> Option<StageStep> {
        match self {
            Self::Doing(step) => Some(step),
            Self::Restoring | Self::Saving | Self::SavingLast { .. } => Some(StageStep::Checkpoint),
            Self::Unfetched | Self::Ready | Self::At(_) | Self::Halted | Self::Over => None,
        }
    }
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
    keep_results: bool,
    /// The outputs may yet be uploaded although the attempt fails.
    may_salvage: bool,
    /// How long the last checkpoints may take to save. It is `None` if the job saves none to a storage.
    last_save_timeout: Option<Duration>,
    /// The user will not wait for those.
    is_hurried: bool,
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
            may_salvage: files.is_some_and(|files| files.always_stage_out),
            last_save_timeout: spec
                .filter(|_| files.is_some_and(|files| !files.checkpoints.is_empty()))
                .map(|spec| {
                    Duration::from_millis(spec.timing.unwrap_or_default().start_timeout_ms)
                }),
            is_hurried: false,
        }
    }

    /// Whether inputs or checkpoints must be put in place before a rank can start.
    pub fn are_awaited(&self) -> bool {
        match self.stage {
            Stage::Unfetched | Stage::Doing(StageStep::Fetch) => true,
            Stage::Restoring | Stage::SavingLast { .. } => true,
            Stage::Ready | Stage::At(_) => self.last_save_timeout.is_some(),
            Stage::Doing(_) | Stage::Saving | Stage::Halted | Stage::Over => false,
        }
    }

    /// Whether checkpoints have yet to be saved, or results to be made final or undone. The share does
    /// not end before they are.
    pub fn are_unfinished(&self) -> bool {
        (self.has_outputs && self.stage != Stage::Over)
            || matches!(self.stage, Stage::Saving | Stage::SavingLast { .. })
    }

    /// When the last save is given up, if one is under way.
    pub fn deadline(&self) -> Option<Duration> {
        if let Stage::SavingLast { give_up_at } = self.stage { Some(give_up_at) } else { None }
    }

    /// Takes in what a stop says about files.
    pub fn hear_stop(&mut self, stop: pb::Stop, effects: &mut Vec<Effect>) {
        self.keep_results |= stop.keep_results;
        self.is_hurried |= stop.hurried;
        self.may_salvage &= stop.salvage.is_some();
        // The share that has begun to commit a result is the one to confirm it.
        effects.extend(
            stop.salvage.filter(|_| self.cleared < Milestone::Uploaded).map(Effect::Salvage),
        );
    }
}

impl RankSet {
    pub(super) fn hear_of_files(&mut self, event: FileEvent) {
        let Some(step) = self.files.stage.step() else { return };
        self.files.stage = match (event, step) {
            (FileEvent::Progress(transfer), _) => return self.summary.transfer = Some(transfer),
            (FileEvent::Saved { at_ms }, _) => {
                return self.summary.checkpoint_saved_at_ms = Some(at_ms);
            }
            (FileEvent::Notice(notice), _) => return self.notice(notice),
            (FileEvent::Restored, _) => Stage::Saving,
            (FileEvent::Done, StageStep::Discard) => self.end_undo(UndoState::Done),
            (FileEvent::Failed(verdict), StageStep::Discard) => {
                self.notice(verdict.message);
                self.end_undo(UndoState::Failed)
            }
            // The results are final all the same. Only the records of their commit are left.
            (_, StageStep::Confirm) => Stage::Over,
            (FileEvent::Failed(verdict), StageStep::Fetch) => {
                return self.fail(FailureKind::Share, verdict);
            }
            (FileEvent::Failed(verdict), StageStep::Checkpoint) => {
                self.fail_checkpoints(verdict);
                Stage::Ready
            }
            (FileEvent::Failed(verdict), StageStep::Upload | StageStep::Commit) => {
                (self.files.keep_results, self.files.may_salvage) = (true, false);
                return self.fail_aloud(verdict);
            }
            (FileEvent::Done, StageStep::Fetch | StageStep::Checkpoint) => Stage::Ready,
            (FileEvent::Done, StageStep::Upload) => self.reach(Milestone::Uploaded),
            (FileEvent::Done, StageStep::Commit) => self.reach(Milestone::Committed),
        };
    }

    /// Fails the share, unless its ranks are over and it has outputs, which a failure would lose.
    fn fail_checkpoints(&mut self, verdict: pb::Verdict) {
        match self.is_swept() && self.files.has_outputs {
            true => self.notice(verdict.message),
            false => self.fail_aloud(verdict),
        }
    }

    /// Fails the share. If an earlier failure has decided the verdict, the user is told of this one too.
    fn fail_aloud(&mut self, verdict: pb::Verdict) {
        if self.is_ending() || !self.summary.failures.is_empty() {
            self.notice(verdict.message.clone());
        }
        self.fail(FailureKind::Share, verdict);
    }

    /// Begins the next step of moving files, if one is due.
    pub(super) fn move_files(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        let before = self.files.stage;
        self.move_checkpoints(now, effects);
        self.move_results(effects);
        let step = self.files.stage.step();
        if step != before.step() {
            effects.push(Effect::Stage(step));
        }
    }

    fn move_checkpoints(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        let Some(timeout) = self.files.last_save_timeout else { return };
        let is_given_up = self.leaving.is_some() || self.files.is_hurried;
        let is_live = self.phase == Phase::Live;
        self.files.stage = match self.files.stage {
            Stage::Ready | Stage::Restoring if is_live && self.is_ending() => Stage::Over,
            Stage::Ready if is_live => Stage::Restoring,
            Stage::Saving | Stage::SavingLast { .. } if is_given_up && is_live => Stage::Over,
            Stage::Saving | Stage::SavingLast { .. } if is_given_up => Stage::Ready,
            Stage::Saving if self.is_swept() => {
                effects.push(Effect::SaveLast);
                Stage::SavingLast { give_up_at: now.saturating_add(timeout) }
            }
            Stage::SavingLast { give_up_at } if give_up_at <= now => {
                self.fail_checkpoints(verdict::staging(format!(
                    "node {} did not save its last checkpoints within the --start-timeout of {}",
                    self.node,
                    show_duration(timeout)
                )));
                if is_live { Stage::Over } else { Stage::Ready }
            }
            _ => return,
        };
    }

    fn is_swept(&self) -> bool {
        matches!(self.phase, Phase::Swept | Phase::Drained)
    }

    fn move_results(&mut self, effects: &mut Vec<Effect>) {
        let (swept, ending) = (self.is_swept(), self.is_ending());
        let may_salvage = self.files.may_salvage && self.leaving.is_none();
        let are_final = self.files.cleared == Milestone::Committed;
        self.files.stage = match self.files.stage {
            Stage::Restoring | Stage::Saving | Stage::SavingLast { .. } => return,
            Stage::Over | Stage::Doing(StageStep::Discard | StageStep::Confirm) => return,
            Stage::At(Milestone::Committed) | Stage::Halted if are_final => {
                let has_records = self.files.writes_to_storage;
                if has_records { Stage::Doing(StageStep::Confirm) } else { Stage::Over }
            }
            Stage::Unfetched | Stage::Doing(StageStep::Fetch) if ending => Stage::Over,
            Stage::Unfetched if self.phase == Phase::Live => Stage::Doing(StageStep::Fetch),
            Stage::Ready if swept && self.files.has_outputs => {
                let failed = ending || !self.summary.failures.is_empty();
                if failed && !may_salvage {
                    Stage::Over
                } else {
                    self.reach(Milestone::RanksFinished)
                }
            }
            Stage::Unfetched | Stage::Ready => return,
            Stage::At(Milestone::RanksFinished) if !swept => {
                self.reach(Milestone::None);
                Stage::Ready
            }
            Stage::At(_) | Stage::Doing(_) if ending && !may_salvage => {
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

//! Decides whether an attempt's results stay, and who removes them if they do not.
//!
//! ```text
//! NONE -> RANKS_FINISHED -> UPLOADED -> COMMITTED     the cleared milestone, which is stored
//!           nodes upload     nodes rename   the results are final, and no fault fails the job
//! ```
//!
//! A failure before the last step undoes every result. The client does that for those on its host.
//! For the others, the shares stop writing and wait, and one of them is told to remove the results of
//! all. If it dies, the next one is. Nothing of that is stored, since the shares report it again.
//!
//! Under `--stage-out-on always`, a failed attempt is *salvaged* instead: the shares that remain take the
//! same steps. If one of them drops out after the uploads have begun, every result is undone.

use mpictl_common::states::State;
use mpictl_proto::v1::{self as pb, Milestone, UndoState};

use super::Attempt;
use super::placement::Placement;

/// How many shares may fail to undo the results before the job ends without that.
const MAX_FAILED_UNDOS: usize = 2;

#[derive(Default)]
pub struct Results {
    /// The last milestone that every share has reached.
    pub cleared: Milestone,
    /// The last cleared milestone that is known to be stored.
    stored: Milestone,
    pub undoing: Undoing,
    salvage: Salvage,
    /// How many shares had ended when the uploads began. A restored attempt takes that to be none.
    ended_before_upload: usize,
}

/// Whether the results of a failed attempt are uploaded all the same.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Salvage {
    #[default]
    NotAsked,
    UnderWay,
    /// The job does not want it. This is for good, since shares may have let their results go.
    Unwanted,
    /// A share has dropped out of it.
    Failed,
}

/// How far the undoing of a failed attempt's results has got.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Undoing {
    /// The attempt has not failed, or some share may still be writing.
    #[default]
    NotYet,
    /// The share of this number has the task.
    By(u32),
    Over,
}

/// What one share has reported of its results.
#[derive(Default)]
pub struct ShareResults {
    milestone: Milestone,
    /// All the output of its ranks has been delivered.
    drained: bool,
    undo: UndoState,
}

impl Results {
    /// Returns the milestone that shares may be told of, which is the last that is stored.
    pub fn announce(&mut self, is_stored: bool) -> Milestone {
        if is_stored {
            self.stored = self.cleared;
        }
        self.stored
    }
}

impl Undoing {
    /// Returns the order that a share must have. One that does not wait gets none, and a shepherd of
    /// protocol 1 never waits.
    pub fn order_for(self, number: u32, share: &Placement) -> Option<pb::Undo> {
        match self {
            _ if !share.waits_to_undo() => None,
            Self::NotYet => None,
            Self::By(chosen) => (chosen == number).then_some(pb::Undo { perform: true }),
            Self::Over => Some(pb::Undo { perform: false }),
        }
    }
}

impl ShareResults {
    pub fn update(&mut self, report: &pb::Report) {
        self.milestone = self.milestone.max(report.milestone());
        self.drained |= report.drained;
        self.undo = self.undo.max(report.undo());
    }

    /// Returns the last milestone that the share may go on from. Results get their names only after
    /// the output is delivered, so that nothing is left to fail once they are final.
    fn reached(&self) -> Milestone {
        if self.drained { self.milestone } else { self.milestone.min(Milestone::RanksFinished) }
    }
}

impl Placement {
    /// Whether the share may still write results, or waits for an order about them.
    fn is_active(&self) -> bool {
        !self.state.is_final()
    }

    fn waits_to_undo(&self) -> bool {
        self.is_active() && self.results.undo == UndoState::Waiting
    }
}

impl Attempt {
    /// Whether the decision has been made that the results stay.
    pub fn results_are_final(&self) -> bool {
        self.results.cleared == Milestone::Committed
    }

    /// Whether every share has ended, or has no rank left and waits to upload its results.
    pub fn is_idle(&self) -> bool {
        self.shares.iter().all(|it| it.results.milestone != Milestone::None || !it.is_active())
    }

    /// Lets the shares go on from the last milestone that all of them have reached.
    pub fn clear_milestone(&mut self) {
        let is_salvaged = self.results.salvage == Salvage::UnderWay;
        let shares = self.shares.iter().filter(|share| !share.is_lost());
        let shares = shares.filter(|share| share.is_active() || !is_salvaged);
        let reached = shares.map(|share| share.results.reached()).min().unwrap_or_default();
        if self.results.cleared == Milestone::None {
            self.results.ended_before_upload = self.tally.ended;
        }
        self.results.cleared = self.results.cleared.max(reached);
    }

    /// The share that commits the results which all shares write to, unless the attempt fails.
    pub(super) fn committer(&self) -> u32 {
        self.shares.iter().position(|share| !share.is_lost()).unwrap_or_default() as u32
    }

    /// Begins or ends the salvage of this failed attempt, and tells whether it goes on.
    pub fn direct_salvage(&mut self, is_wanted: bool) -> bool {
        let has_begun = self.results.cleared > Milestone::None;
        let has_dropout = self.shares.iter().any(|it| it.results.undo != UndoState::None)
            || (has_begun && self.tally.ended > self.results.ended_before_upload);
        self.results.salvage = match self.results.salvage {
            over @ (Salvage::Unwanted | Salvage::Failed) => over,
            _ if !is_wanted => Salvage::Unwanted,
            _ if has_dropout => Salvage::Failed,
            _ => Salvage::UnderWay,
        };
        self.results.salvage == Salvage::UnderWay
    }

    /// Returns what the shares must know of a salvage that is under way.
    pub fn salvage(&self) -> Option<pb::Salvage> {
        if self.results.salvage != Salvage::UnderWay {
            return None;
        }
        let committer = self.shares.iter().position(Placement::is_active).unwrap_or_default();
        Some(pb::Salvage { committer: committer as u32 })
    }

    pub fn has_salvage_failed(&self) -> bool {
        self.results.salvage == Salvage::Failed
    }

    /// Chooses the share that undoes the results of this failed attempt, or lets all shares end.
    pub fn direct_undo(&mut self) {
        let count = |state| self.shares.iter().filter(|it| it.results.undo == state).count();
        // A coordinator that was restored from a backup may know less than its shares.
        let has_written = self.results.cleared > Milestone::None
            || self.shares.iter().any(|it| it.results.milestone >= Milestone::Uploaded);
        let is_over = !has_written
            || count(UndoState::Done) > 0
            || count(UndoState::Failed) >= MAX_FAILED_UNDOS;
        let is_quiet = self.shares.iter().all(|it| !it.is_active() || it.waits_to_undo());
        self.results.undoing = match self.results.undoing {
            _ if is_over => Undoing::Over,
            Undoing::By(number) if self.share(number).is_some_and(Placement::waits_to_undo) => {
                return;
            }
            _ if is_quiet => {
                let waiting = (0..).zip(&self.shares).filter(|(_, share)| share.waits_to_undo());
                let numbers = waiting.map(|(number, _)| number);
                let chosen = numbers.min_by_key(|number| self.unlinked.contains(number));
                chosen.map_or(Undoing::Over, Undoing::By)
            }
            _ => Undoing::NotYet,
        };
    }
}

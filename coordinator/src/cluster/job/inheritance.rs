//! Keeps a job that was read from the store from running twice at once, or twice under one attempt
//! number, in case that store was a backup.
//!
//! A job that may make N attempts numbers them from 1 to N. After each restore it uses the next N
//! numbers, called a series, since nothing says which of the earlier ones were used.

use mpictl_common::ids::NodeName;
use mpictl_common::verdict;
use mpictl_proto::v1 as pb;

use super::{Job, Phase};
use crate::cluster::epoch::{Epoch, MAX_RESTORES};
use crate::cluster::failure::{Fault, series_of};

/// How a job came to this coordinator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Submitted,
    /// It was read from the store, and starts no ranks until the roll call is over.
    AwaitingRollCall,
    Inherited,
}

impl Job {
    pub fn end_roll_call(&mut self) {
        if self.awaits_roll_call() {
            self.origin = Origin::Inherited;
        }
    }

    /// Takes in that the cluster's count of restores has risen by `raised`.
    pub fn note_restore(&mut self, raised: u32) {
        match self.origin {
            Origin::Submitted => self.restores_at_submission += raised,
            Origin::AwaitingRollCall | Origin::Inherited => self.origin = Origin::AwaitingRollCall,
        }
    }

    /// If the store knew of no such attempt, returns how many restores the cluster had had at its start.
    pub fn restores_at_unknown(&self, attempt: u32) -> Option<u32> {
        let is_unknown = match self.phase {
            Phase::Held | Phase::Queued(_) => attempt >= self.outcome.attempt(),
            Phase::Placed(_) => attempt > self.outcome.attempt(),
            Phase::Dealing | Phase::Ended(_) => false,
        };
        let restores = self.restores_at_submission.saturating_add(series_of(attempt, &self.spec));
        (is_unknown && self.origin != Origin::Submitted && restores < MAX_RESTORES)
            .then_some(restores)
    }

    /// Counts an attempt that began after the backup as lost. A placed job needs nothing, since its own
    /// shares turn out to be gone.
    pub fn lose_unknown_attempt(&mut self, attempt: u32, node: &NodeName) {
        if matches!(self.phase, Phase::Held | Phase::Queued(_)) && self.outcome.verdict().is_none()
        {
            self.hold_shown_attempt();
            self.outcome.skip_to(attempt);
            self.fail_for_restore(&format!("attempt {attempt} on node {node}"), node);
        }
    }

    /// Fails the attempt, because a node has done `work` that the store knows nothing of.
    pub(super) fn fail_for_restore(&mut self, work: &str, node: &NodeName) {
        let message =
            format!("the coordinator was restored from a backup that is older than {work}");
        self.judge(Fault::CannotProceed(pb::Verdict { message, ..verdict::node_lost(node, "") }));
    }

    /// Whether the present attempt got its number before the last restore.
    pub fn predates_restore(&self, epoch: &Epoch) -> bool {
        series_of(self.outcome.attempt(), &self.spec) < self.series_in(epoch)
    }

    pub(super) fn awaits_roll_call(&self) -> bool {
        self.origin == Origin::AwaitingRollCall
    }

    /// Gives an attempt that is about to be placed a number that it cannot have had before a restore.
    pub(super) fn take_unused_number(&mut self, epoch: &Epoch) {
        if self.predates_restore(epoch) {
            let earlier_series = self.series_in(epoch) * self.spec.most_attempts();
            let attempt = earlier_series + self.outcome.place_in_series(&self.spec);
            self.hold_shown_attempt();
            self.outcome.skip_to(attempt);
            self.notice(&format!(
                "the coordinator was restored from a backup, and the job may have run since that was \
                 made; this is attempt {attempt}"
            ));
        }
    }

    fn series_in(&self, epoch: &Epoch) -> u32 {
        epoch.restores().saturating_sub(self.restores_at_submission)
    }
}

//! Moves a job's results on, towards being final or being undone. `attempt::results` has the steps.

use super::Job;
use crate::cluster::failure::Fault;

impl Job {
    /// Lets the shares of a job with outputs take the next step with their results, if all are ready.
    pub(super) fn move_results_on(&mut self) {
        let Some(attempt) = self.phase.attempt_mut() else { return };
        if self.spec.message().files.as_ref().is_none_or(|files| files.outputs.is_empty()) {
            return;
        }
        if self.outcome.verdict().is_none() {
            return attempt.clear_milestone();
        }
        attempt.direct_undo();
        if attempt.is_idle() {
            self.judge(Fault::NothingLeftToFinish);
        }
    }
}

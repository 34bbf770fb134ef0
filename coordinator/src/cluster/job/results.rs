//! Moves a job's results on, towards being final or being undone. `attempt::results` has the steps.

use mpictl_common::files::has_scheme;
use mpictl_proto::v1 as pb;

use super::Job;
use crate::cluster::attempt::Attempt;
use crate::cluster::failure::Fault;

impl Job {
    /// Lets the shares of a job with outputs take the next step with their results, if all are ready.
    pub(super) fn move_results_on(&mut self) {
        let files = self.spec.message().files.as_ref().filter(|files| !files.outputs.is_empty());
        let Some((files, attempt)) = files.zip(self.phase.attempt()) else { return };
        let has_failed = self.outcome.verdict().is_some();
        let wants_salvage = self.wants_salvage(files, attempt);
        if has_failed && attempt.is_idle() {
            self.judge(Fault::NothingLeftToFinish);
        }
        let Some(attempt) = self.phase.attempt_mut() else { return };
        if !has_failed {
            return attempt.clear_milestone();
        }
        if !attempt.results_are_final() {
            match attempt.direct_salvage(wants_salvage) {
                // Shares learn of a salvage with their stop.
                true if self.outcome.stop().is_none() => {}
                true => attempt.clear_milestone(),
                false => attempt.direct_undo(),
            }
        }
        self.has_partial_results = attempt.results_are_final();
        if self.has_partial_results {
            self.notice("what the ranks wrote is staged out; a file _PARTIAL marks it as partial");
        } else if attempt.has_salvage_failed() {
            self.notice("a node dropped out of the upload, so no partial results are staged out");
        }
    }

    /// Whether the results are to be uploaded if the present attempt has failed.
    fn wants_salvage(&self, files: &pb::JobFiles, attempt: &Attempt) -> bool {
        let needs_client = files.outputs.iter().any(|output| !has_scheme(&output.uri));
        files.always_stage_out
            && (attempt.has_run() || !self.outcome.failed_to_start())
            && !self.outcome.will_restart(&self.spec)
            && self.outcome.stop().is_none_or(|stop| !stop.skip_grace)
            && !(needs_client && self.client.is_given_up())
    }
}

//! The storage that nodes write results to, with one result for each rank, and the rules for them.
//!
//! ```text
//! write -> a draft --commit--> named --confirm--> final        undo removes all but final ones
//! ```

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::{AttemptId, JobId};
use mpictl_proto::v1::{self as pb, Reason};

use crate::disk::Contents;

#[derive(Debug, Clone, Copy)]
struct Named {
    attempt: u32,
    is_final: bool,
}

#[derive(Default)]
pub struct Storage {
    drafts: BTreeSet<(AttemptId, u32)>,
    /// What is at the destination of each job's ranks.
    named: BTreeMap<(JobId, u32), Named>,
    /// The attempts of which a share with results stayed until the coordinator let it end.
    ended_in_order: BTreeSet<AttemptId>,
    /// The jobs that had begun their results, and that a restore then took back to before their end.
    rolled_back: BTreeSet<JobId>,
    begun: BTreeSet<JobId>,
}

impl Storage {
    pub fn write(&mut self, id: AttemptId, rank: u32) {
        self.begun.insert(id.job);
        self.drafts.insert((id, rank));
    }

    /// Gives a draft its name. Fails if the draft was undone, or if the name is taken.
    pub fn commit(&mut self, id: AttemptId, rank: u32) -> Result<(), &'static str> {
        if !self.drafts.contains(&(id, rank)) {
            return Err("its draft is gone");
        }
        let other = self.named_of(id.job).find(|named| named.attempt != id.attempt);
        let may_mix = other.is_none() || self.was_rolled_back(id.job);
        assert!(may_mix, "{id} commits beside the results of another attempt: {other:?}");
        if self.named.contains_key(&(id.job, rank)) {
            return Err("it already exists");
        }
        self.drafts.remove(&(id, rank));
        self.named.insert((id.job, rank), Named { attempt: id.attempt, is_final: false });
        Ok(())
    }

    pub fn confirm(&mut self, id: AttemptId, rank: u32) {
        if let Some(named) = self.named.get_mut(&(id.job, rank)) {
            named.is_final |= named.attempt == id.attempt;
        }
    }

    /// Removes what this attempt and earlier ones have left. Returns whether some of it had a name.
    pub fn undo(&mut self, last: AttemptId) -> bool {
        let is_undone = |job, attempt| job == last.job && attempt <= last.attempt;
        let before = self.named.len();
        self.drafts.retain(|(id, _)| !is_undone(id.job, id.attempt));
        self.named.retain(|(job, _), named| named.is_final || !is_undone(*job, named.attempt));
        self.named.len() < before
    }

    /// Counts the results of a job that have their names.
    pub fn count(&self, job: JobId) -> usize {
        self.named_of(job).count()
    }

    pub fn share_ended_in_order(&mut self, id: AttemptId) {
        self.ended_in_order.insert(id);
    }

    pub fn restore(&mut self, copy: &Contents) {
        self.rolled_back.extend(self.begun.iter().filter(|job| copy.ended(**job).is_none()));
    }

    pub fn was_rolled_back(&self, job: JobId) -> bool {
        self.rolled_back.contains(&job)
    }

    /// Checks that a job's results agree with its verdict: all of its last attempt's, or none, or some that
    /// it says are partial. Those of its `dead` ranks may be missing.
    ///
    /// An attempt that loses every share with results has nobody left to undo it. Its results are then never final,
    /// so that the next run can tell.
    pub fn judge(&self, job: JobId, status: &pb::JobStatus, dead: usize) {
        let (verdict, named) = (status.verdict.as_ref().unwrap(), || self.named_of(job));
        let agrees = if verdict.reason() == Reason::None {
            let own = named().filter(|named| named.attempt == status.attempt).count();
            (own..=own + dead).contains(&(status.size as usize))
        } else if status.has_partial_results {
            self.was_rolled_back(job) || named().all(|named| named.attempt == status.attempt)
        } else {
            let had_help = |attempt| self.ended_in_order.contains(&AttemptId { job, attempt });
            self.was_rolled_back(job) || named().all(|it| !it.is_final && !had_help(it.attempt))
        };
        let named: Vec<_> = named().collect();
        assert!(
            agrees,
            "{job} of {} ranks has the results {named:?} after {verdict:?}",
            status.size
        );
    }

    fn named_of(&self, job: JobId) -> impl Iterator<Item = &Named> {
        self.named.range((job, 0)..=(job, u32::MAX)).map(|(_, named)| named)
    }
}

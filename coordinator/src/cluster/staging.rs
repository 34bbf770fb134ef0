//! A job's files as the cluster sees them: who may fetch them, how far they have got, and when the
//! shares may go on to the next step with their results.

use std::collections::HashSet;

use mpictl_common::files::{self, Digest};
use mpictl_common::ids::{AttemptId, NodeName, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::states::State;
use mpictl_common::units::Size;
use mpictl_proto::v1::{Milestone, Reason};

use super::Cluster;
use super::job::{Job, Phase};

impl Cluster {
    /// The job's owner and specification, if the node holds a share of this attempt.
    pub fn job_on_node(&self, node: &NodeName, id: AttemptId) -> Option<(UserName, Spec)> {
        let job = self.jobs.get(&id.job).filter(|job| job.share_id() == id)?;
        let held = self.nodes.get(node)?.shares.contains_key(&id.job);
        held.then(|| (job.owner.clone(), job.spec.clone()))
    }

    /// What the user's jobs may still ask for.
    pub fn needed_content(&self, user: &UserName) -> HashSet<Digest> {
        let own = self.jobs.values().filter(|job| job.owner == *user && job.ended_at.is_none());
        own.flat_map(|job| files::digests(job.spec.message())).collect()
    }
}

impl Job {
    /// Call this when a share may have run out of work.
    pub fn judge_milestones(&mut self) {
        let Phase::Placed(attempt) = &mut self.phase else { return };
        if self.spec.message().files.as_ref().is_none_or(|files| files.outputs.is_empty()) {
            return;
        }
        let mut shares = attempt.shares.iter();
        match &self.verdict {
            None => {
                let reached = shares.map(|share| share.milestone).min().unwrap_or_default();
                if reached > attempt.cleared {
                    attempt.cleared = reached;
                    attempt.owe_all();
                }
            }
            // Ranks that were left to finish have done so, and their shares wait in vain.
            Some(verdict) => {
                if shares.all(|share| share.milestone != Milestone::None || share.state.is_final())
                {
                    self.fail(verdict.clone());
                }
            }
        }
    }

    pub fn has_failed_upload(&self) -> bool {
        matches!(&self.phase, Phase::Placed(attempt) if attempt.has_run)
            && self.verdict.as_ref().is_some_and(|verdict| verdict.reason() == Reason::Staging)
    }

    /// How far files have got on all nodes together, while they move.
    pub fn transfer(&self) -> Option<String> {
        let Phase::Placed(attempt) = &self.phase else { return None };
        let fetching = self.spec.message().files.is_some() && !attempt.has_run;
        let what = match attempt.cleared {
            _ if self.verdict.is_some() => return None,
            Milestone::None if fetching => "staging in",
            Milestone::None => return None,
            _ => "staging out",
        };
        let (done, total) = attempt.shares.iter().fold((0u64, 0u64), |(done, total), share| {
            (done.saturating_add(share.transfer.done), total.saturating_add(share.transfer.total))
        });
        (total > 0).then(|| format!("{what}: {} of {}", Size(done), Size(total)))
    }
}

//! Lists the live jobs that pass a filter.

use std::sync::LazyLock;

use mpictl_common::identity::Caller;
use mpictl_common::job_filter;
use mpictl_proto::v1 as pb;

use super::Cluster;
use super::job::Job;
use super::scheduling::Forecast;

/// Says which jobs a list is to hold.
#[derive(Debug, Clone, Default)]
pub struct JobQuery {
    pub request: pb::ListRequest,
    /// Who asks. Without one, every job counts as readable.
    pub caller: Option<Caller>,
}

impl JobQuery {
    pub fn filter(&self) -> &pb::JobFilter {
        static NONE: LazyLock<pb::JobFilter> = LazyLock::new(Default::default);
        self.request.filter.as_ref().unwrap_or(&NONE)
    }

    pub fn may_read(&self, owner: &str) -> bool {
        self.caller.as_ref().is_none_or(|caller| caller.may_touch(owner))
    }

    /// Whether members are listed, and not their arrays. Only members are on nodes.
    pub fn lists_members(&self) -> bool {
        self.filter().node.is_some()
    }
}

impl Cluster {
    /// Returns the summaries of the live jobs that a query asks for, and how many waiting ones it leaves out.
    pub fn list(&self, query: &JobQuery) -> (Vec<pb::JobStatus>, u64) {
        let filter = query.filter();
        let is_unfiltered = *filter == pb::JobFilter::default();
        let passes = |job: &&Job| {
            let is_on = |node: &str| node.parse().is_ok_and(|node| job.is_placed_on(&node));
            let is_readable = || query.may_read(job.owner().as_str());
            job.is_accepted()
                && (job.array_id().is_none() || query.lists_members())
                && (is_unfiltered
                    || job_filter::passes(filter, &job.summary(), is_readable(), is_on))
        };
        let (mut pending, mut listed): (Vec<_>, Vec<_>) =
            self.jobs.iter().filter(passes).partition(|job| job.is_pending());
        let forecast = if pending.is_empty() { Forecast::default() } else { self.forecast() };
        let most = query.request.waiting_limit.map_or(usize::MAX, |most| most as usize);
        let left_out = pending.len().saturating_sub(most);
        if left_out > 0 {
            pending.sort_by_cached_key(|job| {
                (forecast.position(job).unwrap_or(u32::MAX), job.arrival())
            });
        }
        listed.extend(pending.into_iter().take(most));
        let summary = |job: &Job| crate::summary::for_list(forecast.describe(job, job.summary()));
        (listed.into_iter().map(summary).collect(), left_out as u64)
    }
}

impl Forecast {
    /// Adds the position and the expected start to the status of a job that waits.
    pub fn describe(&self, job: &Job, status: pb::JobStatus) -> pb::JobStatus {
        let expected_start_ms = self.starts.get(&job.id()).map(|at| at.0);
        match job.is_pending() {
            true => {
                pb::JobStatus { queue_position: self.position(job), expected_start_ms, ..status }
            }
            false => status,
        }
    }

    fn position(&self, job: &Job) -> Option<u32> {
        self.positions.get(&job.submitted_id()).copied()
    }
}

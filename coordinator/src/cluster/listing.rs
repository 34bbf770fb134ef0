//! Lists the live jobs that pass a filter.

use std::sync::LazyLock;

use mpictl_common::identity::Caller;
use mpictl_common::states::State;
use mpictl_common::{job_filter, wording};
use mpictl_proto::v1 as pb;

use super::job::Job;
use super::scheduling::Forecast;
use super::{Cluster, Time};

/// Says which jobs a list is to hold.
#[derive(Debug, Clone, Default)]
pub struct JobQuery {
    pub request: pb::ListRequest,
    /// Who asks. Without one, every job counts as readable.
    pub caller: Option<Caller>,
    pub search: Option<Search>,
    pub ended_from: EndedFrom,
}

/// Finds jobs by words. Each word must be in a job's id, user or state, or in a name or command that the
/// searcher may read. Letter case does not count.
#[derive(Debug, Clone)]
pub struct Search {
    words: Vec<String>,
    searcher: Option<Caller>,
}

/// Where a list of ended jobs starts. The default is at the last one to end.
#[derive(Debug, Clone, Copy, Default)]
pub struct EndedFrom {
    /// Leaves out the jobs that ended after this.
    pub until: Option<Time>,
    /// Then leaves out this many more.
    pub skip: usize,
}

impl Search {
    /// Returns `None` if the text has no words.
    pub fn new(text: &str, searcher: Option<Caller>) -> Option<Self> {
        let words: Vec<_> = text.split_whitespace().map(str::to_lowercase).collect();
        (!words.is_empty()).then_some(Self { words, searcher })
    }

    fn finds(&self, job: &pb::JobStatus) -> bool {
        let mut text = format!("{} {} {}", job.id, job.user, job.state().name());
        if self.searcher.as_ref().is_some_and(|it| it.may_touch(&job.user)) {
            text = format!("{text} {} {}", job.name, wording::command(job));
        }
        let text = text.to_lowercase();
        self.words.iter().all(|word| text.contains(word))
    }
}

impl JobQuery {
    pub fn filter(&self) -> &pb::JobFilter {
        static NONE: LazyLock<pb::JobFilter> = LazyLock::new(Default::default);
        self.request.filter.as_ref().unwrap_or(&NONE)
    }

    /// Whether every job passes.
    pub fn is_unfiltered(&self) -> bool {
        *self.filter() == pb::JobFilter::default() && self.search.is_none()
    }

    /// Whether a job passes the filter and the search. `is_on` says whether it has a share on a node.
    pub fn passes(&self, job: &pb::JobStatus, is_on: impl FnOnce(&str) -> bool) -> bool {
        let is_readable = self.caller.as_ref().is_none_or(|caller| caller.may_touch(&job.user));
        job_filter::passes(self.filter(), job, is_readable, is_on)
            && self.search.as_ref().is_none_or(|search| search.finds(job))
    }

    /// Does the same for a status that has its shares.
    pub fn passes_whole(&self, job: &pb::JobStatus) -> bool {
        self.passes(job, |node| job.shares.iter().any(|share| share.node == node))
    }

    /// Whether members are listed, and not their arrays. Only members are on nodes.
    pub fn lists_members(&self) -> bool {
        self.filter().node.is_some()
    }
}

impl Cluster {
    /// Returns the summaries of the live jobs that a query asks for, and how many waiting ones it leaves out.
    pub fn list(&self, query: &JobQuery) -> (Vec<pb::JobStatus>, u64) {
        let is_unfiltered = query.is_unfiltered();
        let passes = |job: &&Job| {
            let is_on = |node: &str| node.parse().is_ok_and(|node| job.is_placed_on(&node));
            job.is_accepted()
                && (job.array_id().is_none() || query.lists_members())
                && (is_unfiltered || query.passes(&job.summary(), is_on))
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

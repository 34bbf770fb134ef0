//! Answers questions about jobs and nodes. Nothing here changes the cluster.

use std::collections::HashSet;

use mpictl_common::files::{self, Digest};
use mpictl_common::ids::{AttemptId, JobId, NodeName, ProcessId, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::states::State;
use mpictl_proto::v1 as pb;

use super::job::Job;
use super::nodes::Node;
use super::{Cluster, Refusal, Time};

/// A live job's user, its start, and its usage so far.
pub type LiveUsage = (UserName, Time, pb::Usage);

/// What a rank, or all ranks of a job, use at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Load {
    pub cores: f32,
    pub memory_bytes: f32,
}

/// A running job, and the load of each of its live ranks that has been measured.
pub type RunningJob = (JobId, Vec<(ProcessId, Load)>);

impl Load {
    /// Returns `None` for a rank that has ended, or has not been measured.
    pub fn of(rank: &pb::RankStatus) -> Option<Self> {
        let cores = rank.current_millicores? as f32 / 1000.0;
        let memory_bytes = rank.current_memory_bytes? as f32;
        (!rank.state().is_final()).then_some(Self { cores, memory_bytes })
    }
}

impl Cluster {
    /// A job's status with its shares and ranks. `None` once the job is only in the store.
    pub fn status(&self, id: JobId) -> Option<pb::JobStatus> {
        let job = self.jobs.get(id)?;
        let status = job.status(&self.context.nodes, self.context.now);
        Some(if job.is_pending() { self.forecast().describe(job, status) } else { status })
    }

    /// A job's status without its shares.
    pub fn summary(&self, id: JobId) -> Option<pb::JobStatus> {
        self.jobs.get(id).map(Job::summary)
    }

    /// The summary of every job whose submission is stored. An array is there only as its members.
    pub fn summaries(&self) -> Vec<pb::JobStatus> {
        self.jobs
            .iter()
            .filter(|job| job.is_accepted() && !job.is_array())
            .map(Job::summary)
            .map(crate::summary::for_list)
            .collect()
    }

    /// The number of a live job's present or last client.
    pub fn client_number(&self, id: JobId) -> Option<u32> {
        self.jobs.get(id).map(Job::client_number)
    }

    /// The rank of a live job that has a terminal.
    pub fn pty_rank(&self, id: JobId) -> Option<u32> {
        let spec = self.jobs.get(id)?.spec().message();
        spec.pty.and(spec.stdin_rank)
    }

    /// A result of a live job that only its submitting `run` can write.
    pub fn output_for_submitter(&self, id: JobId) -> Option<&str> {
        self.jobs.get(id)?.output_for_submitter()
    }

    /// The live job that this request made, if it has come before.
    pub fn job_of_request(&self, owner: &UserName, request_id: &str) -> Option<JobId> {
        self.jobs.of_request(owner, request_id)
    }

    /// Checks a new job against the caps and the rules, and fills in the rules' defaults. Do this before
    /// [`super::Event::Submit`].
    pub fn vet(&self, owner: &UserName, spec: Spec) -> Result<Spec, Refusal> {
        let usage = self.jobs.queue_usage();
        usage.check(owner, &spec, self.context.settings.policy.caps)?;
        let queued = || {
            let placed = self.context.queue.placed().filter_map(|id| self.jobs.get(id));
            let own = placed.filter(|job| job.owner() == owner && job.array_id().is_none());
            usage.jobs_of(owner).saturating_sub(own.count() as u64)
        };
        self.context.rules.of(owner).apply(spec, queued)
    }

    /// What each live job that has started has booked and used.
    pub fn live_usage(&self) -> Vec<LiveUsage> {
        let started = self.jobs.iter().filter(|job| !job.is_array() && !job.has_left_nodes());
        let usage =
            |job: &Job| Some((job.owner().clone(), job.started_at()?, job.usage(self.context.now)));
        started.filter_map(usage).collect()
    }

    /// Returns the load of each running job. An array is there only as its members.
    pub fn loads(&self) -> Vec<RunningJob> {
        self.running().map(|job| (job.id(), job.loads())).collect()
    }

    /// Counts the running jobs. An array counts only as its members.
    pub fn running_count(&self) -> usize {
        self.running().count()
    }

    fn running(&self) -> impl Iterator<Item = &Job> {
        let placed = self.context.queue.placed().filter_map(|id| self.jobs.get(id));
        placed.filter(|job| job.is_running() && !job.is_array())
    }

    pub fn job_count(&self) -> usize {
        self.jobs.iter().len()
    }

    pub fn has_node(&self, name: &NodeName) -> bool {
        self.context.nodes.get(name).is_some()
    }

    pub fn node_status(&self, name: &NodeName) -> Option<pb::NodeStatus> {
        self.context.nodes.get(name).map(Node::status)
    }

    pub fn node_statuses(&self) -> Vec<pb::NodeStatus> {
        self.context.nodes.iter().map(Node::status).collect()
    }

    /// The job's owner and specification, if the node holds a share of this attempt.
    pub fn job_on_node(&self, node: &NodeName, id: AttemptId) -> Option<(UserName, Spec)> {
        let job = self.jobs.get(id.job).filter(|job| job.attempt_id() == id)?;
        self.context.nodes.get(node)?.share_of(id.job)?;
        Some((job.owner().clone(), job.spec().clone()))
    }

    /// The uploaded files that the user's jobs may still ask for.
    pub fn needed_content(&self, user: &UserName) -> HashSet<Digest> {
        let own = self
            .jobs
            .iter()
            .filter(|job| job.owner() == user && !job.has_ended() && job.array_id().is_none());
        own.flat_map(|job| files::digests(job.spec().message())).collect()
    }
}

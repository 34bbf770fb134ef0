//! What the coordinator has shown or acknowledged. No restart may undo any of it, and only a restore
//! from an older copy takes it back.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::{AttemptId, JobId};
use mpictl_coordinator::cluster::Cluster;
use mpictl_proto::v1::{self as pb, NodeState};

use crate::admin::NodeCommand;
use crate::disk::Contents;
use crate::environment::node_index;

#[derive(Default)]
pub struct Promises {
    /// The job that each request was answered with.
    jobs: BTreeMap<String, JobId>,
    verdicts: BTreeMap<JobId, pb::Verdict>,
    /// The jobs of which no more may start.
    stopped: BTreeSet<JobId>,
    /// The last command that was answered for each node.
    nodes: BTreeMap<usize, NodeCommand>,
}

impl Promises {
    pub fn job_of(&self, request: &str) -> Option<JobId> {
        self.jobs.get(request).copied()
    }

    pub fn is_stopped(&self, job: JobId) -> bool {
        self.stopped.contains(&job)
    }

    pub fn accept(&mut self, request: String, job: JobId) {
        let first = *self.jobs.entry(request.clone()).or_insert(job);
        assert_eq!(first, job, "request {request} was answered with two jobs");
    }

    /// Notes that a job's kill was acknowledged, or that its provider's failure was heard.
    pub fn stop(&mut self, job: JobId) {
        self.stopped.insert(job);
    }

    pub fn show_verdict(&mut self, job: JobId, verdict: &pb::Verdict) {
        let first = self.verdicts.entry(job).or_insert_with(|| verdict.clone());
        assert_eq!(first, verdict, "the verdict of {job} changed after it was shown");
        self.stop(job);
    }

    pub fn check_assign(&self, id: AttemptId) {
        assert!(
            !self.is_stopped(id.job),
            "{id} was assigned after it was killed or shown as ended"
        );
    }

    pub fn change_node(&mut self, node: usize, command: NodeCommand) {
        self.nodes.insert(node, command);
    }

    /// Ends the promise about a node, because a new command was sent for it.
    pub fn reopen_node(&mut self, node: usize) {
        self.nodes.remove(&node);
    }

    /// Notes that a new agent has taken the name of a node that may have been removed.
    pub fn node_joined(&mut self, node: usize) {
        if self.nodes.get(&node) == Some(&NodeCommand::Remove) {
            self.reopen_node(node);
        }
    }

    /// Notes that the coordinator has forgotten a node, which ends a drain.
    pub fn node_forgotten(&mut self, node: usize) {
        if self.nodes.get(&node) == Some(&NodeCommand::Drain) {
            self.reopen_node(node);
        }
    }

    /// Checks the nodes as the coordinator shows them. One with no jobs must list no removed node.
    pub fn check_nodes(&self, cluster: &Cluster, is_idle: bool) {
        if self.nodes.is_empty() {
            return;
        }
        for node in cluster.node_statuses() {
            let command = self.nodes.get(&node_index(&node.name.parse().unwrap()));
            let undone = match (command, node.state()) {
                (Some(NodeCommand::Drain), state) => state == NodeState::Initialized,
                (Some(NodeCommand::Resume), state) => state == NodeState::Draining,
                (Some(NodeCommand::Remove), state) => state != NodeState::Lost || is_idle,
                (None, _) => false,
            };
            assert!(!undone, "{} is {:?} after {command:?} was answered", node.name, node.state());
        }
    }

    /// Checks that a restarted coordinator has every job that was acknowledged.
    pub fn check_stored(&self, stored: &Contents) {
        for job in self.jobs.values() {
            assert!(stored.has_job(*job), "{job} was acknowledged and not stored");
        }
    }

    /// Takes back whatever an older copy of the store may not hold.
    pub fn restore(&mut self, copy: &Contents) {
        self.jobs.retain(|_, job| copy.has_job(*job));
        self.verdicts.retain(|job, _| copy.ended(*job).is_some());
        self.stopped.retain(|job| copy.ended(*job).is_some());
        self.nodes.clear();
    }
}

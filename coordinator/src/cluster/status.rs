//! Jobs and nodes as clients see them.

use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::units::count;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, JobState};

use super::Cluster;
use super::attempt::Attempt;
use super::job::{Job, Phase, Waiting};
use super::node::Node;

/// Nodes that a line of progress names before it only counts them.
const NAMED_NODES: usize = 3;

impl Cluster {
    /// A job that has not yet left for the store, with its shares and ranks.
    pub fn status(&self, id: JobId) -> Option<pb::JobStatus> {
        let job = self.jobs.get(&id)?;
        Some(job.status(job.announced, |name| self.nodes.get(name).map(Node::state)))
    }

    pub fn summary(&self, id: JobId) -> Option<pb::JobStatus> {
        self.jobs.get(&id).map(|job| job.summary(job.announced))
    }

    pub fn summaries(&self) -> Vec<pb::JobStatus> {
        self.jobs.values().map(|job| job.summary(job.announced)).collect()
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    pub fn node_statuses(&self) -> Vec<pb::NodeStatus> {
        let status = |(name, node): (&NodeName, &Node)| pb::NodeStatus {
            name: name.to_string(),
            state: node.state().into(),
            facts: Some(node.facts.clone()),
            free_cores: node.free().cores as u32,
            free_memory_bytes: node.free().memory,
            free_gpus: node.free().gpus as u32,
            jobs: node.shares.len() as u32,
        };
        self.nodes.iter().map(status).collect()
    }
}

impl Job {
    pub fn status(
        &self,
        ended: bool,
        state_of: impl Fn(&NodeName) -> Option<pb::NodeState>,
    ) -> pb::JobStatus {
        pb::JobStatus { shares: self.share_statuses(state_of), ..self.summary(ended) }
    }

    /// The outcome is shown only if `ended`, so that nobody sees one that is not yet stored.
    pub fn summary(&self, ended: bool) -> pb::JobStatus {
        let verdict = ended.then(|| self.verdict.clone().unwrap_or_default());
        let state = match (&verdict, &self.phase) {
            (Some(verdict), _) => verdict::final_state(verdict),
            (None, Phase::Queued(_)) => JobState::Pending,
            (None, Phase::Ended { shares, .. }) if shares.is_empty() => JobState::Pending,
            (None, Phase::Placed(attempt)) if attempt.has_run => JobState::Running,
            (None, Phase::Ended { .. }) if self.started_at.is_some() => JobState::Running,
            (None, _) => JobState::Starting,
        };
        pb::JobStatus {
            id: self.id.to_string(),
            user: self.owner.to_string(),
            state: state.into(),
            size: self.spec.size(),
            name: self.spec.message().name.clone(),
            command: self
                .spec
                .message()
                .apps
                .first()
                .map(|app| app.argv.clone())
                .unwrap_or_default(),
            attempt: self.attempt,
            progress: if ended { String::new() } else { self.progress() },
            verdict,
            notices: self.notices.clone(),
            submitted_at_ms: self.submitted_at.0,
            started_at_ms: self.started_at.map(|time| time.0),
            ended_at_ms: self.ended_at.filter(|_| ended).map(|time| time.0),
            shares: Vec::new(),
            steady_progress: None,
            transfer: self.transfer().filter(|_| !ended).unwrap_or_default(),
        }
    }

    pub fn share_statuses(
        &self,
        state_of: impl Fn(&NodeName) -> Option<pb::NodeState>,
    ) -> Vec<pb::ShareStatus> {
        let shares = match &self.phase {
            Phase::Queued(_) => return Vec::new(),
            Phase::Ended { shares, .. } => return shares.clone(),
            Phase::Placed(attempt) => attempt.shares.iter(),
        };
        shares
            .map(|share| pb::ShareStatus {
                node: share.node.to_string(),
                state: share.state.into(),
                enforcement: share.enforcement.into(),
                ranks: share.ranks.values().copied().collect(),
                node_state: state_of(&share.node).map(Into::into),
            })
            .collect()
    }

    /// What the job is waiting for; empty while it simply runs.
    pub fn progress(&self) -> String {
        let unsaved = self
            .saving
            .retry_at
            .map(|_| "the coordinator cannot write its state directory".to_owned());
        let parts = match &self.phase {
            Phase::Queued(Waiting { fenced: true, .. }) => {
                vec!["waiting for the lost node's lease to run out".to_owned()]
            }
            Phase::Queued(_) if let Some(says) = &self.provider_says => {
                vec![format!("waiting for nodes: {says}")]
            }
            Phase::Queued(Waiting { shortfall: Some(lacks), .. }) => {
                vec![format!("waiting for nodes: it {lacks}")]
            }
            Phase::Queued(_) => vec!["waiting behind earlier jobs".to_owned()],
            Phase::Placed(attempt) => {
                [self.activity(attempt), attempt.spawn_progress(), silent_nodes(attempt)]
                    .into_iter()
                    .flatten()
                    .collect()
            }
            Phase::Ended { .. } => Vec::new(),
        };
        parts.into_iter().chain(unsaved).chain(self.transfer()).collect::<Vec<_>>().join("; ")
    }

    fn activity(&self, attempt: &Attempt) -> Option<String> {
        let failure = self.verdict.as_ref().map(|verdict| &verdict.message);
        Some(match failure {
            _ if attempt.ranks_gone_at.is_some() => {
                "the ranks have ended; delivering their output".to_owned()
            }
            Some(failure) if self.stop.is_some() => format!("stopping: {failure}"),
            Some(failure) => format!("letting the other ranks finish: {failure}"),
            None if !attempt.has_run => format!(
                "{} of {} ready",
                attempt.tally.running,
                count(attempt.shares.len(), "node")
            ),
            None if self.client.suspended => "suspended with its `mpictl run`".to_owned(),
            None => return None,
        })
    }
}

fn silent_nodes(attempt: &Attempt) -> Option<String> {
    let shares = attempt.suspects.iter().filter_map(|number| attempt.shares.get(*number as usize));
    let names: Vec<&str> = shares.take(NAMED_NODES).map(|share| share.node.as_str()).collect();
    let more = attempt.suspects.len() - names.len();
    let others = if more > 0 { format!(" and {more} more") } else { String::new() };
    (!names.is_empty()).then(|| format!("no link to node {}{others}", names.join(", ")))
}

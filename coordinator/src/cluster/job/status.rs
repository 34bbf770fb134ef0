//! Describes a job to clients.

use bytes::Bytes;
use mpictl_common::ids::ProcessId;
use mpictl_common::units::{Size, count, millis};
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, JobState};

use super::members::Members;
use super::{Delay, Job, Phase, Shown, Waiting};
use crate::cluster::attempt::Attempt;
use crate::cluster::nodes::{Node, Nodes};
use crate::cluster::resources::Resources;
use crate::cluster::scheduler::Obstacle;
use crate::cluster::{Load, Time};

const AWAITING_LEASE: &str = "waiting for the lost node's lease to run out";

/// The parts of a job's status that a new attempt changes together.
#[derive(Clone, Copy)]
pub struct ShownAttempt {
    number: u32,
    state: JobState,
    /// How many notices the job had.
    notices: usize,
}

impl Job {
    /// The job's status with its shares and ranks.
    pub fn status(&self, nodes: &Nodes, now: Time) -> pb::JobStatus {
        let shares = match &self.phase {
            Phase::Held | Phase::Dealing | Phase::Queued(_) => Vec::new(),
            Phase::Placed(attempt) => attempt.share_statuses(|it| nodes.get(it).map(Node::state)),
            Phase::Ended(shares) => shares.clone(),
        };
        self.with_details(pb::JobStatus { shares, ..self.summary() }, now)
    }

    /// The job's status without its shares, and with only the start of its command. It hides a verdict or an attempt that may not be shown yet.
    pub fn summary(&self) -> pb::JobStatus {
        if self.shown >= Shown::Verdict {
            return self.ended_summary();
        }
        let transfer = self.transfer();
        let counted = transfer.map(with_counts);
        let mut facts = self.facts();
        let ShownAttempt { number, state, notices } = self.attempt_to_show();
        facts.notices.truncate(notices);
        pb::JobStatus {
            attempt: number,
            state: state.into(),
            progress: self.progress_ending_with(counted.clone()),
            steady_progress: transfer.map(|(it, _)| self.progress_ending_with(Some(it.to_owned()))),
            transfer: counted.unwrap_or_default(),
            ..facts
        }
    }

    /// Whether the job is shown as `PENDING`.
    pub fn is_pending(&self) -> bool {
        self.shown == Shown::Nothing && self.attempt_to_show().state == JobState::Pending
    }

    /// Whether the job is shown as `RUNNING`.
    pub fn is_running(&self) -> bool {
        self.shown < Shown::Verdict && self.attempt_to_show().state == JobState::Running
    }

    /// Returns the load of each live rank that has been measured.
    pub fn loads(&self) -> Vec<(ProcessId, Load)> {
        let ranks = self.phase.attempt().into_iter().flat_map(Attempt::ranks);
        ranks.filter_map(|rank| Some((rank.process.into(), Load::of(rank)?))).collect()
    }

    /// Keeps showing the present attempt until the job is next stored. Call it before the number or the
    /// phase changes.
    pub(super) fn hold_shown_attempt(&mut self) {
        self.shown_attempt = Some(self.attempt_to_show());
    }

    fn attempt_to_show(&self) -> ShownAttempt {
        let state = match &self.phase {
            Phase::Dealing | Phase::Ended(_) if self.is_array() && self.started_at.is_some() => {
                JobState::Running
            }
            Phase::Held | Phase::Dealing | Phase::Queued(_) => JobState::Pending,
            Phase::Ended(shares) if shares.is_empty() => JobState::Pending,
            Phase::Placed(attempt) if attempt.has_run() => JobState::Running,
            Phase::Ended(_) if self.started_at.is_some() => JobState::Running,
            Phase::Placed(_) | Phase::Ended(_) => JobState::Starting,
        };
        let (number, notices) = (self.outcome.attempt(), self.notices.len());
        self.shown_attempt.unwrap_or(ShownAttempt { number, state, notices })
    }

    /// The status to store for a job that has ended, without its shares.
    pub(super) fn final_summary(&self, now: Time) -> pb::JobStatus {
        self.with_details(self.ended_summary(), now)
    }

    /// Adds what is too long for a summary, or changes too often.
    fn with_details(&self, status: pb::JobStatus, now: Time) -> pb::JobStatus {
        pb::JobStatus {
            command: self.command().to_vec(),
            truncated: false,
            array: self.role.members().map(Members::status),
            usage: (!self.is_array()).then(|| self.usage(now)),
            ..status
        }
    }

    fn command(&self) -> &[Bytes] {
        self.spec.message().apps.first().map_or(&[], |app| &app.argv)
    }

    fn ended_summary(&self) -> pb::JobStatus {
        let verdict = self.outcome.verdict().cloned().unwrap_or_default();
        pb::JobStatus {
            state: verdict::final_state(&verdict).into(),
            verdict: Some(verdict),
            has_partial_results: self.has_partial_results,
            ended_at_ms: self.outcome.ended_at().map(|time| time.0),
            ..self.facts()
        }
    }

    /// Says what the job is waiting for. It is empty while the job simply runs.
    pub(super) fn progress(&self) -> String {
        self.progress_ending_with(self.transfer().map(with_counts))
    }

    /// The fields that live and ended jobs have in common.
    fn facts(&self) -> pb::JobStatus {
        let spec = self.spec.message();
        let (command, truncated) = crate::summary::start_of_command(self.command());
        let Resources { cores, memory: memory_bytes, gpus } =
            Resources::of_rank(&self.spec).times(self.size);
        let timeout_ms = self.spec.timeout().map(millis);
        let array = |members: &Members| {
            let live =
                if self.attachment.is_attached() { members.live_indices() } else { Vec::new() };
            pb::ArrayStatus { live, ..members.counts() }
        };
        pb::JobStatus {
            id: self.id.to_string(),
            user: self.owner.to_string(),
            size: self.size,
            name: spec.name.clone(),
            command,
            truncated,
            attempt: self.outcome.attempt(),
            notices: self.notices.clone(),
            submitted_at_ms: self.submitted_at.0,
            started_at_ms: self.started_at.map(|time| time.0),
            checkpoint_saved_at_ms: self.checkpoint_saved_at_ms,
            client: Some(self.attachment.shown()),
            priority: self.priority,
            reserved: Some(pb::Reservation { cores, memory_bytes, gpus, timeout_ms }),
            array: self.role.members().map(array),
            membership: self.role.membership(),
            ..Default::default()
        }
    }

    fn progress_ending_with(&self, transfer: Option<String>) -> String {
        let mut parts = match &self.phase {
            Phase::Held => vec![self.describe_hold()],
            Phase::Dealing => vec![self.describe_dealing()],
            Phase::Queued(waiting) => vec![Some(self.describe_wait(waiting))],
            Phase::Placed(it) => {
                vec![self.describe_activity(it), it.describe_spawns(), it.describe_unlinked()]
            }
            Phase::Ended(_) => Vec::new(),
        };
        let unwritable = "the coordinator cannot write its state directory";
        parts.extend([self.saving.is_failing().then(|| unwritable.to_owned()), transfer]);
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn describe_hold(&self) -> Option<String> {
        let first = self.awaited.keys().next()?;
        Some(match self.awaited.len() - 1 {
            0 => format!("waiting for job {first} to end"),
            more => format!("waiting for job {first} and {} to end", count(more, "other")),
        })
    }

    fn describe_dealing(&self) -> Option<String> {
        match self.outcome.verdict() {
            Some(verdict) => Some(format!("stopping: {}", verdict.message)),
            None => self
                .started_at
                .is_none()
                .then(|| "waiting for its first member to start".to_owned()),
        }
    }

    fn describe_wait(&self, waiting: &Waiting) -> String {
        match (&self.provider_progress, &waiting.obstacle) {
            _ if waiting.delay == Some(Delay::Fence) => AWAITING_LEASE.to_owned(),
            _ if waiting.delay == Some(Delay::BackOff) => {
                "pausing before the next attempt, since the last ones failed quickly".to_owned()
            }
            _ if self.awaits_roll_call() => {
                "waiting for the nodes to say what they ran before the coordinator started"
                    .to_owned()
            }
            (Some(progress), _) => format!("waiting for nodes: {progress}"),
            (None, Obstacle::BusyNodes(lacks) | Obstacle::MissingNodes(lacks)) => {
                format!("waiting for nodes: it {lacks}")
            }
            (None, Obstacle::OwnLimit(lacks)) => format!("waiting for cores: it {lacks}"),
            (None, Obstacle::EarlierJobs) => "waiting behind earlier jobs".to_owned(),
        }
    }

    fn describe_activity(&self, attempt: &Attempt) -> Option<String> {
        Some(match self.outcome.verdict().map(|verdict| &verdict.message) {
            None if attempt.lost_ranks_dead_at().is_some() => AWAITING_LEASE.to_owned(),
            _ if attempt.ranks_gone_at().is_some() => {
                "the ranks have ended; delivering their output".to_owned()
            }
            Some(failure) if self.outcome.stop().is_some() => format!("stopping: {failure}"),
            Some(failure) => format!("letting the other ranks finish: {failure}"),
            None if !attempt.has_run() => attempt.describe_start(),
            None if self.client.is_suspended() => "suspended with its `mpictl run`".to_owned(),
            None => return None,
        })
    }

    /// Which way the job's files are moving and how far they have got, while they move.
    fn transfer(&self) -> Option<(&'static str, pb::Transfer)> {
        let attempt = self.phase.attempt().filter(|_| self.spec.message().files.is_some())?;
        let may_move = self.outcome.verdict().is_none() || attempt.salvage().is_some();
        may_move.then(|| attempt.transfer())?
    }
}

fn with_counts((direction, transfer): (&str, pb::Transfer)) -> String {
    format!("{direction}: {} of {}", Size(transfer.done), Size(transfer.total))
}

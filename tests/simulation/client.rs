//! A user with one detached job, who repeats each call until it is acknowledged, and who knows how
//! the job should end.

use fastrand::Rng;
use mpictl_common::ids::{AttemptId, JobId, UserName};
use mpictl_common::signal::Signal;
use mpictl_coordinator::cluster::Event;
use mpictl_proto::v1::{self as pb, JobState, Reason};

use crate::coordinator::Coordinator;
use crate::environment::{Environment, Ms};
use crate::program::{Program, app};

const RETRY: Ms = 400;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kill {
    Never,
    After(Ms),
    /// The job is killed as soon as it has nodes, which is before they know.
    OncePlaced,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    Submit { at: Ms },
    Watch,
    Kill { at: Ms, sent: bool },
    Done,
}

pub struct Client {
    pub job: JobId,
    pub program: Program,
    spec: pb::JobSpec,
    pub kill: Kill,
    step: Step,
}

impl Client {
    pub fn new(job: JobId, program: Program, ranks: u32, at: Ms) -> Self {
        let timing = pb::Timing { grace_ms: 2000, start_timeout_ms: 300_000, ..Default::default() };
        let spec = pb::JobSpec {
            apps: vec![app(ranks)],
            timing: Some(timing),
            detached: true,
            ..Default::default()
        };
        Self { job, program, spec, kill: Kill::Never, step: Step::Submit { at } }
    }

    /// Makes a client with a random job that fits a cluster of `cores`.
    pub fn random(job: JobId, cores: u32, at: Ms, rng: &mut Rng) -> Self {
        let program = Program::random(rng);
        let fewest = if program.flaw.is_some() { 2 } else { 1 };
        let mut client = Self::new(job, program, rng.u32(fewest..=cores.min(5)), at);
        client.spec.restart = Some(pb::RestartPolicy {
            restarts: rng.choice([0, 0, 1, 3]).unwrap(),
            on_any_failure: rng.bool(),
            ..Default::default()
        });
        let timing = client.spec.timing.as_mut().unwrap();
        timing.queue_timeout_ms = (rng.u8(..4) > 0).then(|| rng.u64(1000..40_000));
        match rng.u8(..if program.endless { 3 } else { 12 }) {
            0 => timing.timeout_ms = Some(rng.u64(1..20_000)),
            1 => client.kill = Kill::After(rng.u64(..30_000)),
            2 => client.kill = Kill::OncePlaced,
            _ => {}
        }
        client
    }

    pub fn due(&self, coordinator: &Coordinator) -> Option<Ms> {
        match self.step {
            Step::Submit { at } | Step::Kill { at, .. } => Some(at),
            Step::Watch => {
                let summary = coordinator.cluster.as_ref()?.summary(self.job);
                summary.is_none_or(|it| it.state() != JobState::Pending).then_some(0)
            }
            Step::Done => None,
        }
    }

    pub fn step(&mut self, coordinator: &mut Coordinator, env: &mut Environment) {
        let (job, at, owner) = (self.job, env.now + RETRY, "ada".parse::<UserName>().unwrap());
        let acknowledged = coordinator.acknowledged.contains(&job);
        let stored = coordinator.disk.record(job).is_some();
        let ended = coordinator.disk.ended(job).is_some();
        let live = coordinator.cluster.as_ref().is_some_and(|it| it.summary(job).is_some());
        self.step = match (self.step, self.kill) {
            (Step::Submit { .. }, Kill::After(wait)) if stored => {
                Step::Kill { at: env.now + wait, sent: false }
            }
            (Step::Submit { .. }, Kill::OncePlaced) if stored => Step::Watch,
            (Step::Submit { .. }, Kill::Never) if stored => Step::Done,
            (Step::Submit { .. }, _) => {
                if !live {
                    let (request_id, spec) =
                        (job.to_string(), self.spec.clone().try_into().unwrap());
                    coordinator.call(job, Event::Submit { job, owner, request_id, spec }, env);
                }
                Step::Submit { at }
            }
            (Step::Kill { sent, .. }, _) if ended || (sent && acknowledged) => Step::Done,
            (Step::Watch | Step::Kill { .. }, _) => {
                let kill = Event::Kill {
                    job,
                    signal: Signal::TERM,
                    now: false,
                    by: owner,
                    request_id: String::new(),
                };
                coordinator.call(job, kill, env);
                Step::Kill { at, sent: true }
            }
            (Step::Done, _) => Step::Done,
        };
    }

    /// Checks how the job ended. One that says it finished really did, and one that no fault should
    /// harm ended as it would have without any.
    pub fn judge(&self, coordinator: &Coordinator, unharmed: bool, env: &Environment) {
        let (job, status) = (self.job, coordinator.disk.ended(self.job).unwrap());
        let verdict = status.verdict.as_ref().unwrap();
        assert_eq!(coordinator.announced.get(&job).unwrap_or(verdict), verdict, "of {job}");
        if verdict.reason() == Reason::None {
            let succeeded = env.checker.ranks_succeeded(AttemptId { job, attempt: status.attempt });
            assert_eq!(succeeded, status.size as usize, "{job} finished without all of its ranks");
        }
        let policy = self.spec.restart.clone().unwrap_or_default();
        let flaw = self.program.flaw.map(|flaw| flaw.reason());
        let retried = flaw.is_some() && policy.restarts > 0 && policy.on_any_failure;
        let expected = match verdict.reason() {
            Reason::Killed => self.kill != Kill::Never,
            Reason::Timeout => self.spec.timing.unwrap().timeout_ms.is_some(),
            Reason::Unschedulable if verdict.message.contains("passed its --queue-timeout") => true,
            // Only a full disk and then a crash can do this.
            Reason::Internal if verdict.message.contains("the cause was lost") => {
                coordinator.crashed_with_unsaved.contains(&job)
            }
            Reason::NodeLost | Reason::Internal | Reason::Unschedulable => !unharmed,
            Reason::None => status.attempt > 1 || flaw.is_none(),
            reason => Some(reason) == flaw && !retried,
        };
        assert!(expected, "{job} should not have ended with {verdict:?}");
        assert!(!unharmed || status.attempt <= 1 + u32::from(retried), "{job}: {status:?}");
    }
}

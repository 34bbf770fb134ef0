//! A user with one request, who repeats each call until it is answered, and who knows how the job
//! should end. If a restore makes the coordinator forget the job, the user submits it again.

use fastrand::Rng;
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_proto::v1::{self as pb, Reason};

use crate::checker::Situation;
use crate::coordinator::Coordinator;
use crate::environment::{Environment, Ms, RETRY, earliest};
use crate::kind::Kind;
use crate::program::{Program, app};

/// The interval between the heartbeats of an attached client.
const HEARTBEAT: Ms = 1250;

/// What the user does to end the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kill {
    Never,
    At(Ms),
    /// The job is killed as soon as it has nodes, which is before they know.
    OncePlaced,
    /// The attached client goes silent at this time.
    ByLeaving(Ms),
}

pub struct Client {
    number: u64,
    request: String,
    pub program: Program,
    pub spec: pb::JobSpec,
    pub kill: Kill,
    /// When it sends its request again although it may have had an answer. The last comes first.
    pub repeats: Vec<Ms>,
    submissions: u64,
    /// It makes its next call no sooner than this.
    call_at: Ms,
    heartbeat_at: Ms,
}

impl Client {
    /// Makes a client that submits a detached job at this time.
    pub fn new(number: u64, program: Program, ranks: u32, at: Ms) -> Self {
        let timing = pb::Timing { grace_ms: 2000, start_timeout_ms: 120_000, ..Default::default() };
        let spec = pb::JobSpec {
            apps: vec![app(ranks)],
            timing: Some(timing),
            detached: true,
            files: files_of(&program),
            ..Default::default()
        };
        Self {
            number,
            request: format!("r{number}"),
            program,
            spec,
            kill: Kill::Never,
            repeats: Vec::new(),
            submissions: 0,
            call_at: at,
            heartbeat_at: at,
        }
    }

    /// Makes a client with a random job that fits a cluster of `cores`.
    pub fn random(number: u64, kind: Kind, cores: u32, at: Ms, rng: &mut Rng) -> Self {
        let program = Program::random(rng);
        let fewest = if program.flaw.is_some() { 2 } else { 1 };
        let mut client = Self::new(number, program, rng.u32(fewest..=cores.min(5)), at);
        client.spec.restart = Some(pb::RestartPolicy {
            restarts: rng.choice([0, 0, 1, 3]).unwrap(),
            on_any_failure: rng.bool(),
            ..Default::default()
        });
        client.spec.min_ranks = (rng.u8(..3) == 0).then_some(1);
        if rng.u8(..4) == 0 {
            let nodes = Some(client.spec.apps[0].ranks);
            let (ranks_per_node, min_nodes) = (Some(1), Some(fewest));
            client.spec.layout =
                Some(pb::Layout { nodes, ranks_per_node, min_nodes, ..Default::default() });
            client.spec.restart.as_mut().unwrap().grow_after_ms =
                rng.bool().then(|| rng.u64(1000..4000));
        }
        client.spec.detached = rng.u8(..4) > 0;
        let timing = client.spec.timing.as_mut().unwrap();
        timing.queue_timeout_ms = (rng.u8(..4) > 0).then(|| rng.u64(1000..40_000));
        let is_watched = !client.spec.detached && kind.policy().watches_clients;
        match rng.u8(..if program.endless { 3 } else { 12 }) {
            0 => timing.timeout_ms = Some(rng.u64(1..20_000)),
            1 if is_watched => client.kill = Kill::ByLeaving(at + rng.u64(..20_000)),
            1 => client.kill = Kill::At(at + rng.u64(..30_000)),
            2 => client.kill = Kill::OncePlaced,
            _ => {}
        }
        if rng.u8(..3) == 0 {
            client.repeats = vec![at + rng.u64(50..30_000), at + rng.u64(..50)];
        }
        client
    }

    /// The job that its request was answered with.
    pub fn job(&self, env: &Environment) -> Option<JobId> {
        env.promises.job_of(&self.request)
    }

    /// The stored end of its job.
    pub fn end<'a>(
        &self,
        coordinator: &'a Coordinator,
        env: &Environment,
    ) -> Option<&'a pb::JobStatus> {
        coordinator.disk.contents.ended(self.job(env)?)
    }

    pub fn due(&self, coordinator: &Coordinator, env: &Environment) -> Option<Ms> {
        let own = match self.job(env) {
            None => Some(self.call_at),
            Some(job) if coordinator.disk.contents.ended(job).is_some() => None,
            Some(job) => earliest([self.kill_due(job, coordinator, env), self.heartbeat_due()]),
        };
        earliest([own, self.repeats.last().copied()])
    }

    pub fn step(&mut self, coordinator: &mut Coordinator, env: &mut Environment) {
        let now = env.now;
        let repeats = self.repeats.pop_if(|at| *at <= now).is_some();
        match self.job(env).filter(|_| !repeats) {
            None => {
                self.submissions += 1;
                let job = JobId::from_bits(self.number << 20 | self.submissions);
                env.programs.insert(job, self.program);
                env.checker.submitted(job, self.number);
                coordinator.submit(job, &self.request, self.spec.clone().try_into().unwrap(), env);
                self.call_at = now + RETRY;
            }
            Some(job) if self.kill_due(job, coordinator, env).is_some_and(|at| at <= now) => {
                coordinator.kill(job, env);
                (self.call_at, env.eventful) = (now + RETRY, true);
            }
            Some(job) => {
                coordinator.hear_client(job, env);
                self.heartbeat_at = now + HEARTBEAT;
            }
        }
    }

    fn kill_due(&self, job: JobId, coordinator: &Coordinator, env: &Environment) -> Option<Ms> {
        let at = match self.kill {
            Kill::At(at) => Some(at),
            Kill::OncePlaced => coordinator.placed.contains(&job).then_some(0),
            Kill::Never | Kill::ByLeaving(_) => None,
        };
        at.filter(|_| !env.promises.is_stopped(job)).map(|at| at.max(self.call_at))
    }

    fn heartbeat_due(&self) -> Option<Ms> {
        let has_left = matches!(self.kill, Kill::ByLeaving(at) if at <= self.heartbeat_at);
        (!self.spec.detached && !has_left).then_some(self.heartbeat_at)
    }

    /// Checks how the job ended. One that says it finished really did, and one that no fault should
    /// harm ended as it would have without any.
    pub fn judge(&self, coordinator: &Coordinator, unharmed: bool, env: &mut Environment) {
        let (job, status) = (self.job(env).unwrap(), self.end(coordinator, env).unwrap());
        let verdict = status.verdict.as_ref().unwrap();
        env.promises.show_verdict(job, verdict);
        let ranks = status.shares.iter().flat_map(|share| &share.ranks);
        // A restarted coordinator does not learn again how ranks ended on a node that never comes back.
        let is_unknown =
            |rank: &pb::RankStatus| rank.pid.is_none() && self.spec.min_ranks.is_some();
        let dead = ranks
            .filter(|it| (it.died || is_unknown(it)) && it.process.unwrap().world == 0)
            .count();
        assert!(dead == 0 || self.spec.min_ranks.is_some(), "{status:?}");
        if verdict.reason() == Reason::None {
            let succeeded = env.checker.ranks_succeeded(AttemptId { job, attempt: status.attempt });
            assert!(
                succeeded + dead >= status.size as usize,
                "{job} finished without all of its ranks"
            );
        }
        if self.program.has_results {
            env.storage.judge(job, status, dead);
        }
        if status.has_partial_results {
            assert!(
                self.program.always_stages_out && verdict.reason() != Reason::None,
                "{status:?}"
            );
            env.checker.note(Situation::ResultsSalvaged);
        }
        let policy = self.spec.restart.clone().unwrap_or_default();
        let flaw = self.program.failure(self.spec.min_ranks.is_some());
        let growths =
            status.notices.iter().filter(|it| it.contains(", and can have ")).count() as u32;
        env.checker.seen.extend((growths > 0).then_some(Situation::JobGrew));
        let is_smaller = status.size < self.spec.apps[0].ranks;
        env.checker.seen.extend(is_smaller.then_some(Situation::StartedSmaller));
        let retried = flaw.is_some() && policy.restarts > 0 && policy.on_any_failure;
        let expected = match verdict.reason() {
            Reason::Killed => matches!(self.kill, Kill::At(_) | Kill::OncePlaced),
            Reason::ClientLost => {
                env.checker.note(Situation::ClientLost);
                matches!(self.kill, Kill::ByLeaving(_))
            }
            Reason::Timeout => self.spec.timing.unwrap().timeout_ms.is_some(),
            Reason::Unschedulable if verdict.message.contains("passed its --queue-timeout") => true,
            // Only a full disk and then a crash can do this.
            Reason::Internal if verdict.message.contains("the cause was lost") => {
                env.checker.seen.contains(&Situation::SaveFailed)
                    || env.checker.seen.contains(&Situation::Restored)
            }
            // The job may have run before, and made its results then.
            Reason::Staging if env.storage.was_rolled_back(job) => true,
            // The rank that would have failed first may be among the dead.
            Reason::Staging if dead > 0 && !unharmed && self.program.refused.is_some() => true,
            Reason::NodeLost | Reason::Internal | Reason::Unschedulable => !unharmed,
            Reason::None => status.attempt > 1 || flaw.is_none() || (dead > 0 && !unharmed),
            Reason::RankExit if verdict.message.ends_with("leaves no rank") => !unharmed,
            reason => Some(reason) == flaw && !retried,
        };
        assert!(expected, "{job} should not have ended with {verdict:?}");
        assert!(
            !unharmed || status.attempt <= 1 + growths + u32::from(retried),
            "{job}: {status:?}"
        );
    }
}

/// One result for each rank, and checkpoints, in a storage that nodes write themselves.
fn files_of(program: &Program) -> Option<pb::JobFiles> {
    let output = pb::StagedOutput { name: "OUT".into(), uri: "hdfs://store/part-{rank}".into() };
    (program.has_results || program.has_checkpoints).then(|| pb::JobFiles {
        inputs: Vec::new(),
        outputs: program.has_results.then_some(output).into_iter().collect(),
        checkpoints: if program.has_checkpoints { "hdfs://store/saved" } else { "" }.into(),
        always_stage_out: program.always_stages_out,
    })
}

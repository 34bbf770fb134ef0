//! Describes a job to the scheduler, and takes in what the scheduler decides.

use std::time::Duration;

use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

use super::{Job, Phase, Waiting};
use crate::cluster::Context;
use crate::cluster::attempt::{PendingSpawn, RequestId};
use crate::cluster::resources::Resources;
use crate::cluster::scheduler::{
    Lack, LackingJob, Obstacle, Prospect, RunningJob, SpawnRun, SpawningJob, WaitingJob,
};

/// How long a spawn waits for cores without `--queue-timeout`. It is enough for the children of the
/// last spawn to finish exiting.
const SPAWN_TIMEOUT: Duration = Duration::from_secs(5);

impl Job {
    /// The job as one that holds a place in line. `None` if it is not queued, is about to end, or
    /// could not start on the enrolled nodes.
    pub fn as_waiting(&self) -> Option<WaitingJob<'_>> {
        let Phase::Queued(Waiting { delay, obstacle, gathers_until, grows_from, .. }) = &self.phase
        else {
            return None;
        };
        let in_line =
            self.outcome.verdict().is_none() && !matches!(obstacle, Obstacle::MissingNodes(_));
        let (id, spec, owner) = (self.id, &self.spec, &self.owner);
        let is_delayed = delay.is_some() || self.awaits_roll_call();
        let (is_gathering, grows_from) = (gathers_until.is_some(), *grows_from);
        let (avoided, shape, length) = (&self.avoided_nodes[..], self.shape, Self::length_of(spec));
        in_line.then_some(WaitingJob {
            id,
            spec,
            owner,
            avoided,
            shape,
            length,
            is_delayed,
            is_gathering,
            grows_from,
        })
    }

    /// The longest that a job holds its nodes: its timeout and its grace, after the time to stage its inputs.
    pub fn length_of(spec: &Spec) -> Option<Duration> {
        let stages = spec.message().files.iter().any(|files| !files.inputs.is_empty());
        Some(
            spec.timeout()?
                + spec.grace()
                + if stages { spec.start_timeout() } else { Duration::ZERO },
        )
    }

    /// The job as one that will give its nodes back by a known time.
    pub fn as_running(&self) -> Option<RunningJob> {
        let attempt = self.phase.attempt().filter(|attempt| attempt.booked().is_some())?;
        let ends_at = match self.started_at() {
            Some(start) => start + self.spec.timeout()? + self.spec.grace(),
            None => self.since + Self::length_of(&self.spec)?,
        };
        let bookings = attempt.bookings().map(|(node, booking)| (node.clone(), booking));
        Some(RunningJob { ends_at, bookings: bookings.collect() })
    }

    pub fn is_spawning(&self) -> bool {
        self.phase.attempt().is_some_and(|attempt| !attempt.pending_spawns().is_empty())
    }

    /// The job as one whose spawns wait for cores. `None` unless it is placed.
    pub fn as_spawning(&self, context: &Context) -> Option<SpawningJob<'_>> {
        let attempt = self.phase.attempt()?;
        let (worlds, ranks) = attempt.world_totals();
        Some(SpawningJob {
            id: self.id,
            spec: &self.spec,
            owner: &self.owner,
            pending: attempt.pending_spawns(),
            lost_nodes: attempt.lost_nodes().collect(),
            worlds,
            ranks,
            is_ending: self.outcome.stop().is_some() || attempt.ranks_gone_at().is_some(),
            awaits_nodes: context.join_limit(&self.spec).is_some(),
        })
    }

    /// The job as one that a provider may have to bring agents for.
    pub fn as_lacking(&self) -> LackingJob<'_> {
        let lack = match &self.phase {
            Phase::Queued(_) if self.outcome.verdict().is_none() => Lack::FirstWorld,
            Phase::Placed(_)
                if self.is_growing() || (self.as_growing().is_some() && !self.is_spawning()) =>
            {
                Lack::MoreNodes
            }
            Phase::Placed(attempt) if self.outcome.stop().is_none() => {
                Lack::SpawnedRanks(attempt.ranks_to_spawn())
            }
            _ => Lack::Nothing,
        };
        LackingJob { spec: &self.spec, owner: &self.owner, lack }
    }

    /// Takes in whether the job could ever fit. If it could not and may not wait for more nodes, it is
    /// refused.
    pub fn set_prospect(&mut self, prospect: Prospect, context: &Context) {
        let end = self.gathering_end(context).filter(|_| matches!(prospect, Prospect::Fits));
        if let Phase::Queued(waiting) = &mut self.phase {
            waiting.gathers_until = end;
        }
        match prospect {
            Prospect::Fits => self.set_obstacle(Obstacle::EarlierJobs),
            Prospect::NeverFits(shortfall) if context.join_limit(&self.spec).is_some() => {
                self.set_obstacle(Obstacle::MissingNodes(shortfall));
            }
            Prospect::NeverFits(shortfall) => {
                let which = match self.outcome.attempt() {
                    1 => "the job".to_owned(),
                    attempt => format!("attempt {attempt}"),
                };
                let remedy = if context.nodes.has_roster() {
                    "ask for less, or for a larger allocation".to_owned()
                } else if self.spec.layout().hosts.is_empty() {
                    format!("ask for less, or {}", context.settings.policy.more_nodes_hint)
                } else {
                    "`mpictl nodes` lists the nodes".to_owned()
                };
                self.give_up(format!("{which} can never fit: it {shortfall}; {remedy}"));
            }
        }
    }

    /// What the job waits for, while it is queued.
    pub fn obstacle(&self) -> Option<&Obstacle> {
        if let Phase::Queued(waiting) = &self.phase { Some(&waiting.obstacle) } else { None }
    }

    /// Takes in a request from a rank. A spawn then waits for the scheduler.
    pub fn hear_request(&mut self, share: u32, request: pb::Request, context: &mut Context) {
        let Some(attempt) = self.phase.attempt_mut() else { return };
        let Some((request, spawn)) = attempt.request(share, request) else { return };
        attempt.make_room_for_spawn(Resources::of_rank(&self.spec), &mut context.nodes);
        let give_up_at = context.now + context.join_limit(&self.spec).unwrap_or(SPAWN_TIMEOUT);
        let pending = PendingSpawn { request, spawn, give_up_at };
        match pending.check(&self.spec).and_then(|()| attempt.queue_spawn(pending, &self.spec)) {
            Ok(()) => context.queue.add_spawning(self.id),
            Err(cause) => self.refuse_spawn(request, &cause),
        }
    }

    /// Starts a spawned world on the nodes that the scheduler chose.
    pub fn spawn(&mut self, request: RequestId, runs: Vec<SpawnRun>, context: &mut Context) {
        let lease = self.lease(context.settings);
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.spawn(self.id, request, runs, lease, &mut context.nodes);
            self.announce_nodes(context);
        }
    }

    /// Fails a spawn. MPI libraries drop the cause, so the user is told it as well.
    pub fn refuse_spawn(&mut self, request: RequestId, cause: &str) {
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.refuse_spawn(request, cause);
            self.notice(&format!("MPI_Comm_spawn failed: {cause}"));
        }
    }

    pub fn set_obstacle(&mut self, obstacle: Obstacle) {
        if let Phase::Queued(waiting) = &mut self.phase {
            waiting.obstacle = obstacle;
        }
    }
}

//! Decides when an elastic job starts below its largest size, and when it may be stopped to grow.

use std::time::Duration;

use super::{Advance, Job};
use crate::cluster::failure::Fault;
use crate::cluster::scheduler::GrowingJob;
use crate::cluster::{Context, Time};

/// How long after the last agent has joined an elastic job waits for a provider to bring more.
const GATHER_TIMEOUT: Duration = Duration::from_secs(10);

/// How far the present attempt is from its `--grow-after`.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    #[default]
    NotRunning,
    DueAt(Time),
    /// `is_ready` is whether the job could be stopped now, as the scheduler last saw it.
    Due {
        is_ready: bool,
    },
}

impl Job {
    /// Whether the attempt has run long enough to grow, or is being stopped for that.
    pub fn seeks_growth(&self) -> bool {
        self.is_growing()
            || (matches!(self.growth, Growth::Due { .. }) && self.outcome.may_grow(&self.spec))
    }

    /// Whether the attempt is being stopped for a larger one.
    pub fn is_growing(&self) -> bool {
        self.outcome.is_growing()
    }

    /// The job as one that could be stopped now to grow. `None` if this is no time for that.
    pub fn as_growing(&self) -> Option<GrowingJob<'_>> {
        let attempt = self.phase.attempt().filter(|attempt| attempt.is_in_mid_run())?;
        let is_ready = self.seeks_growth() && !self.is_growing() && !self.client.is_suspended();
        let (id, spec, owner, avoided) = (self.id, &self.spec, &self.owner, &self.avoided_nodes);
        is_ready.then(|| GrowingJob {
            id,
            spec,
            owner,
            avoided,
            holdings: attempt.holdings().collect(),
        })
    }

    /// Stops the attempt, since it could have this many nodes.
    pub fn grow(&mut self, possible: u32) {
        let nodes = self.phase.attempt().map_or(0, |attempt| attempt.holdings().count() as u32);
        self.judge(Fault::TooSmall { nodes, possible });
    }

    /// Has the scheduler look at the job again if it has become able or unable to grow.
    pub(super) fn note_readiness(&mut self, context: &mut Context) -> Advance {
        let Growth::Due { is_ready: was_ready } = self.growth else { return Advance::Done };
        let is_ready = self.as_growing().is_some();
        if is_ready == was_ready {
            return Advance::Done;
        }
        self.growth = Growth::Due { is_ready };
        context.queue.add_growing(self.id);
        Advance::Again
    }

    /// Starts the clock of `--grow-after` once the attempt runs.
    pub(super) fn note_running(&mut self, now: Time) {
        if let (Growth::NotRunning, Some(after)) = (self.growth, self.spec.grow_after()) {
            self.growth = Growth::DueAt(now + after);
        }
    }

    /// Until when a job that now fits waits for further nodes. Only a provider's first agents are waited
    /// for: after a loss, a job begins again on those that remain.
    pub(super) fn gathering_end(&self, context: &Context) -> Option<Time> {
        let more_may_come = context.settings.policy.has_provider && !context.nodes.has_roster();
        let is_first = self.spec.node_range().is_some() && self.started_at.is_none();
        (more_may_come && is_first).then(|| context.now + GATHER_TIMEOUT)
    }
}

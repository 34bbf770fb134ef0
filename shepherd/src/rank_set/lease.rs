//! Tracks how long the ranks may live without word from the coordinator or the agent.

use std::time::Duration;

use mpictl_common::units::show_duration;
use mpictl_proto::v1 as pb;

#[derive(Debug)]
pub(super) struct Lease {
    coordinator: Term,
    agent: Term,
    /// The coordinator is suspended whenever the ranks are.
    coordinator_suspends: bool,
    /// Whether the last Suspend order stopped the job.
    suspended: bool,
    /// Whether no rank can run, because all are stopped or dead.
    ranks_idle: bool,
}

#[derive(Debug)]
struct Term {
    start: Duration,
    length: Duration,
}

impl Term {
    fn end(&self) -> Duration {
        self.start.saturating_add(self.length)
    }
}

impl Lease {
    pub fn new(terms: pb::Lease, beat: pb::Beat, now: Duration) -> Self {
        let ms = Duration::from_millis;
        Self {
            coordinator: Term { start: ms(beat.renewed_at_ms), length: ms(terms.coordinator_ms) },
            agent: Term { start: now, length: ms(terms.agent_ms) },
            coordinator_suspends: terms.coordinator_suspends,
            suspended: false,
            ranks_idle: false,
        }
    }

    /// Renews the agent's half of the lease.
    pub fn heard_agent(&mut self, now: Duration) {
        self.agent.start = now;
    }

    /// Whether a dead agent might come back. Those of a cluster for one job keep no state.
    pub fn awaits_agent(&self) -> bool {
        !self.coordinator_suspends
    }

    pub fn suspend(&mut self, suspended: bool) {
        self.suspended = suspended;
    }

    pub fn set_ranks_idle(&mut self, idle: bool) {
        self.ranks_idle = idle;
    }

    /// Returns the coordinator's half, unless it is paused with the ranks. A pause does not make it
    /// longer: the ranks go on only if the coordinator has renewed it by then.
    fn coordinator_term(&self) -> Option<&Term> {
        let paused = self.coordinator_suspends && self.suspended && self.ranks_idle;
        (!paused).then_some(&self.coordinator)
    }

    /// Renews the coordinator's half of the lease. A restarted agent knows of no renewal yet, so an
    /// older time shortens nothing.
    pub fn renew(&mut self, beat: pb::Beat) {
        let renewed_at = Duration::from_millis(beat.renewed_at_ms);
        self.coordinator.start = self.coordinator.start.max(renewed_at);
    }

    pub fn end(&self) -> Duration {
        self.coordinator_term().map_or(Duration::MAX, Term::end).min(self.agent.end())
    }

    /// Says why the lease has run out. `None` while it holds.
    pub fn expiry(&self, now: Duration) -> Option<String> {
        [
            (Some(&self.agent), "its agent was silent"),
            (self.coordinator_term(), "it could not reach the coordinator"),
        ]
        .into_iter()
        .filter_map(|(term, cause)| Some((term?, cause)))
        .find(|(term, _)| term.end() <= now)
        .map(|(term, cause)| format!("{cause} for {}", show_duration(term.length)))
    }
}

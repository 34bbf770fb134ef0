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
    paused: bool,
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
            paused: false,
        }
    }

    /// Renews the agent's half of the lease. While the lease is paused, it renews both halves.
    pub fn heard_agent(&mut self, now: Duration) {
        self.agent.start = now;
        if self.paused {
            self.coordinator.start = now;
        }
    }

    /// Whether a dead agent might come back. Those of a cluster for one job keep no state.
    pub fn awaits_agent(&self) -> bool {
        !self.coordinator_suspends
    }

    pub fn suspend(&mut self, suspended: bool) {
        self.paused = suspended && self.coordinator_suspends;
    }

    /// Renews the coordinator's half of the lease. A restarted agent knows of no renewal yet, so an
    /// older time shortens nothing.
    pub fn renew(&mut self, beat: pb::Beat) {
        let renewed_at = Duration::from_millis(beat.renewed_at_ms);
        self.coordinator.start = self.coordinator.start.max(renewed_at);
    }

    pub fn end(&self) -> Duration {
        self.coordinator.end().min(self.agent.end())
    }

    /// Says why the lease has run out. `None` while it holds.
    pub fn expiry(&self, now: Duration) -> Option<String> {
        [
            (&self.agent, "its agent was silent"),
            (&self.coordinator, "it could not reach the coordinator"),
        ]
        .into_iter()
        .find(|(term, _)| term.end() <= now)
        .map(|(term, cause)| format!("{cause} for {}", show_duration(term.length)))
    }
}

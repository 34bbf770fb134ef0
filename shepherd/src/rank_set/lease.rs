//! Tracks how long the ranks may live without word from the coordinator or the agent.
//!
//! A batch system suspends a job without warning, on some hosts or on all. So while the agent says
//! that the coordinator is there, two rules change. The end of the coordinator's half only holds the
//! ranks stopped. And the agent's half does not count the time in which the shepherd itself was stopped.

use std::time::Duration;

use mpictl_common::units::show_duration;
use mpictl_proto::v1 as pb;

/// How often the shepherd looks at the clock within the agent's half, to notice that it was stopped.
const CLOCK_CHECKS: u32 = 10;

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
    /// Whether the last beat said that the coordinator is there.
    coordinator_is_there: bool,
    /// When the shepherd was last known to run.
    awake_at: Duration,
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
            coordinator_is_there: beat.coordinator_is_there,
            awake_at: now,
        }
    }

    /// Notes that the shepherd runs. If it is later than it meant to be, it was stopped, and the agent
    /// may have been stopped with it.
    pub fn note_awake(&mut self, now: Duration) {
        if self.coordinator_is_there {
            self.agent.start += now.saturating_sub(self.next_clock_check());
        }
        self.awake_at = now;
    }

    fn next_clock_check(&self) -> Duration {
        self.awake_at + self.agent.length / CLOCK_CHECKS
    }

    /// Whether the ranks must stay stopped until the coordinator renews the lease.
    pub fn holds_ranks(&self, now: Duration) -> bool {
        self.coordinator_is_there && self.coordinator.end() <= now
    }

    /// Whether the job may be suspended at any time, shepherd included.
    pub fn allows_suspension(&self) -> bool {
        self.coordinator_is_there
    }

    /// When the lease must next be looked at.
    pub fn deadline(&self) -> Duration {
        if !self.coordinator_is_there {
            return self.end();
        }
        let hold_at = Some(self.coordinator.end()).filter(|at| *at > self.awake_at);
        self.end().min(self.next_clock_check()).min(hold_at.unwrap_or(Duration::MAX))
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
        (!paused && !self.coordinator_is_there).then_some(&self.coordinator)
    }

    /// Renews the coordinator's half of the lease. A restarted agent knows of no renewal yet, so an
    /// older time shortens nothing.
    pub fn renew(&mut self, beat: pb::Beat) {
        let renewed_at = Duration::from_millis(beat.renewed_at_ms);
        self.coordinator.start = self.coordinator.start.max(renewed_at);
        self.coordinator_is_there = beat.coordinator_is_there;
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

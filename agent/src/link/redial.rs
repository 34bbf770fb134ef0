//! Paces an agent's tries at reaching its coordinator, and decides when to give up.

use std::time::{Duration, Instant};

use mpictl_common::backoff::Backoff;
use mpictl_common::transport::DialError;

use crate::AgentError;

/// Tracks one outage of the coordinator. It logs a cause only when it differs from the last.
pub struct Redial {
    backoff: Backoff,
    last_cause: String,
    since: Instant,
    limit: Option<Duration>,
}

impl Redial {
    /// Starts to track an outage that begins now. Without a limit, the agent never gives up.
    pub fn new(limit: Option<Duration>) -> Self {
        Self {
            backoff: Backoff::default(),
            last_cause: String::new(),
            since: Instant::now(),
            limit,
        }
    }

    /// Stops the outage so far from counting towards the limit.
    pub fn restart_clock(&mut self) {
        self.since = Instant::now();
    }

    /// Waits after a failed try, for at most `cap`. Fails if the coordinator refused us for good, or if the
    /// outage has passed its limit.
    pub async fn wait_after(&mut self, error: DialError, cap: Duration) -> Result<(), AgentError> {
        if matches!(error, DialError::Refused { .. }) && !error.may_pass() {
            return Err(AgentError::Refused(error));
        }
        if let Some(limit) = self.limit.filter(|limit| self.since.elapsed() >= *limit) {
            return Err(AgentError::GaveUp(limit, error));
        }
        let cause = error.to_string();
        if cause != self.last_cause {
            tracing::warn!("{cause} (trying again)");
            self.last_cause = cause;
        }
        self.backoff.pause(cap).await;
        Ok(())
    }
}

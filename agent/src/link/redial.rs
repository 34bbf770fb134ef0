//! What an agent does between tries at reaching its coordinator.

use std::time::{Duration, Instant};

use mpictl_common::backoff::Backoff;
use mpictl_common::transport::DialError;

use crate::AgentError;

/// One outage of the coordinator, in which each cause is logged once.
pub struct Redial {
    backoff: Backoff,
    last_cause: String,
    since: Instant,
    limit: Option<Duration>,
}

impl Redial {
    /// An outage that begins now. Without a limit it is waited out however long it lasts.
    pub fn new(limit: Option<Duration>) -> Self {
        Self {
            backoff: Backoff::default(),
            last_cause: String::new(),
            since: Instant::now(),
            limit,
        }
    }

    /// The outage so far does not count towards the limit.
    pub fn restart_clock(&mut self) {
        self.since = Instant::now();
    }

    /// Returns when it is time to try again, or fails if no try can succeed.
    pub async fn wait_after(&mut self, error: DialError, cap: Duration) -> Result<(), AgentError> {
        if let DialError::Refused { .. } = error {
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

//! What an agent does between tries at reaching its coordinator.

use std::time::Duration;

use mpictl_common::backoff::Backoff;
use mpictl_common::transport::DialError;

use crate::AgentError;

/// One outage of the coordinator, in which each cause is logged once.
#[derive(Default)]
pub struct Redial {
    backoff: Backoff,
    last_cause: String,
}

impl Redial {
    /// Returns when it is time to try again, or fails if no try can succeed.
    pub async fn after(&mut self, error: DialError, cap: Duration) -> Result<(), AgentError> {
        if let DialError::Refused { .. } = error {
            return Err(AgentError::Refused(error));
        }
        let cause = error.to_string();
        if cause != self.last_cause {
            tracing::warn!("{cause} (trying again until it works)");
            self.last_cause = cause;
        }
        self.backoff.pause(cap).await;
        Ok(())
    }
}

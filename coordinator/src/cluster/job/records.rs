//! Stores a live job, and takes it up again. Only decisions are stored. The states of shares and
//! ranks come back from the shepherds.

use mpictl_common::ids::NameError;
use mpictl_common::signal::SignalError;
use mpictl_common::spec::SpecError;
use mpictl_proto::v1 as pb;

use super::client::ClientState;
use super::saving::Saving;
use super::{Job, Phase, Shown, Waiting};
use crate::cluster::Time;
use crate::cluster::attempt::Attempt;
use crate::cluster::failure::Outcome;
use crate::cluster::queue::Arrival;

/// A stored record that this version would not have written.
#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error(transparent)]
    Signal(#[from] SignalError),
}

impl Job {
    pub(super) fn stored(&self) -> pb::StoredJob {
        let mut stored = pb::StoredJob {
            id: self.id.to_string(),
            user: self.owner.to_string(),
            request_id: self.request_id.clone(),
            spec: Some(self.spec.message().clone()),
            submitted_at_ms: self.submitted_at.0,
            started_at_ms: self.started_at.map(|time| time.0),
            since_ms: self.since.0,
            suspended: self.client.is_suspended(),
            notices: self.notices.clone(),
            ..Default::default()
        };
        self.outcome.write_to(&mut stored);
        match &self.phase {
            Phase::Queued(waiting) => stored.fenced = waiting.fenced,
            Phase::Placed(attempt) => attempt.write_to(&mut stored),
            Phase::Ended(_) => {}
        }
        stored
    }

    pub fn restore(
        mut stored: pb::StoredJob,
        arrival: Arrival,
        now: Time,
    ) -> Result<Self, RestoreError> {
        let outcome = Outcome::restore(&stored)?;
        let (phase, since) = match Attempt::restore(&mut stored)? {
            // The time that no coordinator ran must not count against the job's start.
            Some(attempt) => (Phase::Placed(attempt.into()), now),
            None => {
                let waiting = Waiting { fenced: stored.fenced, ..Waiting::default() };
                (Phase::Queued(waiting), Time(stored.since_ms))
            }
        };
        let (id, owner) = (stored.id.parse()?, stored.user.parse()?);
        let spec = stored.spec.unwrap_or_default().try_into()?;
        let mut job = Self {
            submitted_at: Time(stored.submitted_at_ms),
            started_at: stored.started_at_ms.map(Time),
            phase,
            since,
            shown: if outcome.ended_at().is_some() { Shown::Verdict } else { Shown::Nothing },
            outcome,
            client: ClientState::new(stored.suspended, now),
            notices: stored.notices,
            ..Self::new(id, owner, stored.request_id, spec, arrival, now)
        };
        job.saving = Saving::stored(job.revision());
        Ok(job)
    }
}

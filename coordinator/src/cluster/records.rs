//! A live job as it is stored, and as it is taken up again. Only decisions are stored: the states of
//! shares and ranks come back from the shepherds.

use mpictl_common::ids::NameError;
use mpictl_common::signal::{Signal, SignalError};
use mpictl_common::spec::SpecError;
use mpictl_proto::v1 as pb;

use super::Time;
use super::attempt::{Attempt, Share};
use super::job::{Client, Job, Phase, Saving, Stop, Waiting};
use super::placement::Resources;
use super::requests::Asker;
use super::world::{Spawned, World};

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
    pub fn stored(&self) -> pb::StoredJob {
        let mut stored = pb::StoredJob {
            id: self.id.to_string(),
            user: self.owner.to_string(),
            request_id: self.request_id.clone(),
            spec: Some(self.spec.message().clone()),
            submitted_at_ms: self.submitted_at.0,
            started_at_ms: self.started_at.map(|time| time.0),
            ended_at_ms: self.ended_at.map(|time| time.0),
            attempt: self.attempt,
            since_ms: self.since.0,
            verdict: self.verdict.clone(),
            stop_signal: self.stop.map(|stop| stop.signal.number()),
            stop_now: self.stop.is_some_and(|stop| stop.now),
            last_attempt: self.last_attempt,
            suspended: self.client.suspended,
            notices: self.notices.clone(),
            ..Default::default()
        };
        match &self.phase {
            Phase::Queued(waiting) => stored.fenced = waiting.fenced,
            Phase::Placed(attempt) => {
                stored.plan = attempt.worlds.first().map(|world| world.plan.clone());
                stored.shares = attempt.shares.iter().map(Share::stored).collect();
                stored.fenced = attempt.fence.is_some();
                stored.running = attempt.has_run;
                stored.spawned = attempt
                    .worlds
                    .iter()
                    .filter_map(|world| world.spawned.as_ref())
                    .map(Spawned::stored)
                    .collect();
                stored.names = attempt.requests.names.values().cloned().collect();
                stored.answers = attempt.requests.stored_answers();
            }
            Phase::Ended { .. } => {}
        }
        stored
    }

    pub fn restore(stored: pb::StoredJob, arrival: u64, now: Time) -> Result<Self, RestoreError> {
        let phase = match stored.plan {
            None => Phase::Queued(Waiting { fenced: stored.fenced, ..Waiting::default() }),
            Some(plan) => {
                let shares =
                    stored.shares.into_iter().map(Share::restore).collect::<Result<_, _>>()?;
                let mut attempt = Attempt::new(shares, plan);
                attempt.has_run = stored.running;
                for spawned in stored.spawned.into_iter().map(Spawned::restore) {
                    attempt.requests.open.extend(spawned.asker);
                    attempt.add_world(World::new(
                        spawned.message.plan.clone().unwrap_or_default(),
                        Some(spawned),
                    ));
                }
                attempt.requests.names =
                    stored.names.into_iter().map(|name| (name.key.clone(), name)).collect();
                attempt.requests.answers = stored.answers.into_iter().map(Asker::restore).collect();
                for number in 0..attempt.shares.len() as u32 {
                    if attempt.share_mut(number).is_some_and(|share| share.lost) {
                        attempt.cut_short(number);
                    }
                }
                Phase::Placed(attempt.into())
            }
        };
        let spec = stored.spec.unwrap_or_default().try_into()?;
        let stop_signal = stored.stop_signal.map(Signal::try_from).transpose()?;
        Ok(Self {
            submitted_at: Time(stored.submitted_at_ms),
            started_at: stored.started_at_ms.map(Time),
            ended_at: stored.ended_at_ms.map(Time),
            announced: stored.ended_at_ms.is_some(),
            attempt: stored.attempt,
            // The time that no coordinator ran must not count against the job's start.
            since: if matches!(phase, Phase::Placed(_)) { now } else { Time(stored.since_ms) },
            phase,
            verdict: stored.verdict,
            stop: stop_signal.map(|signal| Stop { signal, now: stored.stop_now }),
            last_attempt: stored.last_attempt,
            client: Client {
                heard: now,
                suspended: stored.suspended,
                excused: stored.suspended,
                gone: false,
            },
            notices: stored.notices,
            saving: Saving { ever: true, ..Saving::default() },
            ..Self::new(
                stored.id.parse()?,
                stored.user.parse()?,
                stored.request_id,
                spec,
                arrival,
                now,
            )
        })
    }
}

impl Share {
    fn stored(&self) -> pb::StoredShare {
        pb::StoredShare {
            node: self.node.to_string(),
            incarnation: self.incarnation.clone(),
            cores: self.booking.cores as u32,
            memory_bytes: self.booking.memory,
            gpus: self.booking.gpus as u32,
            lost: self.lost,
        }
    }

    fn restore(stored: pb::StoredShare) -> Result<Self, NameError> {
        let booking = Resources {
            cores: stored.cores.into(),
            memory: stored.memory_bytes,
            gpus: stored.gpus.into(),
        };
        Ok(Self {
            lost: stored.lost,
            assigned: true,
            ..Self::new(stored.node.parse()?, stored.incarnation, booking)
        })
    }
}

impl Spawned {
    fn stored(&self) -> pb::StoredWorld {
        let booking = |&(share, booking): &(u32, Resources)| pb::StoredBooking {
            share,
            cores: booking.cores as u32,
            memory_bytes: booking.memory,
            gpus: booking.gpus as u32,
        };
        pb::StoredWorld {
            world: Some(self.message.clone()),
            bookings: self.bookings.iter().map(booking).collect(),
            awaited: self.asker.map(|asker| asker.stored(None)),
        }
    }

    fn restore(stored: pb::StoredWorld) -> Self {
        let booking = |stored: pb::StoredBooking| {
            (
                stored.share,
                Resources {
                    cores: stored.cores.into(),
                    memory: stored.memory_bytes,
                    gpus: stored.gpus.into(),
                },
            )
        };
        Self {
            message: stored.world.unwrap_or_default(),
            bookings: stored.bookings.into_iter().map(booking).collect(),
            asker: stored.awaited.map(|awaited| Asker::restore(awaited).0),
        }
    }
}

//! Bounds the connections that have not shown who they are, without letting stalled ones keep
//! others out: when every seat is taken, a newcomer displaces the oldest that has had its time.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{AcquireError, Notify, OwnedSemaphorePermit, Semaphore};

#[derive(Clone)]
pub struct Lobby {
    seats: Arc<Semaphore>,
    /// Wakes its waiters in order, so the oldest goes first.
    crowded: Arc<Notify>,
    /// Nobody is displaced sooner, so that a crowd of real agents waits its turn instead.
    grace: Duration,
    /// Nobody stays longer.
    life: Duration,
}

pub struct Seat {
    lobby: Lobby,
    _permit: OwnedSemaphorePermit,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Evicted {
    #[error("it made way for a newer connection")]
    Displaced,
    #[error("it stayed too long without a certificate")]
    Overstayed,
}

impl Lobby {
    pub fn new(seats: usize, grace: Duration, life: Duration) -> Self {
        Self { seats: Arc::new(Semaphore::new(seats)), crowded: Arc::default(), grace, life }
    }

    pub async fn enter(&self) -> Result<Seat, AcquireError> {
        // Requests for room merge while nobody has had their time, so they are repeated.
        let insist = async {
            loop {
                if self.seats.available_permits() == 0 {
                    self.make_room();
                }
                tokio::time::sleep(self.grace).await;
            }
        };
        tokio::select! {
            biased;
            permit = self.seats.clone().acquire_owned() => Ok(Seat { _permit: permit?, lobby: self.clone() }),
            never = insist => never,
        }
    }

    /// Displaces one occupant, now or as soon as one has had its time.
    pub fn make_room(&self) {
        self.crowded.notify_one();
    }
}

impl Seat {
    /// Holds the seat while `work` runs, and drops `work` on eviction.
    pub async fn during<T>(self, work: impl Future<Output = T>) -> Result<T, Evicted> {
        let displaced = async {
            tokio::time::sleep(self.lobby.grace).await;
            self.lobby.crowded.notified().await;
        };
        tokio::select! {
            biased;
            done = tokio::time::timeout(self.lobby.life, work) => done.map_err(|_| Evicted::Overstayed),
            () = displaced => Err(Evicted::Displaced),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn a_newcomer_displaces_a_stalled_occupant() {
        let lobby = Lobby::new(1, Duration::ZERO, HOUR);
        let stalled = tokio::spawn(lobby.enter().await.unwrap().during(pending::<()>()));
        assert_eq!(lobby.enter().await.unwrap().during(async { 7 }).await, Ok(7));
        assert_eq!(stalled.await.unwrap(), Err(Evicted::Displaced));
    }

    #[tokio::test]
    async fn within_its_grace_an_occupant_leaves_only_when_its_life_ends() {
        let lobby = Lobby::new(1, HOUR, Duration::from_millis(5));
        let stalled = tokio::spawn(lobby.enter().await.unwrap().during(pending::<()>()));
        lobby.enter().await.unwrap();
        assert_eq!(stalled.await.unwrap(), Err(Evicted::Overstayed));
    }
}

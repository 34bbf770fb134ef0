//! Limits the number of connections that have not shown who they are.
//!
//! Stalled connections must not keep others out. So when every slot is taken, a new connection
//! displaces the oldest one whose grace period is over.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{AcquireError, Notify, OwnedSemaphorePermit, Semaphore};

/// A fixed number of slots for connections. Clones share the slots.
#[derive(Clone)]
pub struct ConnectionLimit {
    slots: Arc<Semaphore>,
    /// Asks one connection to leave. It wakes its waiters in order, so the oldest goes first.
    eviction_requests: Arc<Notify>,
    /// No connection is displaced sooner than this, so that many real agents wait their turn
    /// instead.
    grace: Duration,
    /// No connection keeps its slot for longer than this.
    lifetime: Duration,
}

/// One connection's place within the limit. Dropping it frees the place.
pub struct Slot {
    limit: ConnectionLimit,
    _permit: OwnedSemaphorePermit,
}

/// Why a connection lost its slot.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Evicted {
    #[error("it made way for a newer connection")]
    Displaced,
    #[error("it stayed too long without a certificate")]
    TimedOut,
}

impl ConnectionLimit {
    pub fn new(slots: usize, grace: Duration, lifetime: Duration) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(slots)),
            eviction_requests: Arc::default(),
            grace,
            lifetime,
        }
    }

    /// Waits for a free slot, and displaces an old connection if there is none.
    pub async fn acquire(&self) -> Result<Slot, AcquireError> {
        // Requests merge into one while every connection is within its grace, so they are repeated.
        let keep_evicting = async {
            loop {
                if self.slots.available_permits() == 0 {
                    self.evict_one();
                }
                tokio::time::sleep(self.grace).await;
            }
        };
        tokio::select! {
            biased;
            permit = self.slots.clone().acquire_owned() => Ok(Slot { _permit: permit?, limit: self.clone() }),
            never = keep_evicting => never,
        }
    }

    /// Displaces one connection, now or as soon as one is past its grace period.
    pub fn evict_one(&self) {
        self.eviction_requests.notify_one();
    }
}

impl Slot {
    /// Holds the slot while `work` runs, and drops `work` on eviction.
    pub async fn hold_while<T>(self, work: impl Future<Output = T>) -> Result<T, Evicted> {
        let displaced = async {
            tokio::time::sleep(self.limit.grace).await;
            self.limit.eviction_requests.notified().await;
        };
        tokio::select! {
            biased;
            done = tokio::time::timeout(self.limit.lifetime, work) => done.map_err(|_| Evicted::TimedOut),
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
    async fn a_new_connection_displaces_a_stalled_one() {
        let limit = ConnectionLimit::new(1, Duration::ZERO, HOUR);
        let stalled = tokio::spawn(limit.acquire().await.unwrap().hold_while(pending::<()>()));
        assert_eq!(limit.acquire().await.unwrap().hold_while(async { 7 }).await, Ok(7));
        assert_eq!(stalled.await.unwrap(), Err(Evicted::Displaced));
    }

    #[tokio::test]
    async fn within_its_grace_a_connection_is_closed_only_when_its_lifetime_ends() {
        let limit = ConnectionLimit::new(1, HOUR, Duration::from_millis(5));
        let stalled = tokio::spawn(limit.acquire().await.unwrap().hold_while(pending::<()>()));
        limit.acquire().await.unwrap();
        assert_eq!(stalled.await.unwrap(), Err(Evicted::TimedOut));
    }
}

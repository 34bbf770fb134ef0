//! The agent's own copy of a share's lease. The shepherd enforces the lease, and this copy tells the
//! agent from when a shepherd that does not answer must be killed.

use std::time::Duration;

use mpictl_proto::v1 as pb;
use mpictl_shepherd::frame::boot_clock_ms;
use tokio::sync::watch;
use tokio::time::timeout;

use super::supervisor::ShareSupervisor;

/// The length of a lease that was not recorded, in heartbeats. No lease is shorter, unless the node
/// timeout is under a second.
const SHORTEST_LEASE_HEARTBEATS: u32 = 10;
/// The heartbeat that is assumed for such a lease until a coordinator gives one. It is the default.
const ASSUMED_HEARTBEAT: Duration = Duration::from_millis(3750);

/// What the agent knows of a share's lease when it begins to supervise the share.
#[derive(Debug, Clone, Copy)]
pub enum LeaseTerms {
    /// The share has no lease.
    None,
    /// The terms, and the time on the boot clock of the last renewal.
    Known(pb::Lease, u64),
    /// The share was recorded by an agent that kept no terms.
    Unrecorded,
}

/// The coordinator's half of one share's lease.
pub struct ShareLease<'a> {
    share: &'a ShareSupervisor,
    terms: LeaseTerms,
    renewed_at_ms: u64,
    renewals: watch::Receiver<u64>,
}

impl<'a> ShareLease<'a> {
    pub fn new(share: &'a ShareSupervisor, terms: LeaseTerms) -> Self {
        let renewed_at_ms = match terms {
            LeaseTerms::Known(_, renewed_at_ms) => renewed_at_ms,
            LeaseTerms::None | LeaseTerms::Unrecorded => boot_clock_ms(),
        };
        Self { share, terms, renewed_at_ms, renewals: share.link_watch.renewed_at_ms.subscribe() }
    }

    /// Whether the coordinator stops together with the ranks, so that its silence is then expected.
    pub fn pauses_with_ranks(&self) -> bool {
        matches!(self.terms, LeaseTerms::Known(terms, _) if terms.coordinator_suspends)
    }

    /// Whether the lease's length is only assumed, and may really be far longer.
    pub fn is_assumed(&self) -> bool {
        matches!(self.terms, LeaseTerms::Unrecorded)
    }

    pub fn has_run_out(&mut self) -> bool {
        self.time_left().is_zero()
    }

    /// Waits until the lease has run out.
    pub async fn run_out(&mut self) {
        while let left = self.time_left()
            && !left.is_zero()
        {
            // The wait for a change cannot fail, since the share holds a sender.
            let _ = timeout(left, self.renewals.changed()).await;
        }
    }

    /// Takes in the latest renewal, and returns how long the lease has left.
    fn time_left(&mut self) -> Duration {
        let latest = *self.renewals.borrow_and_update();
        // A new link renews only the shares that the coordinator still wants.
        if !self.share.mailbox.is_released() {
            self.renewed_at_ms = self.renewed_at_ms.max(latest);
            if let Some(store) = &self.share.context.store {
                store.renewal.save(latest);
            }
        }
        // The shepherd may be suspended with its job, and must not be killed for its silence.
        if *self.share.link_watch.coordinator_is_there.borrow() {
            return Duration::MAX;
        }
        let length = match self.terms {
            LeaseTerms::None => return Duration::MAX,
            LeaseTerms::Known(terms, _) => Duration::from_millis(terms.coordinator_ms),
            LeaseTerms::Unrecorded => {
                let heartbeat = self.share.link_watch.heartbeat.borrow();
                heartbeat.unwrap_or(ASSUMED_HEARTBEAT) * SHORTEST_LEASE_HEARTBEATS
            }
        };
        let used = boot_clock_ms().saturating_sub(self.renewed_at_ms);
        length.saturating_sub(Duration::from_millis(used))
    }
}

//! Shows on a terminal how far the client has got with files, before the job is submitted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use mpictl_common::units::Size;

use crate::streams::live_line::{self, Waiting};

const INTERVAL: Duration = Duration::from_millis(250);

/// Counts the bytes of a transfer. Clones share the counts, so any thread may add to them.
#[derive(Clone, Default)]
pub struct TransferProgress(Arc<Counts>);

#[derive(Default)]
struct Counts {
    done: AtomicU64,
    total: AtomicU64,
}

impl TransferProgress {
    pub fn set_total(&self, bytes: u64) {
        self.0.total.store(bytes, Relaxed);
    }

    pub fn add(&self, bytes: u64) {
        self.0.done.fetch_add(bytes, Relaxed);
    }

    /// Counts from zero again, for a transfer that starts over.
    pub fn restart(&self) {
        self.0.done.store(0, Relaxed);
    }

    pub fn done(&self) -> u64 {
        self.0.done.load(Relaxed)
    }

    /// Runs `work`, and meanwhile shows `what` with the counts, if there is a terminal to show it on.
    pub async fn show<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        let (mut work, mut shown) = (std::pin::pin!(work), Waiting::default());
        if !live_line::is_possible() {
            return work.await;
        }
        loop {
            if let Ok(outcome) = tokio::time::timeout(INTERVAL, &mut work).await {
                return outcome;
            }
            shown.show(&match self.0.total.load(Relaxed) {
                0 => what.to_owned(),
                total => format!("{what}: {} of {}", Size(self.done()), Size(total)),
            });
        }
    }
}

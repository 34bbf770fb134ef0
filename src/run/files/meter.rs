//! Shows on a terminal how far the client has got with files, before there is a job to attend.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use mpictl_common::units::Size;

use crate::streams::live_line::{self, Waiting};

const INTERVAL: Duration = Duration::from_millis(250);

/// Bytes done, and bytes in all. Clones share them.
#[derive(Clone, Default)]
pub struct Meter(Arc<(AtomicU64, AtomicU64)>);

impl Meter {
    pub fn expect(&self, bytes: u64) {
        self.0.1.store(bytes, Relaxed);
    }

    pub fn add(&self, bytes: u64) {
        self.0.0.fetch_add(bytes, Relaxed);
    }

    /// Takes back what must be done again.
    pub fn undo(&self, bytes: u64) {
        self.0.0.fetch_sub(bytes, Relaxed);
    }

    pub fn done(&self) -> u64 {
        self.0.0.load(Relaxed)
    }

    pub async fn show<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        let (mut work, mut shown) = (std::pin::pin!(work), Waiting::default());
        if !live_line::is_possible() {
            return work.await;
        }
        loop {
            if let Ok(outcome) = tokio::time::timeout(INTERVAL, &mut work).await {
                return outcome;
            }
            shown.show(&match self.0.1.load(Relaxed) {
                0 => what.to_owned(),
                total => format!("{what}: {} of {}", Size(self.done()), Size(total)),
            });
        }
    }
}

//! Turns statuses into tables for people and JSON for scripts. The callers fetch the statuses and
//! print the text.

pub mod job;
pub mod json;
#[cfg(test)]
mod later_releases;
pub mod lists;
pub mod members;
#[cfg(test)]
mod snapshots;
pub mod table;
pub mod usage;

use std::time::{SystemTime, UNIX_EPOCH};

pub use mpictl_common::fold;
use mpictl_common::units::millis;

/// Returns the time in milliseconds since the Unix epoch, as statuses hold it.
pub fn now_ms() -> u64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

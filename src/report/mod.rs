//! Jobs and nodes as scripts and people read them. Nothing here reads or writes.

pub mod job;
pub mod json;
pub mod lists;
pub mod members;
#[cfg(test)]
mod snapshots;
pub mod states;
pub mod table;

use std::time::{SystemTime, UNIX_EPOCH};

pub use mpictl_common::fold;
use mpictl_common::units::millis;

/// The time, in the form that statuses hold it.
pub fn now_ms() -> u64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

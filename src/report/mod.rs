//! Jobs and nodes as scripts and people read them. Nothing here does I/O.

pub mod fold;
pub mod job;
pub mod json;
pub mod lists;
pub mod table;

use std::time::{SystemTime, UNIX_EPOCH};

use mpictl_common::units::millis;

/// The time, in the form that statuses hold it.
pub fn now_ms() -> u64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

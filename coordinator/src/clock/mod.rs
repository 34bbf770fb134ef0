//! The coordinator's sources of time.

mod history;
mod timeline;

use std::time::{Duration, SystemTime};

use mpictl_common::units::millis;
use tokio::time::Instant;

pub use self::history::ClockHistory;
use crate::cluster::Time;

/// Reads the wall clock, in milliseconds since the Unix epoch. It jumps when the system time is set.
pub fn wall_clock_ms() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// Says whether the wall clock is at least `period` away from `then`, in either direction.
pub fn has_moved(then: SystemTime, period: Duration) -> bool {
    then.elapsed().unwrap_or_else(|earlier| earlier.duration()) >= period
}

/// A clock that never jumps. It reads the wall clock once, and then follows the monotonic clock.
#[derive(Clone, Copy)]
pub struct Clock {
    start: Instant,
    start_time: Time,
}

impl Clock {
    pub fn start() -> Self {
        Self { start: Instant::now(), start_time: Time(wall_clock_ms()) }
    }

    pub fn now(self) -> Time {
        self.start_time + self.start.elapsed()
    }

    /// Converts a time of this clock to an instant that tokio can sleep until.
    pub fn instant(self, time: Time) -> Instant {
        self.start + Duration::from_millis(time.0.saturating_sub(self.start_time.0))
    }
}

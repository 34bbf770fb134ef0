//! Records what one clock has read while coordinators ran. It does no I/O.
//!
//! Any one reading may be wrong, but *running time* is not: it is measured on the monotonic clock,
//! and added up over all starts. A timeline relates the two.

use std::time::Duration;

use mpictl_common::units::millis;
use serde::{Deserialize, Serialize};

use crate::cluster::Time;

/// Past this many spans the oldest is forgotten, which can only make things expire later.
const MAX_SPANS: usize = 1000;
/// A clock that is further than this from where it should be has been set.
const STEP_MS: u64 = 2000;

/// The spans of one clock, oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Timeline(Vec<Span>);

/// A stretch of running time in which the clock was not set.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Span {
    start_ms: u64,
    length_ms: u64,
}

impl Span {
    fn end_ms(self) -> u64 {
        self.start_ms.saturating_add(self.length_ms)
    }
}

impl Timeline {
    /// Begins a span at `reading`, as at each start of a coordinator.
    pub fn begin(&mut self, reading: Time) {
        self.0.drain(..self.0.len().saturating_sub(MAX_SPANS - 1));
        self.0.push(Span { start_ms: reading.0, length_ms: 0 });
    }

    /// Adds `elapsed_ms` of running time, after which the clock gave `reading`. If the clock was set
    /// meanwhile, this returns what it would otherwise have read.
    pub fn advance(&mut self, elapsed_ms: u64, reading: Time) -> Option<Time> {
        let last = self.0.last_mut()?;
        last.length_ms += elapsed_ms;
        let expected = last.end_ms();
        (expected.abs_diff(reading.0) > STEP_MS).then(|| {
            self.begin(reading);
            Time(expected)
        })
    }

    pub fn last_reading(&self) -> Option<Time> {
        self.0.last().map(|span| Time(span.end_ms()))
    }

    /// Returns the lowest reading in the last `period` of running time, or `None` if there has not
    /// been that much. Whatever carries an earlier time is surely older than `period`.
    pub fn lowest_in_last(&self, period: Duration) -> Option<Time> {
        let (mut left, mut lowest) = (millis(period), u64::MAX);
        for span in self.0.iter().rev() {
            if span.length_ms >= left {
                return Some(Time(lowest.min(span.end_ms() - left)));
            }
            lowest = lowest.min(span.start_ms);
            left -= span.length_ms;
        }
        None
    }

    /// Converts a reading of an earlier span to what the last span's clock would have read then.
    ///
    /// A gap between spans counts as time that passed only if it is from zero to `longest_gap`. A
    /// span may have lasted `unrecorded` longer than it says. The result is never in the future.
    pub fn correct(&self, reading: Time, longest_gap: Duration, unrecorded: Duration) -> Time {
        let present = self.last_reading().unwrap_or(reading);
        let mut error_ms = 0_i128;
        for pair in self.0.windows(2).rev() {
            let (span, next) = (pair[0], pair[1]);
            let gap = i128::from(next.start_ms) - i128::from(span.end_ms());
            let is_believed = (0..=i128::from(millis(longest_gap + unrecorded))).contains(&gap);
            if !is_believed {
                // It counts as 1 ms, which keeps the readings of the two spans in order.
                error_ms += gap - 1;
            }
            if (Time(span.start_ms)..=Time(span.end_ms()) + unrecorded).contains(&reading) {
                // Without a gap to lie in, a later reading would overtake those of the next span.
                let within = if is_believed { reading.0 } else { reading.0.min(span.end_ms()) };
                let corrected = i128::from(within) + error_ms;
                return Time(corrected.clamp(0, present.0.into()) as u64);
            }
        }
        reading.min(present)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_MS: u64 = 86_400_000;
    const TODAY: u64 = 20_000 * DAY_MS;

    #[test]
    fn no_clock_makes_anything_look_older_than_its_running_time() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut timeline, mut reading, mut running) = (Timeline::default(), TODAY, 0);
            let period = random.u64(1..10 * DAY_MS);
            let mut stamps = Vec::new();
            timeline.begin(Time(reading));
            for _ in 0..100 {
                if random.u8(..4) == 0 {
                    reading = TODAY - 50 * DAY_MS + random.u64(..100 * DAY_MS);
                    timeline.begin(Time(reading));
                }
                let elapsed = random.u64(..DAY_MS);
                (reading, running) = (reading + elapsed, running + elapsed);
                assert_eq!(timeline.advance(elapsed, Time(reading)), None);
                stamps.push((reading, running));
                let cutoff = timeline.lowest_in_last(Duration::from_millis(period));
                assert_eq!(cutoff.is_some(), running >= period, "seed {seed}");
                let mut expired = stamps.iter().filter(|(stamp, _)| Some(Time(*stamp)) < cutoff);
                assert!(expired.all(|(_, made)| running - made >= period), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_step_is_believed_once_it_has_lasted_the_whole_period() {
        let (mut timeline, week) = (Timeline::default(), Duration::from_millis(7 * DAY_MS));
        let day = |number| Time(TODAY + number * DAY_MS);
        timeline.begin(day(0));
        assert_eq!(timeline.advance(10 * DAY_MS, day(50)), Some(day(10)));
        assert_eq!(timeline.lowest_in_last(week), Some(day(3)));
        timeline.advance(6 * DAY_MS, day(56));
        assert_eq!(timeline.lowest_in_last(week), Some(day(9)));
        timeline.advance(2 * DAY_MS, day(58));
        assert_eq!(timeline.lowest_in_last(week), Some(day(51)));
    }

    #[test]
    fn a_stored_time_keeps_its_age_through_wrong_starts() {
        for wrong in [TODAY + 40 * DAY_MS, TODAY - 40 * DAY_MS] {
            let mut timeline = Timeline::default();
            let age = |timeline: &Timeline, stored| {
                let (gap, unrecorded) = (Duration::from_secs(600), Duration::from_secs(60));
                timeline.last_reading().unwrap().0
                    - timeline.correct(Time(stored), gap, unrecorded).0
            };
            timeline.begin(Time(TODAY));
            timeline.advance(9000, Time(TODAY + 9000));
            timeline.begin(Time(TODAY + 10_000));
            assert_eq!(age(&timeline, TODAY + 1000), 9000, "a short outage counts");
            timeline.begin(Time(wrong));
            assert_eq!(age(&timeline, TODAY + 1000), 9001);
            timeline.advance(5000, Time(wrong + 5000));
            timeline.begin(Time(TODAY + 900_000));
            assert_eq!([age(&timeline, TODAY + 1000), age(&timeline, wrong)], [14_002, 5001]);
        }
    }
}

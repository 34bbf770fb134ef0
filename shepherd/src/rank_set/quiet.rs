//! Measures how long a share's ranks have written nothing, for `--stall-timeout`.

use std::time::Duration;

/// The longest time between looks at the clock. A look that comes much later shows that the shepherd was
/// stopped, as by a batch system that suspends the job.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct QuietClock {
    limit: Duration,
    /// How long the ranks have run since one last wrote.
    counted: Duration,
    /// When the clock was last advanced. It is `None` while the clock stands.
    advanced_at: Option<Duration>,
}

impl QuietClock {
    pub fn new(limit: Duration) -> Self {
        Self { limit, counted: Duration::ZERO, advanced_at: None }
    }

    /// Starts the count again.
    pub fn reset(&mut self) {
        (self.counted, self.advanced_at) = (Duration::ZERO, None);
    }

    /// Counts the time up to `now`. The time after that counts only if `ranks_run`.
    pub fn advance(&mut self, now: Duration, ranks_run: bool) {
        let passed = self.advanced_at.map_or(Duration::ZERO, |at| now.saturating_sub(at));
        self.counted += passed.min(CHECK_INTERVAL * 2);
        self.advanced_at = ranks_run.then_some(now);
    }

    pub fn has_run_out(&self) -> bool {
        self.counted >= self.limit
    }

    /// When [`Self::advance`] is next needed.
    pub fn deadline(&self) -> Option<Duration> {
        let left = self.limit.checked_sub(self.counted).filter(|left| !left.is_zero())?;
        Some(self.advanced_at? + left.min(CHECK_INTERVAL))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(5);

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_the_time_that_ranks_have_run_since_they_wrote_counts(
            spans in prop::collection::vec((0..4000u64, any::<bool>(), any::<bool>()), 0..20),
        ) {
            let (mut clock, mut now, mut quiet) = (QuietClock::new(LIMIT), Duration::ZERO, Duration::ZERO);
            for (ms, ranks_run, wrote) in spans {
                if wrote {
                    clock.reset();
                    quiet = Duration::ZERO;
                }
                clock.advance(now, ranks_run);
                let length = Duration::from_millis(ms);
                now += length;
                while let Some(due) = clock.deadline().filter(|due| *due <= now) {
                    clock.advance(due, ranks_run);
                }
                quiet += length * u32::from(ranks_run);
                prop_assert_eq!(clock.has_run_out(), quiet >= LIMIT);
            }
        }
    }

    #[test]
    fn the_time_in_which_the_shepherd_was_stopped_does_not_count() {
        let mut clock = QuietClock::new(LIMIT);
        clock.advance(Duration::ZERO, true);
        clock.advance(LIMIT * 100, true);
        assert!(!clock.has_run_out());
    }
}

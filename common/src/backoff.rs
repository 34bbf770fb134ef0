//! Paces the tries at something that keeps failing.

use std::time::Duration;

/// The longest pause between tries. It is short, so that a coordinator that comes up is soon found.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

/// A series of growing pauses. The first retry is immediate. After it the pauses double, with
/// jitter, so that a cluster's agents do not all come back at the same moment.
#[derive(Default)]
pub struct Backoff {
    ceiling: Duration,
}

impl Backoff {
    /// Waits for the next pause of the series, and for no longer than `cap`.
    pub async fn pause(&mut self, cap: Duration) {
        match self.next(cap) {
            Duration::ZERO => tokio::task::yield_now().await,
            pause => tokio::time::sleep(pause).await,
        }
    }

    fn next(&mut self, cap: Duration) -> Duration {
        let pause = self.ceiling.min(cap).mul_f64(0.5 + fastrand::f64() / 2.0);
        self.ceiling = (self.ceiling * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_from_nothing_to_the_cap() {
        let (mut backoff, cap) = (Backoff::default(), Duration::from_millis(300));
        let pauses: Vec<_> = (0..100).map(|_| backoff.next(cap)).collect();
        assert_eq!(pauses[0], Duration::ZERO);
        assert!(pauses[1] <= SHORTEST_PAUSE);
        assert!(pauses[6..].iter().all(|pause| (cap / 2..=cap).contains(pause)));
    }
}

//! Tells the service manager that started a daemon that it is ready, that it is still alive, and
//! that it is stopping. Without `NOTIFY_SOCKET` nothing is sent.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use sd_notify::NotifyState;

/// How many pings are sent in each watchdog timeout, so that one or two may be late.
const PINGS_PER_TIMEOUT: u32 = 4;

/// Reports "ready" when first polled, and "stopping" when `stop` completes, and then returns. In
/// between it pings the watchdog, but only while `is_healthy` returns true.
pub async fn report_until(stop: impl Future<Output = ()>, is_healthy: impl AsyncFn() -> bool) {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!(%error, "cannot reach the service manager at NOTIFY_SOCKET");
    }
    let timeout = sd_notify::watchdog_enabled().filter(|timeout| !timeout.is_zero());
    // Errors are ignored. If pings are lost, the manager restarts the daemon, which is right.
    let ping = || drop(sd_notify::notify(&[NotifyState::Watchdog]));
    tokio::select! {
        biased;
        () = stop => drop(sd_notify::notify(&[NotifyState::Stopping])),
        never = feed_watchdog(timeout, is_healthy, ping) => match never {},
    }
}

/// Calls `ping` at intervals while the daemon is healthy. Without a timeout it does nothing.
async fn feed_watchdog(
    timeout: Option<Duration>,
    is_healthy: impl AsyncFn() -> bool,
    ping: impl Fn(),
) -> Infallible {
    let Some(timeout) = timeout else { return pending().await };
    loop {
        tokio::time::sleep(timeout / PINGS_PER_TIMEOUT).await;
        if is_healthy().await {
            ping();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::sync::Notify;

    use super::*;

    #[tokio::test]
    async fn only_an_answer_feeds_the_watchdog() {
        let (questions, pings, hung) = (Cell::new(0), Cell::new(0), Notify::new());
        let is_healthy = async || match questions.replace(questions.get() + 1) {
            0 | 1 => true,
            2..5 => false,
            _ => {
                hung.notify_one();
                pending().await
            }
        };
        let ping = || pings.set(pings.get() + 1);
        tokio::select! {
            never = feed_watchdog(Some(Duration::from_millis(4)), is_healthy, ping) => match never {},
            () = hung.notified() => assert_eq!(pings.get(), 2),
        }
    }
}

//! Listens for Unix signals. A signal that was ignored when the process started stays ignored,
//! which `nohup` and a shell's `&` rely on.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::failure::Failure;

/// The same signal twice within this time counts once. timeout(1) signals its child and then its
/// own process group, and that must not count as the second signal that ends the ranks' grace.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(5);

/// The Unix signals that this process catches.
pub struct Signals {
    listeners: Vec<(Signal, unix::Signal)>,
    last: Option<(Signal, Instant)>,
}

impl Signals {
    /// Starts to catch the `wanted` signals. Those that arrive together are reported in this order.
    pub fn listen(wanted: &[Signal]) -> Result<Self, Failure> {
        let ignored = ignored(&std::fs::read_to_string("/proc/self/status").unwrap_or_default());
        let listeners = wanted
            .iter()
            .filter(|signal| ignored >> (**signal as i32 - 1) & 1 == 0)
            .map(|&signal| match unix::signal(SignalKind::from_raw(signal as i32)) {
                Ok(listener) => Ok((signal, listener)),
                Err(error) => Err(Failure::launcher(format!("cannot catch {signal}: {error}"))),
            })
            .collect::<Result<_, _>>()?;
        Ok(Self { listeners, last: None })
    }

    /// Waits for the next signal.
    pub async fn next(&mut self) -> Signal {
        self.next_of(|_| true).await
    }

    /// Waits for the next signal that `wanted` accepts, and keeps the others for later. It is safe
    /// to cancel.
    pub async fn next_of(&mut self, wanted: impl Fn(Signal) -> bool) -> Signal {
        loop {
            let signal = poll_fn(|context| {
                let listeners = self.listeners.iter_mut().filter(|(signal, _)| wanted(*signal));
                for (signal, listener) in listeners {
                    if listener.poll_recv(context) == Poll::Ready(Some(())) {
                        return Poll::Ready(*signal);
                    }
                }
                Poll::Pending
            })
            .await;
            if !self
                .last
                .is_some_and(|(last, at)| last == signal && at.elapsed() < DUPLICATE_WINDOW)
            {
                self.last = Some((signal, Instant::now()));
                return signal;
            }
        }
    }
}

/// Reads the mask of ignored signals from the text of `/proc/PID/status`. Signal 1 is the lowest
/// bit.
fn ignored(status: &str) -> u64 {
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_ignored_mask() {
        assert_eq!(ignored("SigBlk:\t00ff\nSigIgn:\t0000000000001001\nSigCgt:\t04\n"), 0x1001);
        assert_eq!(ignored(""), 0);
    }
}

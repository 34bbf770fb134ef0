//! The signals that this process listens for. One that was ignored when it started stays ignored,
//! which is what `nohup` and a shell's `&` rely on.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::failure::Failure;

/// timeout(1) signals its child and then its own process group. That is one request, and must not
/// count as the second signal that takes the ranks' grace away.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(5);

pub struct Signals {
    listeners: Vec<(Signal, unix::Signal)>,
    last: Option<(Signal, Instant)>,
}

impl Signals {
    /// Signals that arrive together are reported in the order of `wanted`.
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

    pub async fn next(&mut self) -> Signal {
        self.next_of(|_| true).await
    }

    /// The next signal that `wanted` picks. The others are kept for later. Safe to cancel.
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

/// The mask of ignored signals in the text of `/proc/PID/status`. Signal 1 is the lowest bit.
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

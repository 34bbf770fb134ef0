//! Keeps a rank from getting SIGUSR1 or SIGUSR2 twice under a batch system.
//!
//! Such a system may send the signal to every process of the job, on some hosts or on all. `run` is
//! one of those processes, and forwards it to every rank. So a forwarded signal waits a moment, and is
//! dropped if the system sends the same one to this shepherd, and hence to its ranks.

use std::time::Duration;

use mpictl_common::signal::Signal;
use nix::sys::signal::Signal::{SIGUSR1, SIGUSR2};

/// How long a forwarded signal waits for the system's own. Repeats within this time are merged, since
/// Grid Engine signals `run` twice.
const FORWARD_DELAY: Duration = Duration::from_secs(1);
/// For how long after the system's own signal a forwarded one is dropped.
const ECHO_WINDOW: Duration = Duration::from_secs(2);

/// What is known of the two signals.
#[derive(Debug)]
pub(super) struct UserSignals([Entry; 2]);

#[derive(Debug)]
struct Entry {
    signal: Signal,
    /// When a forwarded signal is to be delivered.
    due: Option<Duration>,
    /// Until when a forwarded signal is dropped.
    echo_until: Duration,
}

impl UserSignals {
    pub fn new() -> Self {
        let entry = |signal| Entry { signal, due: None, echo_until: Duration::ZERO };
        Self([entry(SIGUSR1.into()), entry(SIGUSR2.into())])
    }

    /// Takes charge of a forwarded signal. Returns false if it is not one of the two.
    pub fn hold(&mut self, signal: Signal, now: Duration) -> bool {
        let Some(entry) = self.entry(signal) else { return false };
        if now >= entry.echo_until {
            entry.due.get_or_insert(now + FORWARD_DELAY);
        }
        true
    }

    /// Notes that the batch system has sent this signal to the ranks.
    pub fn sent_by_system(&mut self, signal: Signal, now: Duration) {
        if let Some(entry) = self.entry(signal) {
            (entry.due, entry.echo_until) = (None, now + ECHO_WINDOW);
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.0.iter().filter_map(|entry| entry.due).min()
    }

    /// Takes the signals that are to be delivered by the time `by`.
    pub fn take_due(&mut self, by: Duration) -> impl Iterator<Item = Signal> {
        self.0.iter_mut().filter_map(move |it| it.due.take_if(|due| *due <= by).map(|_| it.signal))
    }

    fn entry(&mut self, signal: Signal) -> Option<&mut Entry> {
        self.0.iter_mut().find(|entry| entry.signal == signal)
    }
}

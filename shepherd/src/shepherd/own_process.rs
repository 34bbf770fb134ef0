//! The shepherd's own process: its signals, its children and its timer.

use std::io;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::sys::wait::{Id, WaitPidFlag, waitid};

use crate::process_tree::Process;
use crate::shepherd::poller::{PollToken, Poller, READ};
use crate::spawn::{self, Exit};
use crate::{frame, process_tree};

/// How long a killed process may stay in the kernel before the job ends without it.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the time since boot, which is the clock of every deadline in the shepherd.
pub fn now() -> Duration {
    Duration::from_millis(frame::boot_clock_ms())
}

/// Receives the shepherd's signals and timer through descriptors, and reaps its children.
pub struct OwnProcess {
    signals: SignalFd,
    timer: TimerFd,
    alarm: Option<Duration>,
    /// Whether somebody has sent SIGTERM.
    pub terminated: bool,
    /// Each SIGUSR1 and SIGUSR2 that has come, with the pid of its sender. The loop takes them.
    pub user_signals: Vec<(Signal, u32)>,
}

impl OwnProcess {
    /// Makes this process the subreaper of its descendants, and takes over its signals.
    pub fn new(poller: &Poller) -> io::Result<Self> {
        set_child_subreaper(true)?;
        // A batch system sends the last two to every process of a job, and means them for the ranks.
        let handled = Signal::SIGCHLD | Signal::SIGTERM | Signal::SIGUSR1 | Signal::SIGUSR2;
        // When blocked, SIGPIPE and SIGXFSZ become errors of the write that caused them.
        (handled | Signal::SIGPIPE | Signal::SIGXFSZ).thread_block()?;
        // The lease guard waits for this one. It continues a stopped process all the same.
        SigSet::from(Signal::SIGCONT).thread_block()?;
        let signals =
            SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        // Before Linux 3.15, this kind of timer cannot use the boot clock.
        let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)
            .or_else(|_| TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC))?;
        poller.add(&signals, PollToken::Signals, READ)?;
        poller.add(&timer, PollToken::Wake, READ)?;
        Ok(Self { signals, timer, alarm: None, terminated: false, user_signals: Vec::new() })
    }

    /// Sets the time from which every wait of the poller ends at once, until another time is set.
    pub fn set_alarm(&mut self, alarm: Option<Duration>) -> io::Result<()> {
        if std::mem::replace(&mut self.alarm, alarm) == alarm {
            return Ok(());
        }
        // A wait of zero would turn the timer off.
        let wait = |time: Duration| time.saturating_sub(now()).max(Duration::from_nanos(1));
        let at = |time| Expiration::OneShot(TimeSpec::from_duration(wait(time)));
        Ok(match alarm {
            Some(time) => self.timer.set(at(time), TimerSetTimeFlags::empty()),
            None => self.timer.unset(),
        }?)
    }

    /// Collects the children that have ended. The one that ended first comes first.
    pub fn reap(&mut self) -> io::Result<Vec<(u32, Exit)>> {
        // `wait` goes by age, but a pending SIGCHLD keeps the pid of the first child to raise it.
        let mut first = None;
        while let Some(signal) = self.signals.read_signal()? {
            match Signal::try_from(signal.ssi_signo as i32)? {
                Signal::SIGTERM => self.terminated = true,
                Signal::SIGCHLD => first = first.or(Some(signal.ssi_pid)),
                other => self.user_signals.push((other, signal.ssi_pid)),
            }
        }
        let mut exits: Vec<_> = std::iter::from_fn(spawn::reap).collect();
        exits.sort_by_key(|(pid, _)| Some(*pid) != first);
        Ok(exits)
    }

    /// Whether any process is below this one. A subreaper with no child has no descendant, which spares
    /// a search of every process.
    pub fn has_descendants(&self) -> bool {
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::All, peek) != Err(Errno::ECHILD)
    }

    /// Kills every process below the shepherd but `spared`. Returns the pids of any that could not be killed.
    pub fn kill_descendants(&mut self, spared: Option<Process>) -> io::Result<Vec<u32>> {
        if !self.has_descendants() {
            return Ok(Vec::new());
        }
        let find = || {
            let all = process_tree::descendants(std::process::id()).into_iter();
            all.filter(|process| Some(*process) != spared).collect()
        };
        let survivors = process_tree::kill_all(find, KILL_TIMEOUT);
        self.reap()?;
        Ok(survivors.iter().map(|process| process.pid).collect())
    }
}

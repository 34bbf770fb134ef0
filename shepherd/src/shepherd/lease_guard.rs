//! Kills the job's processes when the lease has run out and the shepherd's loop has not done so.
//!
//! The loop can be held up for any length of time: by an `exec` or a `chdir` on a file system that
//! hangs, by the `/proc` files of a process that is stuck there, or by SIGSTOP. So the lease is held
//! by a thread that does nothing else. That thread waits for a timer of the kernel, whose signal is
//! SIGCONT, so the same timer also continues a shepherd that is stopped.
//!
//! The timer is off while a batch system may suspend the job. If the coordinator goes meanwhile, the
//! agent kills a shepherd that is held up. If the agent dies, its death sends the SIGCONT.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mpictl_common::signal::Signal;
use mpictl_common::task;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal::SIGCONT;
use nix::sys::signal::{SigEvent, SigSet, SigevNotify};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::getppid;

use crate::shepherd::own_process::now;
use crate::{process_tree, spawn};

/// How long after the lease's end the loop has to kill the ranks itself. It is well within the
/// second that the coordinator waits, and the guard kills again at this interval.
const LOOP_TIMEOUT: Duration = Duration::from_millis(250);

/// What the loop tells the guard's thread. Nothing that can block is done while it is locked.
#[derive(Default)]
struct Shared {
    /// When the thread starts to kill.
    deadline: Option<Duration>,
    /// The pids of the ranks that are not yet reaped, each of which leads a process group.
    ranks: BTreeSet<u32>,
}

impl Shared {
    fn kill_ranks(&self) {
        self.ranks.iter().for_each(|pid| spawn::signal_group(*pid, Signal::KILL));
    }

    fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now())
    }
}

/// The loop's handle on the guard. It does nothing until it is started.
#[derive(Default)]
pub struct LeaseGuard {
    shared: Arc<Mutex<Shared>>,
    timer: Option<Timer>,
}

impl LeaseGuard {
    /// Starts the thread. SIGCONT must be blocked in every thread of the process. If
    /// `ends_with_agent`, the guard also kills the ranks once the agent is dead.
    pub fn start(&mut self, ends_with_agent: bool) -> io::Result<()> {
        let agent = ends_with_agent.then(getppid);
        if ends_with_agent {
            set_pdeathsig(SIGCONT)?;
        }
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: SIGCONT, si_value: 0 });
        let timer = Timer::new(ClockId::CLOCK_BOOTTIME, event)?;
        let shared = Arc::clone(&self.shared);
        task::thread("lease", move || {
            loop {
                // It can fail only for an invalid argument.
                let _ = SigSet::from(SIGCONT).wait();
                kill_if_overdue(&shared);
                if agent.is_some_and(|agent| agent != getppid()) {
                    std::thread::sleep(LOOP_TIMEOUT);
                    lock(&shared).kill_ranks();
                }
            }
        })?;
        self.timer = Some(timer);
        Ok(())
    }

    /// Sets the end of the lease, or `None` once there is nothing to guard. A guard that is overdue
    /// stays so until then, because it may have begun to kill.
    pub fn set_end(&mut self, end: Option<Duration>) -> io::Result<()> {
        let Some(timer) = &mut self.timer else { return Ok(()) };
        let deadline = end.map(|end| end.saturating_add(LOOP_TIMEOUT));
        let mut shared = lock(&self.shared);
        if shared.deadline == deadline || (deadline.is_some() && shared.is_overdue()) {
            return Ok(());
        }
        shared.deadline = deadline;
        // A time of zero turns the timer off.
        let first = deadline.unwrap_or_default();
        let times = Expiration::IntervalDelayed(first.into(), LOOP_TIMEOUT.into());
        Ok(timer.set(times, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?)
    }

    /// Whether the guard is killing the job's processes, or is about to.
    pub fn is_overdue(&self) -> bool {
        lock(&self.shared).is_overdue()
    }

    pub fn rank_started(&self, pid: u32) {
        lock(&self.shared).ranks.insert(pid);
    }

    /// Forgets a child that has been reaped, since its pid can be reused.
    pub fn reaped(&self, pid: u32) {
        lock(&self.shared).ranks.remove(&pid);
    }
}

fn kill_if_overdue(shared: &Mutex<Shared>) {
    // The ranks' groups come first, because a search of /proc takes time and can itself be held up.
    {
        let shared = lock(shared);
        if !shared.is_overdue() {
            return;
        }
        shared.kill_ranks();
    }
    let find = || {
        let mut found = process_tree::descendants(std::process::id());
        // The loop may have caught up meanwhile, and started a stager to discard the results.
        if !lock(shared).is_overdue() {
            found.clear();
        }
        found
    };
    process_tree::kill_all(find, LOOP_TIMEOUT);
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

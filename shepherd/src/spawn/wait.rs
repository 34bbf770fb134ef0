//! Collecting children with what they used, and signalling their groups.

use std::mem;
use std::time::Duration;

use mpictl_common::signal::Signal;

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Code(u8),
    Signal(Signal),
    /// It died of this signal, and left a core dump.
    DumpedCore(Signal),
}

/// How a process ended, and what it used. The figures include the children that it waited for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Exit {
    pub ending: Ending,
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
}

/// Collects one child that has ended, with its pid. Never waits.
pub fn reap() -> Option<(u32, Exit)> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, and both pointers are valid for the call.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), usage)
    };
    let pid = u32::try_from(pid).ok().filter(|pid| *pid != 0)?;
    let ending = match Signal::try_from(libc::WTERMSIG(status)) {
        Ok(signal) if libc::WCOREDUMP(status) => Ending::DumpedCore(signal),
        Ok(signal) => Ending::Signal(signal),
        Err(_) => Ending::Code(libc::WEXITSTATUS(status) as u8),
    };
    let span = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    let cpu = span(usage.ru_utime) + span(usage.ru_stime);
    Some((pid, Exit { ending, cpu, peak_memory_bytes: usage.ru_maxrss as u64 * 1024 }))
}

/// Signals a process group. `leader` must be a child that is not yet reaped, so that its number
/// cannot have been reused.
pub fn signal_group(leader: u32, signal: Signal) {
    if let Ok(group @ 2..) = i32::try_from(leader) {
        // SAFETY: the call takes no pointers. nix's wrapper cannot name real-time signals.
        unsafe { libc::killpg(group, signal.number()) };
    }
}

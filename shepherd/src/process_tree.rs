//! Finds processes through `/proc` and kills them, never mistaking a reused pid for its last owner.
//!
//! Everything here blocks, and a search reads one file for each process on the host, so keep it off
//! the path of a job that leaves nothing behind. Reaping is left to the caller.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

/// The pause between rounds of killing, which gives the killed processes time to die.
const ROUND_PAUSE: Duration = Duration::from_millis(1);
/// How often to check whether a process has exited, where no pidfd can tell.
pub const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The unit of times in `/proc`, whatever the kernel's own clock rate.
const TICK: Duration = Duration::from_millis(10);

/// One process, told from later owners of its pid by when it started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Process {
    pub pid: u32,
    /// When it started, in clock ticks since boot.
    pub started: u64,
}

/// A line of the process table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub process: Process,
    pub parent: u32,
    pub group: u32,
    pub session: u32,
    /// Its CPU time, with that of the children that it has waited for.
    pub cpu: Duration,
    /// Whether every thread has exited, so that only the exit status is left.
    pub zombie: bool,
    /// The signals that it has a handler for. Signal 1 is the lowest bit.
    pub caught_signals: u64,
}

impl Entry {
    /// Reads one process, whatever bytes its name holds. Returns `None` if it is gone.
    pub fn read(pid: u32) -> Option<Self> {
        Stat::from_file(format!("/proc/{pid}/stat")).ok().and_then(Self::from_stat)
    }

    pub fn catches(&self, signal: nix::sys::signal::Signal) -> bool {
        self.caught_signals & (1 << (signal as u32 - 1)) != 0
    }

    fn from_stat(stat: Stat) -> Option<Self> {
        let children_ticks = u64::try_from(stat.cutime + stat.cstime).unwrap_or(0);
        let ticks = stat.utime + stat.stime + children_ticks;
        Some(Self {
            process: Process { pid: stat.pid.try_into().ok()?, started: stat.starttime },
            parent: stat.ppid.try_into().ok()?,
            // The group is -1 for a process that is being reaped.
            group: stat.pgrp.try_into().unwrap_or(0),
            session: stat.session.try_into().unwrap_or(0),
            cpu: TICK.saturating_mul(ticks.try_into().unwrap_or(u32::MAX)),
            // A process whose first thread has exited shows as Z while its others run on.
            zombie: matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1,
            caught_signals: stat.sigcatch,
        })
    }
}

impl Process {
    /// Returns whichever process has this pid now.
    pub fn identify(pid: u32) -> Option<Self> {
        Entry::read(pid).map(|entry| entry.process)
    }

    pub fn is_alive(self) -> bool {
        Entry::read(self.pid).is_some_and(|entry| entry.process == self && !entry.zombie)
    }

    /// Opens a descriptor that becomes readable when this process exits. Before Linux 5.3 this
    /// fails, and the caller must poll [`Self::is_alive`].
    pub fn pidfd(self) -> io::Result<OwnedFd> {
        let gone = || io::Error::from(rustix::io::Errno::SRCH);
        let pidfd = pidfd_open(self.raw().ok_or_else(gone)?, PidfdFlags::empty())?;
        if Self::identify(self.pid) == Some(self) { Ok(pidfd) } else { Err(gone()) }
    }

    /// Sends SIGKILL, unless the pid has been reused. Returns whether it was sent.
    pub fn kill(self) -> bool {
        self.is_alive() && self.raw().is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
    }

    fn raw(self) -> Option<Pid> {
        Pid::from_raw(self.pid.try_into().ok()?)
    }
}

/// Lists every process that we can see.
pub fn table() -> Vec<Entry> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    processes.filter_map(|process| Entry::from_stat(process.stat().ok()?)).collect()
}

/// Returns the variables that a process was started with, if they may be read.
pub(crate) fn environment_of(pid: u32) -> Option<HashMap<OsString, OsString>> {
    procfs::process::Process::new(pid.try_into().ok()?).ok()?.environ().ok()
}

/// Lists the live processes below any of `roots`, parents before their children.
pub fn descendants_in(table: &[Entry], roots: impl IntoIterator<Item = u32>) -> Vec<Process> {
    let mut children: HashMap<u32, Vec<&Entry>> = HashMap::new();
    for entry in table {
        children.entry(entry.parent).or_default().push(entry);
    }
    let (mut found, mut parents) = (Vec::new(), Vec::from_iter(roots));
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            parents.push(child.process.pid);
            found.extend((!child.zombie).then_some(child.process));
        }
    }
    found
}

/// Lists the live processes below `root`.
pub fn descendants(root: u32) -> Vec<Process> {
    descendants_in(&table(), [root])
}

/// Kills what `find` gives, over and over, until it gives nothing. Returns those that may not be
/// signalled, or that outlasted `timeout` because they are stuck in the kernel.
pub fn kill_all(mut find: impl FnMut() -> Vec<Process>, timeout: Duration) -> Vec<Process> {
    let start = Instant::now();
    let mut forbidden = Vec::new();
    loop {
        let found = find();
        if found.iter().all(|process| forbidden.contains(process)) || start.elapsed() > timeout {
            return found;
        }
        forbidden = found.into_iter().filter(|each| !each.kill() && each.is_alive()).collect();
        std::thread::sleep(ROUND_PAUSE);
    }
}

/// Applies [`kill_all`] to everything below `root`, which must be a subreaper for orphans to be
/// found.
pub fn kill_descendants(root: u32, timeout: Duration) -> Vec<Process> {
    kill_all(|| descendants(root), timeout)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::ffi::OsStr;
    use std::fs;
    use std::io::{BufRead, BufReader, Read};
    use std::os::unix::ffi::OsStrExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_command_name_cannot_forge_fields() {
        let stat = b"7 (a) Z 1 \xff) S 42 7 7 0 -1 0 0 0 0 0 1 2 3 4 20 0 1 0 999 \
                     0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n";
        let parse = |stat: &[u8]| Entry::from_stat(Stat::from_read(stat).ok()?);
        let process = Process { pid: 7, started: 999 };
        let entry = Entry {
            process,
            parent: 42,
            group: 7,
            session: 7,
            cpu: TICK * 10,
            zombie: false,
            caught_signals: 0,
        };
        assert_eq!(parse(stat), Some(entry));
        assert_eq!(parse(b"7 (short) S 1"), None);
    }

    #[test]
    fn no_name_hides_a_process_from_being_killed() {
        let names: [&[u8]; 6] =
            [b"\xff\xfe", b"a b  c ", b") Z 1 1 (", b"((", b"a\nb", b"cut \xe2\x82"];
        // Each subshell renames itself, says so, and waits on the root's input.
        let script = r#"exec 3<&0
            for name; do (printf %s "$name" >/proc/self/comm; echo; read line <&3) & done
            read line"#;
        let mut root = Command::new("sh")
            .args(["-c", script, "sh"])
            .args(names.map(OsStr::from_bytes))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        root.stdout.take().unwrap().read_exact(&mut names.map(|_| 0)).unwrap();
        let below = descendants(root.id());
        let name = |process: &Process| fs::read(format!("/proc/{}/comm", process.pid)).unwrap();
        let expected = names.map(|name| [name, b"\n"].concat());
        assert_eq!(below.iter().map(name).collect::<BTreeSet<_>>(), expected.into());
        assert!(below.iter().all(|process| process.is_alive()));
        assert_eq!(kill_descendants(root.id(), Duration::from_secs(30)), []);
        assert!(!below.iter().any(|process| process.is_alive()));
        root.wait().unwrap();
    }

    #[test]
    fn descendants_die_and_their_root_does_not() {
        let mut root = Command::new("sh")
            .args(["-c", "sleep 60 & sleep 60 & echo started; read line"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(root.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let below = descendants(root.id());
        assert_eq!(below.len(), 2);
        assert_eq!(kill_descendants(root.id(), Duration::from_secs(30)), []);
        assert!(!below.iter().any(|process| process.is_alive()));

        let process = Process::identify(root.id()).unwrap();
        let earlier_owner = Process { started: process.started - 1, ..process };
        assert!(!earlier_owner.kill() && earlier_owner.pidfd().is_err());
        assert!(process.pidfd().is_ok() && process.kill());
        root.wait().unwrap();
    }
}

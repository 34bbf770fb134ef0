//! Finds processes through `/proc` and kills them, never mistaking a reused pid for its last owner.
//!
//! Everything here blocks, and a search reads one file for each process on the host, so keep it off
//! the path of a job that leaves nothing behind. Reaping is left to the caller.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

/// Between rounds of killing, which gives the last round's victims time to die.
const ROUND_PAUSE: Duration = Duration::from_millis(1);
/// The unit of times in `/proc`, whatever the kernel's own clock rate.
const TICK: Duration = Duration::from_millis(10);

/// One process, told from later owners of its pid by when it started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Process {
    pub pid: u32,
    /// Clock ticks since boot.
    pub started: u64,
}

/// A line of the process table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub process: Process,
    pub parent: u32,
    pub group: u32,
    /// With that of the children that it has waited for.
    pub cpu: Duration,
    /// Every thread has exited, and only the exit status is left.
    pub zombie: bool,
}

impl Entry {
    pub fn read(pid: u32) -> Option<Self> {
        Self::parse(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
    }

    /// The command's name, in brackets, may hold any byte, so fields count from the last bracket.
    fn parse(pid: u32, stat: &[u8]) -> Option<Self> {
        let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<_> = after_name.split_ascii_whitespace().take(20).collect();
        let fields = <[&str; 20]>::try_from(fields).ok()?;
        let [state, parent, group, .., threads, _, started] = fields;
        let ticks: u64 = fields[11..15].iter().filter_map(|time| time.parse::<u64>().ok()).sum();
        Some(Self {
            process: Process { pid, started: started.parse().ok()? },
            parent: parent.parse().ok()?,
            // It is -1 for a process that is being reaped.
            group: group.parse().unwrap_or(0),
            cpu: TICK.saturating_mul(ticks.try_into().unwrap_or(u32::MAX)),
            // A process whose first thread has exited shows as Z while its others run on.
            zombie: matches!(state, "Z" | "X") && matches!(threads, "0" | "1"),
        })
    }
}

impl Process {
    /// Whichever process has this pid now.
    pub fn identify(pid: u32) -> Option<Self> {
        Entry::read(pid).map(|entry| entry.process)
    }

    pub fn is_alive(self) -> bool {
        Entry::read(self.pid).is_some_and(|entry| entry.process == self && !entry.zombie)
    }

    /// A descriptor that becomes readable when this process exits.
    pub fn pidfd(self) -> io::Result<OwnedFd> {
        let gone = || io::Error::from(rustix::io::Errno::SRCH);
        let pidfd = pidfd_open(self.raw().ok_or_else(gone)?, PidfdFlags::empty())?;
        if Self::identify(self.pid) == Some(self) { Ok(pidfd) } else { Err(gone()) }
    }

    /// Sends SIGKILL, unless the pid has changed hands. False if it was not sent.
    pub fn kill(self) -> bool {
        self.is_alive() && self.raw().is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
    }

    fn raw(self) -> Option<Pid> {
        Pid::from_raw(self.pid.try_into().ok()?)
    }
}

/// Every process that we can see.
pub fn table() -> Vec<Entry> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten();
    names.filter_map(|name| Entry::read(name.file_name().to_str()?.parse().ok()?)).collect()
}

/// The live processes below any of `roots`, parents before their children.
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

pub fn descendants(root: u32) -> Vec<Process> {
    descendants_in(&table(), [root])
}

/// Kills what `find` gives, over and over, until it gives nothing. Returns those that may not be
/// signalled, or that outlasted `patience` because they are stuck in the kernel.
pub fn kill_all(mut find: impl FnMut() -> Vec<Process>, patience: Duration) -> Vec<Process> {
    let start = Instant::now();
    let mut forbidden = Vec::new();
    loop {
        let found = find();
        if found.iter().all(|process| forbidden.contains(process)) || start.elapsed() > patience {
            return found;
        }
        forbidden = found.into_iter().filter(|each| !each.kill() && each.is_alive()).collect();
        std::thread::sleep(ROUND_PAUSE);
    }
}

/// [`kill_all`] for everything below `root`, which must be a subreaper for orphans to be found.
pub fn kill_descendants(root: u32, patience: Duration) -> Vec<Process> {
    kill_all(|| descendants(root), patience)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_command_name_cannot_forge_fields() {
        let stat = b"7 (a) Z 1 \xff) S 42 7 7 0 -1 0 0 0 0 0 1 2 3 4 20 0 1 0 999 0 0\n";
        let process = Process { pid: 7, started: 999 };
        let entry = Entry { process, parent: 42, group: 7, cpu: TICK * 10, zombie: false };
        assert_eq!(Entry::parse(7, stat), Some(entry));
        assert_eq!(Entry::parse(7, b"7 (short) S 1"), None);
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

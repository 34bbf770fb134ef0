//! Finds the processes that one test started, even those that have detached since.
//!
//! The mark is a unique value of RLIMIT_LOCKS, which Linux no longer enforces. Unlike a variable, a
//! parent or a session, it survives a cleared environment, a double fork and a change of user.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::unistd::Pid;

/// Identifies the processes of one test.
#[derive(Clone, Copy)]
pub struct Mark(u64);

impl Mark {
    pub fn new() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(u64::from(std::process::id()) << 32 | MADE.fetch_add(1, Ordering::Relaxed))
    }

    /// Returns the words to put in front of a command so that it and its descendants have the mark.
    pub fn wrapper(self) -> [String; 2] {
        ["prlimit".into(), format!("--locks={}", self.0)]
    }

    /// Lists the processes that have the mark, without the spare shepherds of live agents. Zombies are
    /// left out too: they hold nothing, and reaping orphans is up to the machine's init.
    pub fn processes(self) -> Vec<Pid> {
        self.living().into_iter().filter(|pid| !is_spare(*pid)).collect()
    }

    /// Lists the spare shepherds, which agents start before they have a job for them.
    pub fn spares(self) -> Vec<Pid> {
        self.living().into_iter().filter(|pid| is_spare(*pid)).collect()
    }

    fn living(self) -> Vec<Pid> {
        let mark = self.0.to_string();
        let has_mark = |pid: &Pid| field(*pid, "limits", "Max file locks").as_ref() == Some(&mark);
        fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .map(Pid::from_raw)
            .filter(has_mark)
            .filter(|pid| field(*pid, "status", "State:").is_some_and(|state| state != "Z"))
            .collect()
    }
}

/// Whether the process is a shepherd that its agent has not yet given a job.
pub fn is_spare(pid: Pid) -> bool {
    field(pid, "status", "Name:").is_some_and(|name| name == "mpictl-spare")
        && parent(pid).is_some_and(|agent| command_line(agent).contains("mpictl"))
}

/// Whether the process runs no more until it is continued. A shell that waits in vfork for a stopped child
/// cannot take its own SIGSTOP, so a pending one counts too.
pub fn is_stopped(pid: Pid) -> bool {
    let pending = || u64::from_str_radix(&field(pid, "status", "ShdPnd:")?, 16).ok();
    match field(pid, "status", "State:").as_deref() {
        Some("T") => true,
        Some("D") => pending().is_some_and(|mask| mask >> (nix::libc::SIGSTOP - 1) & 1 == 1),
        _ => false,
    }
}

/// Returns the most resident memory that the process has had, in bytes. It leaves out the pages of the
/// executable, of which a debug build maps tens of megabytes, by an amount that the page cache decides.
pub fn peak_memory(pid: Pid) -> u64 {
    let bytes = |name| field(pid, "status", name).unwrap().parse::<u64>().unwrap() * 1024;
    bytes("VmHWM:").saturating_sub(bytes("RssFile:"))
}

/// Returns the set of signals that the process's main thread blocks. Signal 1 is the lowest bit.
pub fn blocked_signals(pid: Pid) -> Option<u64> {
    u64::from_str_radix(&field(pid, "status", "SigBlk:")?, 16).ok()
}

pub fn real_uid(pid: Pid) -> Option<u32> {
    field(pid, "status", "Uid:")?.parse().ok()
}

pub fn parent(pid: Pid) -> Option<Pid> {
    field(pid, "status", "PPid:")?.parse().ok().map(Pid::from_raw)
}

pub fn bytes_written(pid: Pid) -> u64 {
    field(pid, "io", "wchar:").unwrap().parse().unwrap()
}

/// Counts the process's open sockets.
pub fn sockets(pid: Pid) -> usize {
    let open = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let targets = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

pub fn command_line(pid: Pid) -> String {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).replace('\0', " ")
}

/// Reads the word after `label` in a file of /proc/PID. Returns `None` once the process is gone.
fn field(pid: Pid, file: &str, label: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next().map(str::to_owned)
}

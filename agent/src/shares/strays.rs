//! Kills strays: the processes of a share that are still alive after its shepherd has gone.
//!
//! The agent is a subreaper, so the processes of a shepherd that it started become its children.
//! Those of a shepherd that an earlier agent started go to init, and are known only by the
//! shepherd's session or by the marks in their environments.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_shepherd::process_tree::{self, Entry, Process};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getpgid, getpgrp};

/// How long to wait for killed processes. One that lives longer is stuck in the kernel, and will
/// die when it comes out.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// The pids of the children that are shepherds or the operator's commands. It is global because children
/// belong to the whole process.
static OWN_CHILDREN: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// Locks the list of the children that this process has started. Hold the lock while starting one, so that it
/// is never taken for an orphan.
pub fn own_children() -> MutexGuard<'static, BTreeSet<u32>> {
    OWN_CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The user and the values of environment variables that tell one share's processes from all
/// others.
#[derive(Debug, Clone)]
pub struct ShareMarks {
    pub id: AttemptId,
    pub node: NodeName,
    pub uid: u32,
}

impl ShareMarks {
    fn match_environment_of(&self, pid: u32) -> bool {
        let process = procfs::process::Process::new(pid as i32);
        let Ok(environment) = process.and_then(|process| process.environ()) else { return false };
        let has = |name: &str, value: String| {
            environment.get(OsStr::new(name)).is_some_and(|found| *found == *value)
        };
        has("MPICTL_JOB", self.id.job.to_string())
            && has("MPICTL_ATTEMPT", self.id.attempt.to_string())
            && has("MPICTL_NODE", self.node.to_string())
    }
}

/// A shepherd that has only just died.
#[derive(Debug, Clone, Copy)]
pub struct DeadShepherd {
    pub process: Process,
    /// Whether this process started it, and so has inherited its orphans.
    pub was_child: bool,
}

/// Kills the share's processes and blocks until they are dead. Returns any that would not die.
pub fn kill(marks: &ShareMarks, shepherd: Option<DeadShepherd>) -> Vec<Process> {
    let child = shepherd.filter(|it| it.was_child).map(|it| it.process);
    // A process with no marks is known only until its parent dies, so each find is remembered.
    let mut known = HashSet::new();
    let find = || {
        let table = process_tree::table();
        let orphans = child.map_or_else(Vec::new, |shepherd| orphans(&table, shepherd));
        for orphan in orphans.iter().filter(|orphan| orphan.zombie) {
            let _ = waitpid(Pid::from_raw(orphan.process.pid as i32), Some(WaitPidFlag::WNOHANG));
        }
        // A session keeps its leader's pid from being reused, but only while it has a member.
        let is_reused = |leader: &Process| {
            table.iter().any(|it| it.process.pid == leader.pid && it.process != *leader)
        };
        let session = shepherd.map(|it| it.process).filter(|it| !is_reused(it)).map(|it| it.pid);
        let belongs = |entry: &&Entry| {
            let pid = entry.process.pid;
            let is_new_find = || {
                real_uid(pid) == Some(marks.uid)
                    && (Some(entry.session) == session
                        || orphans.contains(entry)
                        || marks.match_environment_of(pid))
            };
            let alive = !entry.zombie && pid != std::process::id();
            alive && (known.contains(&entry.process) || is_new_find())
        };
        let mut found: Vec<_> = table.iter().filter(belongs).map(|entry| entry.process).collect();
        found.extend(process_tree::descendants_in(&table, found.iter().map(|root| root.pid)));
        known.extend(found.iter().copied());
        found
    };
    process_tree::kill_all(find, KILL_TIMEOUT)
}

/// Lists the children that this process has inherited from dead shepherds. A live shepherd keeps
/// its own orphans.
///
/// A shell may have started children before it became this program, such as the reader in `> >(tee
/// log)`. Those are left out: they are older than the shepherd, or in our process group.
fn orphans(table: &[Entry], shepherd: Process) -> Vec<Entry> {
    let own = own_children();
    let adopted = |entry: &&Entry| {
        let Process { pid, started } = entry.process;
        entry.parent == std::process::id()
            && started >= shepherd.started
            && !own.contains(&pid)
            && getpgid(Some(Pid::from_raw(pid as i32))) != Ok(getpgrp())
    };
    table.iter().filter(adopted).copied().collect()
}

/// Returns the real uid of a process.
///
/// This does not use `procfs`, which cannot read the status of a process whose name is not UTF-8. A
/// job chooses its processes' names, and such a process must still be killed.
fn real_uid(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let ids = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"Uid:"))?;
    str::from_utf8(ids).ok()?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use mpictl_common::ids::JobId;
    use nix::unistd::Uid;

    use super::*;

    #[test]
    fn marked_processes_die_with_their_unmarked_children() {
        let id = AttemptId { job: JobId::random().unwrap(), attempt: 1 };
        let marks = |node: &str, uid| ShareMarks { id, node: node.parse().unwrap(), uid };
        let mut rank = Command::new("sh")
            // The rank first gives itself a name that is not UTF-8.
            .args([
                "-c",
                r"printf '\377' >/proc/$$/comm; env -i sh -c 'echo $$; exec sleep 60' & wait",
            ])
            .env("MPICTL_JOB", id.job.to_string())
            .envs([("MPICTL_ATTEMPT", "1"), ("MPICTL_NODE", "n10")])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(rank.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let both = [rank.id(), line.trim().parse().unwrap()].map(|p| Process::identify(p).unwrap());

        let us = Uid::current().as_raw();
        kill(&marks("n1", us), None);
        kill(&marks("n10", us + 1), None);
        assert_eq!(both.map(Process::is_alive), [true; 2]);
        assert_eq!(kill(&marks("n10", us), None), []);
        assert_eq!(both.map(Process::is_alive), [false; 2]);
        rank.wait().unwrap();
    }
}

//! Finds which rank each of the shepherd's descendants belongs to.
//!
//! A process keeps the rank that it had in the last scan, and a new one takes its parent's. A new
//! orphan belongs to the rank whose process group it is in, or else to the one that its environment
//! names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::DirEntryExt;

use mpictl_common::ids::ProcessId;
use nix::unistd::{Pid, getsid};

use crate::process_tree::{self, Entry, Process};

/// The slot of the runners of `mpictl exec` and all that is below them. No rank has it.
pub const COMMANDS: usize = usize::MAX;

#[derive(Default)]
pub struct ProcessOwners {
    /// Maps the pid of a rank, which is also its process group, to its slot.
    groups: HashMap<u32, usize>,
    slots: HashMap<ProcessId, usize>,
    /// The slot of each process in the last scan.
    members: HashMap<Process, usize>,
    /// Maps the pid of each process that is not ours to the inode of its directory in `/proc`. It
    /// is not read again until the inode changes, which happens when the pid is reused.
    unrelated: HashMap<u32, u64>,
}

impl ProcessOwners {
    pub fn add_rank(&mut self, slot: usize, process: ProcessId, pid: u32) {
        self.groups.insert(pid, slot);
        self.slots.insert(process, slot);
    }

    /// Keeps a runner and all below it from being counted as a rank's, whatever their environment says.
    pub fn add_runner(&mut self, pid: u32) {
        self.groups.insert(pid, COMMANDS);
    }

    pub fn is_runner(&self, pid: u32) -> bool {
        self.groups.get(&pid) == Some(&COMMANDS)
    }

    pub fn remove_runner(&mut self, pid: u32) {
        if self.is_runner(pid) {
            self.groups.remove(&pid);
        }
    }

    /// Returns the slot of a process that was there at the last scan.
    pub fn slot_of(&self, pid: u32) -> Option<usize> {
        self.members.iter().find(|(process, _)| process.pid == pid).map(|(_, slot)| *slot)
    }

    /// Returns the live processes of each slot that has any.
    pub fn scan(&mut self) -> HashMap<usize, Vec<Entry>> {
        let table = self.read_table();
        let by_pid: HashMap<_, _> = table.iter().map(|entry| (entry.process.pid, entry)).collect();
        let mut owners = HashMap::new();
        let mut trees: HashMap<usize, Vec<Entry>> = HashMap::new();
        for process in process_tree::descendants_in(&table, [std::process::id()]) {
            let Some(&entry) = by_pid.get(&process.pid) else { continue };
            let slot = (self.members.get(&process).or_else(|| owners.get(&entry.parent)))
                .or_else(|| self.groups.get(&entry.group))
                .or_else(|| self.slots.get(&rank_in_environment(process.pid)?));
            if let Some(&slot) = slot {
                owners.insert(process.pid, slot);
                trees.entry(slot).or_default().push(*entry);
            }
        }
        let members = trees.iter().flat_map(|(slot, tree)| tree.iter().map(|e| (e.process, *slot)));
        self.members = members.collect();
        trees
    }

    /// Reads the processes that may be ours. It lists `/proc` itself, because `procfs` opens every
    /// process's directory, and the aim here is to spend as little as possible on unrelated ones.
    fn read_table(&mut self) -> Vec<Entry> {
        let (mut table, mut unrelated) = (Vec::new(), HashMap::new());
        let own_session = getsid(None);
        for name in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = name.file_name().to_str().and_then(|it| it.parse().ok()) else {
                continue;
            };
            // A process cannot join a session, so none of ours is in one that an unrelated process leads.
            // Session 0 is that of the kernel's threads, or lies outside our pid namespace.
            let is_in_foreign_session = || {
                let session = getsid(Some(Pid::from_raw(pid as i32)));
                session.is_ok_and(|it| {
                    Ok(it) != own_session
                        && (it.as_raw() == 0 || unrelated.contains_key(&(it.as_raw() as u32)))
                })
            };
            if self.unrelated.get(&pid) != Some(&name.ino()) && !is_in_foreign_session() {
                let Some(entry) = Entry::read(pid) else { continue };
                // One whose parent comes later in the list, as after pids wrap, is read each time.
                let foreign = entry.parent == 0 || unrelated.contains_key(&entry.parent);
                if !foreign || pid == std::process::id() {
                    table.push(entry);
                    continue;
                }
            }
            unrelated.insert(pid, name.ino());
        }
        self.unrelated = unrelated;
        table
    }
}

/// Returns the rank that a process's environment names.
fn rank_in_environment(pid: u32) -> Option<ProcessId> {
    let environment = process_tree::environment_of(pid)?;
    let number = |name: &str| environment.get(OsStr::new(name))?.to_str()?.parse().ok();
    Some(ProcessId { world: number("MPICTL_WORLD")?, rank: number("MPICTL_RANK")? })
}

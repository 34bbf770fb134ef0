//! One group's files under cgroup v2, and the rule that a group which hands controllers to its
//! children holds no process itself.

use std::path::Path;
use std::{fs, io};

use mpictl_proto::v1::Controller;

use super::files::{self, counter, number, set, set_if_present, text};
use super::{CPU_PERIOD_MICROS, CgroupError, MemoryReading, Version, name};

/// Where an agent goes to leave its own group empty. One that starts there owns the group above.
pub const LEAF: &str = "mpictl-agent";
const SUBTREE: &str = "cgroup.subtree_control";

pub struct V2;

impl Version for V2 {
    fn entrance(&self) -> &'static str {
        "cgroup.procs"
    }

    fn limit_memory(&self, group: &Path, bytes: u64) -> Result<bool, CgroupError> {
        set(group, "memory.max", bytes)?;
        set_if_present(group, "memory.oom.group", 1)?;
        set_if_present(group, "memory.swap.max", 0)
    }

    fn limit_cpus(&self, group: &Path, cpus: u64) -> Result<(), CgroupError> {
        set(group, "cpu.max", format_args!("{} {CPU_PERIOD_MICROS}", cpus * CPU_PERIOD_MICROS))
    }

    fn read_memory(&self, group: &Path, limit: u64) -> MemoryReading {
        let events = text(group, "memory.events");
        // `memory.peak` came with Linux 5.19.
        let peak = number(group, "memory.peak")
            .or_else(|| (counter(&events, "max") > 0).then_some(limit))
            .or_else(|| number(group, "memory.current"));
        let out_of_memory = counter(&events, "oom") > 0 && counter(&events, "oom_kill") > 0;
        MemoryReading { peak: peak.unwrap_or(0), out_of_memory }
    }
}

/// The rule spares the machine's root group, but not the root of a container's namespace.
pub fn is_root(group: &Path) -> bool {
    !group.join("cgroup.type").exists()
}

pub fn holds_no_other(group: &Path) -> bool {
    files::pids(group).iter().all(|pid| *pid == std::process::id())
}

pub fn hand_down(group: &Path, controllers: &[Controller]) -> Result<(), CgroupError> {
    controllers.iter().try_for_each(|each| set(group, SUBTREE, format_args!("+{}", name(*each))))
}

/// Moves this process, and no other, from `own` into the leaf.
pub fn step_aside(own: &Path) -> Result<(), CgroupError> {
    if !holds_no_other(own) {
        return Err(CgroupError::of("divide", own)(io::Error::other("other processes are in it")));
    }
    let leaf = own.join(LEAF);
    if !leaf.exists() {
        files::make(&leaf)?;
    }
    set(&leaf, "cgroup.procs", 0)
}

/// Leaves `own` as it was found, so that a process can be put in it again, unless it is in use.
pub fn step_back(own: &Path) -> Result<(), CgroupError> {
    let leaf = own.join(LEAF);
    if !holds_no_other(&leaf) || files::children(own).any(|child| child != leaf) {
        return Ok(());
    }
    for controller in text(own, SUBTREE).split_whitespace() {
        set(own, SUBTREE, format_args!("-{controller}"))?;
    }
    set(own, "cgroup.procs", 0)?;
    fs::remove_dir(&leaf).map_err(CgroupError::of("remove", &leaf))
}

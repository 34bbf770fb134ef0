//! One group's files under cgroup v2.

use std::path::Path;

use super::files::{counter, number, set, set_if_present, text};
use super::{CPU_PERIOD_MICROS, CgroupError, MemoryReading, Version};

pub struct V2;

impl Version for V2 {
    fn join_file(&self) -> &'static str {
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
        let kills = counter(&events, "oom_kill");
        let out_of_memory = counter(&events, "oom") > 0 && kills > 0;
        MemoryReading { peak: peak.unwrap_or(0), out_of_memory, kills }
    }
}

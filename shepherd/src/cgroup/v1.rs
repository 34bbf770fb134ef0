//! One group's files under cgroup v1.

use std::io::ErrorKind;
use std::path::Path;

use super::files::{counter, number, set, set_if_present, text};
use super::{CPU_PERIOD_MICROS, CgroupError, MemoryReading, Version};

/// How far the peak may fall short of the limit after a kill. The charge that fails may be as large
/// as a huge page.
const PEAK_SLACK_BYTES: u64 = 4 << 20;

pub struct V1;

impl Version for V1 {
    /// Returns `tasks`. Unlike `cgroup.procs`, it takes no machine-wide lock, and a new rank has
    /// only one thread to move.
    fn join_file(&self) -> &'static str {
        "tasks"
    }

    fn limit_memory(&self, group: &Path, bytes: u64) -> Result<bool, CgroupError> {
        set(group, "memory.limit_in_bytes", bytes)?;
        // This is inherited, and would leave a rank hanging at its limit.
        if counter(&text(group, "memory.oom_control"), "oom_kill_disable") != 0 {
            set(group, "memory.oom_control", 0)?;
        }
        // Without swap accounting, a swappiness of 0 still keeps the limit from causing any
        // swapping.
        Ok(set_if_present(group, "memory.memsw.limit_in_bytes", bytes)?
            || set_if_present(group, "memory.swappiness", 0)?)
    }

    fn limit_cpus(&self, group: &Path, cpus: u64) -> Result<(), CgroupError> {
        match set(group, "cpu.cfs_quota_us", cpus * CPU_PERIOD_MICROS) {
            // A quota above a parent's is refused, and then the parent's holds.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            outcome => outcome,
        }
    }

    fn read_memory(&self, group: &Path, limit: u64) -> MemoryReading {
        let kills = counter(&text(group, "memory.oom_control"), "oom_kill");
        let peak = number(group, "memory.memsw.max_usage_in_bytes")
            .or_else(|| number(group, "memory.max_usage_in_bytes"))
            .unwrap_or(0);
        MemoryReading { peak, kills, out_of_memory: kills > 0 && peak + PEAK_SLACK_BYTES >= limit }
    }
}

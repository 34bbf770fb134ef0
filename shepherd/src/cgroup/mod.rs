//! The kernel's cgroup files, v1 and v2, and the groups that hold single ranks to their limits.
//! The agent makes the job's group, and the shepherd makes the ranks' groups beneath it.

pub mod files;
pub mod rank;
mod v1;
mod v2;

use std::path::Path;

use mpictl_proto::v1::{self as pb, Controller};

pub use self::files::CgroupError;

/// The scheduler's default period, of which a quota of one CPU is the whole.
const CPU_PERIOD_MICROS: u64 = 100_000;

/// What a rank's memory cgroup has seen.
#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryReading {
    pub peak: u64,
    /// Whether the kernel has killed a process for this group's limit, and not for the node's or a
    /// parent's.
    pub out_of_memory: bool,
    /// How many of the group's processes the kernel has killed for memory.
    pub kills: u64,
}

/// What differs between the two versions within one group.
trait Version: Sync {
    /// The file to which a process writes "0" to join.
    fn join_file(&self) -> &'static str;
    /// Sets the memory limit. Returns false if the kernel does not count swap, which is then
    /// outside the limit.
    fn limit_memory(&self, group: &Path, bytes: u64) -> Result<bool, CgroupError>;
    fn limit_cpus(&self, group: &Path, cpus: u64) -> Result<(), CgroupError>;
    fn read_memory(&self, group: &Path, limit: u64) -> MemoryReading;
}

fn version(group: &pb::Cgroup) -> &'static dyn Version {
    if group.unified { &v2::V2 } else { &v1::V1 }
}

/// Reads what the memory cgroup of a provider's container has seen.
pub fn read_container_memory(container: &pb::Container) -> Option<MemoryReading> {
    let group = container.memory_group.as_ref()?;
    Some(version(group).read_memory(Path::new(&group.path), container.memory_limit_bytes))
}

/// Returns the kernel's name for a controller.
pub fn name(controller: Controller) -> &'static str {
    match controller {
        Controller::Memory => "memory",
        Controller::Cpu => "cpu",
        Controller::Pids => "pids",
    }
}

/// Lists the controllers that these limits need, each with its amount.
pub fn demands(limits: pb::RankLimits) -> impl Iterator<Item = (Controller, u64)> {
    let all = [
        (Controller::Memory, limits.memory_bytes),
        (Controller::Cpu, limits.cpus.map(u64::from)),
        (Controller::Pids, limits.pids.map(u64::from)),
    ];
    all.into_iter().filter_map(|(controller, amount)| Some((controller, amount?)))
}

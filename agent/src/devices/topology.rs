//! Finds the CPUs that this process may use, and the socket, NUMA node and core of each.

use std::fs;
use std::io;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// A logical CPU. The order of the fields puts neighbours next to each other when sorted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu {
    pub socket: i32,
    pub numa: i32,
    /// The core's number, which is unique only within its socket.
    pub core: i32,
    pub id: u32,
}

impl Cpu {
    pub fn shares_core_with(self, other: Self) -> bool {
        (self.socket, self.core) == (other.socket, other.core)
    }
}

/// Returns the CPUs in our affinity mask, which already reflects any cpuset. The mask can change,
/// so it is read for each job.
pub fn allowed() -> io::Result<Vec<Cpu>> {
    let mask = sched_getaffinity(Pid::from_raw(0))?;
    let ids = (0..CpuSet::count()).filter(|id| mask.is_set(*id) == Ok(true));
    read(Path::new("/sys/devices/system/cpu"), ids.map(|id| id as u32))
}

/// Reads where each of the CPUs `ids` lies, and returns them sorted.
pub fn read(sysfs: &Path, ids: impl Iterator<Item = u32>) -> io::Result<Vec<Cpu>> {
    let cpu = |id: u32| {
        let dir = sysfs.join(format!("cpu{id}"));
        let number = |file: &str| -> io::Result<i32> {
            fs::read_to_string(dir.join("topology").join(file))?
                .trim()
                .parse()
                .map_err(io::Error::other)
        };
        let node =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
        // A kernel without NUMA support has no such link.
        let numa = fs::read_dir(&dir)?.flatten().find_map(node).unwrap_or(0);
        Ok(Cpu { socket: number("physical_package_id")?, numa, core: number("core_id")?, id })
    };
    let mut cpus = ids.map(cpu).collect::<io::Result<Vec<_>>>()?;
    cpus.sort();
    Ok(cpus)
}

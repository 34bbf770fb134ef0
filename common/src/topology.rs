//! Finds the CPUs that this process may use, and the socket, NUMA node, core and caches of each.
//! The agent binds ranks by these units, and the PMIx sidecar names the same units to Open MPI.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::Path;

use mpictl_proto::v1::{CpuUnit, UnitCount};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::cpu_map::is_cache;

const SYSFS: &str = "/sys/devices/system/cpu";

/// A logical CPU. The order of the fields puts neighbours next to each other when sorted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu {
    pub socket: i32,
    pub numa: i32,
    /// The core's number, which is unique only within its socket.
    pub core: i32,
    pub id: u32,
    /// For each level of data cache, the first CPU that shares it. Where that is not known, the
    /// socket counts as the cache.
    pub caches: [Option<u32>; 3],
}

impl Cpu {
    pub fn shares_core_with(self, other: Self) -> bool {
        (self.socket, self.core) == (other.socket, other.core)
    }
}

/// Groups sorted CPUs into units of one kind, in order.
pub fn units(cpus: &[Cpu], unit: CpuUnit) -> Vec<Vec<Cpu>> {
    let (mut places, mut units) = (HashMap::new(), Vec::<Vec<Cpu>>::new());
    for cpu in cpus {
        let cache = |level: usize| (cpu.socket, cpu.caches[level].map_or(-1, i64::from));
        let key = match unit {
            CpuUnit::Numbered | CpuUnit::Thread => (0, cpu.id.into()),
            CpuUnit::Core => (cpu.socket, cpu.core.into()),
            CpuUnit::L1 => cache(0),
            CpuUnit::L2 => cache(1),
            CpuUnit::L3 => cache(2),
            CpuUnit::Numa => (cpu.numa, 0),
            CpuUnit::Socket => (cpu.socket, 0),
            CpuUnit::Node => (0, 0),
        };
        let place = *places.entry(key).or_insert(units.len());
        units.resize_with(units.len().max(place + 1), Vec::new);
        units[place].push(*cpu);
    }
    match unit {
        CpuUnit::Numbered => units.sort_by_key(|cpus| cpus[0].id),
        CpuUnit::Numa => units.sort_by_key(|cpus| cpus[0].numa),
        _ => {}
    }
    units
}

/// Lists the numbers of CPUs in rising order, each once.
pub fn ids<'a>(cpus: impl IntoIterator<Item = &'a Cpu>) -> Vec<u32> {
    let mut ids: Vec<u32> = cpus.into_iter().map(|cpu| cpu.id).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// Counts the units of each of these kinds that this process may use.
pub fn count_units(kinds: &[CpuUnit]) -> io::Result<Vec<UnitCount>> {
    let cpus = allowed(kinds.iter().copied().any(is_cache))?;
    let count =
        |&unit: &CpuUnit| UnitCount { unit: unit.into(), count: units(&cpus, unit).len() as u32 };
    Ok(kinds.iter().map(count).collect())
}

/// Returns the CPUs in our affinity mask, which already reflects any cpuset. The mask can change,
/// so it is read for each job. Caches take most of the reading, and so are optional.
pub fn allowed(with_caches: bool) -> io::Result<Vec<Cpu>> {
    let mask = sched_getaffinity(Pid::from_raw(0))?;
    let ids = (0..CpuSet::count()).filter(|id| mask.is_set(*id) == Ok(true));
    let mut cpus = read(Path::new(SYSFS), ids.map(|id| id as u32))?;
    if with_caches {
        cpus.iter_mut().for_each(|cpu| cpu.caches = read_caches(cpu.id));
    }
    Ok(cpus)
}

/// Reads the data caches of one CPU. Some virtual machines show none.
fn read_caches(id: u32) -> [Option<u32>; 3] {
    let mut caches = [None; 3];
    for index in 0.. {
        let text = |file| fs::read_to_string(format!("{SYSFS}/cpu{id}/cache/index{index}/{file}"));
        let first = |file| text(file).ok()?.trim().split([',', '-']).next()?.parse::<u32>().ok();
        let Some(level) = first("level") else { break };
        if (1..=3).contains(&level) && text("type").is_ok_and(|it| it.trim() != "Instruction") {
            caches[level as usize - 1] = first("shared_cpu_list");
        }
    }
    caches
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
        let (socket, core) = (number("physical_package_id")?, number("core_id")?);
        Ok(Cpu { socket, numa, core, id, ..Cpu::default() })
    };
    let mut cpus = ids.map(cpu).collect::<io::Result<Vec<_>>>()?;
    cpus.sort();
    Ok(cpus)
}

//! Tells Open MPI which parts of the node a bound rank may run on. It compares these for each pair of
//! local ranks, to split a communicator by socket or cache and to choose network adapters.

use mpictl_common::topology::{self, Cpu};
use mpictl_proto::v1::CpuUnit;

/// PMIx's name for each kind of unit.
const KINDS: [(&str, CpuUnit); 7] = [
    ("SK", CpuUnit::Socket),
    ("L3", CpuUnit::L3),
    ("L2", CpuUnit::L2),
    ("L1", CpuUnit::L1),
    ("CR", CpuUnit::Core),
    ("HT", CpuUnit::Thread),
    ("NM", CpuUnit::Numa),
];

/// The node's units of each kind that it has.
pub struct Localities(Vec<(&'static str, Vec<Vec<Cpu>>)>);

impl Localities {
    pub fn new(cpus: &[Cpu]) -> Self {
        let has = |unit| {
            let level = [CpuUnit::L1, CpuUnit::L2, CpuUnit::L3].iter().position(|it| *it == unit);
            level.is_none_or(|level| cpus.iter().all(|cpu| cpu.caches[level].is_some()))
        };
        let kinds = KINDS.into_iter().filter(|(_, unit)| has(*unit));
        Self(kinds.map(|(name, unit)| (name, topology::units(cpus, unit))).collect())
    }

    /// Returns the units that hold any of these CPUs, as in `SK0:CR2,3:HT4,5,6,7:NM0`.
    pub fn of(&self, bound: &[u32]) -> String {
        let kind = |(name, units): &(&str, Vec<Vec<Cpu>>)| {
            let is_used = |unit: &[Cpu]| unit.iter().any(|cpu| bound.contains(&cpu.id));
            let used = units.iter().enumerate().filter(|(_, unit)| is_used(unit));
            let numbers: Vec<_> = used.map(|(number, _)| number.to_string()).collect();
            (!numbers.is_empty()).then(|| format!("{name}{}", numbers.join(",")))
        };
        self.0.iter().filter_map(kind).collect::<Vec<_>>().join(":")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_in_the_units_that_hold_its_cpus() {
        // Two sockets of two cores. CPUs 4 to 7 are the second threads, and there is no third cache.
        let cpu = |id: u32| {
            let (socket, core) = ((id % 4 / 2) as i32, (id % 2) as i32);
            Cpu {
                socket,
                numa: socket,
                core,
                id,
                caches: [Some(id % 4), Some(id % 4 / 2 * 2), None],
            }
        };
        let mut cpus: Vec<_> = (0..8).map(cpu).collect();
        cpus.sort();
        let localities = Localities::new(&cpus);
        assert_eq!(localities.of(&[1, 5]), "SK0:L20:L11:CR1:HT2,3:NM0");
        assert_eq!(localities.of(&[0, 7]), "SK0,1:L20,1:L10,3:CR0,3:HT0,7:NM0,1");
        assert_eq!(localities.of(&[]), "");
    }
}

//! Chooses CPUs as Hydra does. A node's ranks take whole units in turn, and start again from the
//! first when those run out. It ignores what other jobs use, and does no I/O.

use mpictl_proto::v1::Rotation;

use super::binding::CpuChoice;
use mpictl_common::topology::{Cpu, ids, units};

/// Gives each rank its turn of the units. `places` holds each one's place among the node's ranks. `cpus`
/// must be sorted.
pub fn choose(cpus: &[Cpu], rotation: Rotation, places: &[u32]) -> CpuChoice {
    let all = units(cpus, rotation.unit());
    let each = (rotation.each as usize).max(1).min(all.len());
    let domains = match rotation.domain {
        Some(_) => groups(&units(cpus, rotation.domain()), rotation.domain_size as usize),
        None => groups(&all, each),
    };
    // For each domain, the units that its ranks take turns on.
    let turns_in = |domain: &Vec<Cpu>| -> Vec<usize> {
        let mut inside: Vec<usize> =
            domain.iter().filter_map(|cpu| all.iter().position(|it| it.contains(cpu))).collect();
        inside.dedup();
        if inside.len() > each {
            return inside;
        }
        (0..each).map(|step| (inside[0] + step) % all.len()).collect()
    };
    let used = places.iter().max().map_or(0, |last| *last as usize + 1);
    let turns: Vec<Vec<usize>> = domains.iter().take(used).map(turns_in).collect();
    let masks = places.iter().map(|&place| {
        let turns = &turns[place as usize % domains.len()];
        let first = place as usize / domains.len() * each;
        ids((first..first + each).flat_map(|turn| &all[turns[turn % turns.len()]]))
    });
    CpuChoice::of_masks(masks.collect())
}

/// Joins units into groups of `size`, going round them until a group would come a second time.
fn groups(units: &[Vec<Cpu>], size: usize) -> Vec<Vec<Cpu>> {
    let size = size.max(1).min(units.len());
    let starts = (0..units.len()).map(|group| (group, group * size % units.len()));
    let joined = |first| units.iter().cycle().skip(first).take(size).flatten().copied().collect();
    starts.take_while(|(group, first)| *group == 0 || *first > 0).map(|it| joined(it.1)).collect()
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1::CpuUnit;

    use super::*;

    /// The masks are those that Hydra 4.0.2 and 5.0.2 both print under `HYDRA_TOPO_DEBUG=1` and
    /// `HWLOC_SYNTHETIC='pack:2 numa:1 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)'`.
    #[test]
    fn five_ranks_get_the_masks_that_hydra_gives() {
        let cpu = |id: i32| Cpu {
            socket: id / 2 % 2,
            numa: id / 2 % 2,
            core: id % 2,
            id: id as u32,
            ..Cpu::default()
        };
        let mut cpus: Vec<Cpu> = (0..8).map(cpu).collect();
        cpus.sort();
        for (unit, each, expected) in [
            (CpuUnit::Core, 1, "10001000 01000100 00100010 00010001 10001000"),
            (CpuUnit::Core, 2, "11001100 00110011 11001100 00110011 11001100"),
            (CpuUnit::Core, 3, "11101110 11011101 10111011 01110111 11101110"),
            (CpuUnit::Thread, 1, "10000000 00001000 01000000 00000100 00100000"),
            (CpuUnit::Thread, 3, "11001000 00100110 10010001 01001100 00110010"),
            (CpuUnit::Socket, 1, "11001100 00110011 11001100 00110011 11001100"),
            (CpuUnit::Numa, 1, "11001100 00110011 11001100 00110011 11001100"),
            (CpuUnit::Numbered, 1, "10000000 01000000 00100000 00010000 00001000"),
        ] {
            let masks = choose(
                &cpus,
                Rotation { unit: unit.into(), each, ..Default::default() },
                &[0, 1, 2, 3, 4],
            )
            .masks;
            let bits = |mask: &Vec<u32>| -> String {
                (0..8).map(|id| if mask.contains(&id) { '1' } else { '0' }).collect()
            };
            assert_eq!(masks.iter().map(bits).collect::<Vec<_>>().join(" "), expected, "{unit:?}");
        }
    }

    #[test]
    fn more_units_than_there_are_means_all_of_them() {
        let cpus =
            [0, 1].map(|id| Cpu { socket: 0, numa: 0, core: id, id: id as u32, ..Cpu::default() });
        let choice = choose(
            &cpus,
            Rotation { unit: CpuUnit::Core.into(), each: u32::MAX, ..Default::default() },
            &[0, 1],
        );
        assert_eq!(choice, CpuChoice { claimed: vec![0, 1], masks: vec![vec![0, 1]; 2] });
    }
}

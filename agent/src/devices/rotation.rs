//! Chooses CPUs as Hydra does. A node's ranks take whole units in turn, and start again from the
//! first when those run out. It ignores what other jobs use, and does no I/O.

use std::collections::BTreeMap;

use mpictl_proto::v1::{CpuUnit, Rotation};

use super::binding::CpuChoice;
use super::topology::Cpu;

/// Gives each rank its turn of the units. `cpus` must be sorted.
pub fn choose(cpus: &[Cpu], rotation: Rotation, ranks: usize) -> CpuChoice {
    let mut units = BTreeMap::<_, Vec<u32>>::new();
    for &Cpu { socket, numa, core, id } in cpus {
        let key = match rotation.unit() {
            CpuUnit::Numbered => (0, 0, 0, id),
            CpuUnit::Thread => (socket, numa, core, id),
            CpuUnit::Core => (socket, numa, core, 0),
            CpuUnit::Numa => (0, numa, 0, 0),
            CpuUnit::Socket => (socket, 0, 0, 0),
        };
        units.entry(key).or_default().push(id);
    }
    let each = (rotation.each as usize).max(1).min(units.len());
    let mut turns = units.values().cycle();
    let mut choice = CpuChoice::default();
    for rank in 0..ranks {
        let mut mask: Vec<u32> = turns.by_ref().take(each).flatten().copied().collect();
        mask.sort_unstable();
        // One CPU is what the rank has booked. Ranks that share a unit claim different ones.
        let round = rank * each / units.len().max(1);
        choice.claimed.extend(round.checked_rem(mask.len()).map(|index| mask[index]));
        choice.masks.push(mask);
    }
    choice
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The masks are those that Hydra 4.0.2 and 5.0.2 both print under `HYDRA_TOPO_DEBUG=1` and
    /// `HWLOC_SYNTHETIC='pack:2 numa:1 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)'`.
    #[test]
    fn five_ranks_get_the_masks_that_hydra_gives() {
        let cpu =
            |id: i32| Cpu { socket: id / 2 % 2, numa: id / 2 % 2, core: id % 2, id: id as u32 };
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
            let masks = choose(&cpus, Rotation { unit: unit.into(), each }, 5).masks;
            let bits = |mask: &Vec<u32>| -> String {
                (0..8).map(|id| if mask.contains(&id) { '1' } else { '0' }).collect()
            };
            assert_eq!(masks.iter().map(bits).collect::<Vec<_>>().join(" "), expected, "{unit:?}");
        }
    }

    #[test]
    fn more_units_than_there_are_means_all_of_them() {
        let cpus = [0, 1].map(|id| Cpu { socket: 0, numa: 0, core: id, id: id as u32 });
        let choice = choose(&cpus, Rotation { unit: CpuUnit::Core.into(), each: u32::MAX }, 2);
        assert_eq!(choice, CpuChoice { claimed: vec![0, 1], masks: vec![vec![0, 1]; 2] });
    }
}

//! Finds the CPUs that a user has listed, as in a rank file or a CPU set. It ignores what other jobs
//! use, and does no I/O.

use mpictl_common::cpu_map::unit_name;
use mpictl_proto::v1::{CpuList, CpuLists, CpuUnit, UnitRange};

use super::binding::CpuChoice;
use mpictl_common::topology::{Cpu, ids, units};

/// Gives each of `ranks` the CPUs of its list. `places` holds each one's place among the node's ranks.
pub fn choose(
    cpus: &[Cpu],
    lists: &CpuLists,
    ranks: &[u32],
    places: &[u32],
) -> Result<CpuChoice, String> {
    let mask = |(place, rank): (&u32, &u32)| {
        let list = lists.lists.get(if lists.by_local_rank { *place } else { *rank } as usize);
        let selected = list.map_or(Ok(Vec::new()), |list| select(cpus, list));
        selected.map(|cpus| ids(&cpus)).map_err(|cause| format!("rank {rank} {cause}"))
    };
    places.iter().zip(ranks).map(mask).collect::<Result<_, _>>().map(CpuChoice::of_masks)
}

/// Returns the CPUs that a list names, sorted. An error follows the name of the list's owner, as in
/// "rank 3 asks for core 9, and the last is 7".
pub fn select(cpus: &[Cpu], list: &CpuList) -> Result<Vec<Cpu>, String> {
    let mut selected = Vec::new();
    for path in &list.paths {
        let mut reached = vec![cpus.to_vec()];
        for range in &path.steps {
            let inner = reached.iter().map(|outer| units_in_range(outer, range));
            reached = inner.collect::<Result<Vec<_>, _>>()?.concat();
        }
        selected.extend(reached.into_iter().flatten());
    }
    selected.sort();
    selected.dedup();
    Ok(selected)
}

fn units_in_range(cpus: &[Cpu], range: &UnitRange) -> Result<Vec<Vec<Cpu>>, String> {
    let all = units(cpus, range.unit());
    let place = |number: u32| match range.unit() {
        CpuUnit::Numbered => (all.iter().position(|unit| unit[0].id == number))
            .ok_or_else(|| format!("asks for CPU {number}, which this node may not use")),
        _ if (number as usize) < all.len() => Ok(number as usize),
        unit => Err(format!(
            "asks for {} {number}, and the last is {}",
            unit_name(unit),
            all.len().saturating_sub(1)
        )),
    };
    let first = place(range.first)?;
    let last = range.last.map_or(Ok(all.len() - 1), place)?;
    Ok(all.get(first..=last).unwrap_or_default().to_vec())
}

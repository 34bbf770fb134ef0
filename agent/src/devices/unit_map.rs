//! Chooses CPUs as Open MPI does. It does no I/O.
//!
//! Each rank is first *mapped* to a unit, such as a socket. There it takes its *elements*, which are
//! cores or threads, and it is *bound* to the units that hold those. Last, the ranks are *numbered*,
//! which decides who gets which mask.

use std::collections::{BTreeMap, HashSet, VecDeque};

use mpictl_common::cpu_map::unit_name;
use mpictl_common::units::count;
use mpictl_proto::v1::{CpuUnit, Overload, UnitMap};

use super::binding::{CpuChoice, CpuUse};
use super::lists;
use mpictl_common::topology::{Cpu, ids, units};

/// Chooses CPUs for a node's ranks. It keeps off the cores that `others` have claimed, if the rest
/// hold the ranks. Spawned ranks always keep off them. An error says why the ranks do not fit.
pub fn choose(
    cpus: &[Cpu],
    others: &BTreeMap<u32, CpuUse>,
    map: &UnitMap,
    ranks: usize,
    are_spawned: bool,
) -> Result<CpuChoice, String> {
    let cpus = match &map.within {
        Some(list) => lists::select(cpus, list).map_err(|cause| format!("the CPU set {cause}"))?,
        None => cpus.to_vec(),
    };
    let is_free = |cpu: &Cpu| others.get(&cpu.id).is_none_or(|used| used.claims == 0);
    let elements = units(&cpus, map.element()).into_iter();
    let free: Vec<Cpu> = elements.filter(|it| it.iter().all(is_free)).flatten().collect();
    let mut choice = Mapper::new(&free, map).run(ranks, false);
    if choice.is_err() && !map.is_default && !are_spawned {
        choice = Mapper::new(&cpus, map).run(ranks, map.overload() == Overload::Share);
    }
    if map.overload() == Overload::Unbind { Ok(choice.unwrap_or_default()) } else { choice }
}

/// A unit, as the indices of its elements, and how many ranks it has so far.
struct Unit {
    elements: Vec<usize>,
    ranks: usize,
}

/// Maps and binds the ranks of one node, one after another.
struct Mapper<'a> {
    cpus: &'a [Cpu],
    map: &'a UnitMap,
    elements: Vec<Vec<Cpu>>,
    /// How many ranks have taken each element.
    uses: Vec<usize>,
}

impl<'a> Mapper<'a> {
    fn new(cpus: &'a [Cpu], map: &'a UnitMap) -> Self {
        let elements = units(cpus, map.element());
        Self { cpus, map, uses: vec![0; elements.len()], elements }
    }

    fn run(mut self, ranks: usize, may_share: bool) -> Result<CpuChoice, String> {
        let (map, width) = (self.map, self.map.width.max(1) as usize);
        let (mut homes, mut targets) = (self.units(map.map_by()), self.units(map.bind_to()));
        let mut target_of = vec![0; self.elements.len()];
        for (index, target) in targets.iter().enumerate() {
            target.elements.iter().for_each(|element| target_of[*element] = index);
        }
        let (mut mapped, mut claimed) = (Vec::new(), Vec::new());
        for rank in 0..ranks {
            let home = self.next_home(&homes, rank, may_share).ok_or_else(|| self.unfit(ranks))?;
            homes[home].ranks += 1;
            // Ranks of one element go evenly to the units that they are bound to.
            let load =
                |element: usize| if width > 1 { 0 } else { targets[target_of[element]].ranks };
            let mut taken = homes[home].elements.clone();
            taken.sort_by_key(|&element| (self.uses[element], load(element)));
            taken.truncate(width);
            if !may_share && (taken.len() < width || taken.iter().any(|it| self.uses[*it] > 0)) {
                return Err(self.unfit(ranks));
            }
            for &element in &taken {
                self.uses[element] += 1;
                targets[target_of[element]].ranks += 1;
                claimed.push(self.elements[element][0].id);
            }
            let bound = taken.iter().flat_map(|element| &targets[target_of[*element]].elements);
            mapped.push((home, ids(bound.flat_map(|element| &self.elements[*element]))));
        }
        Ok(CpuChoice { masks: self.in_rank_order(&homes, mapped), claimed })
    }

    /// Lists the units of one kind. An element belongs to the unit that holds its first CPU.
    fn units(&self, kind: CpuUnit) -> Vec<Unit> {
        let unit = |cpus: Vec<Cpu>| {
            let held: HashSet<u32> = cpus.iter().map(|cpu| cpu.id).collect();
            let is_held = |index: &usize| held.contains(&self.elements[*index][0].id);
            Unit { elements: (0..self.elements.len()).filter(is_held).collect(), ranks: 0 }
        };
        units(self.cpus, kind).into_iter().map(unit).filter(|it| !it.elements.is_empty()).collect()
    }

    /// Chooses the unit that the next rank is mapped to. Units take turns, and a full one is skipped.
    fn next_home(&self, homes: &[Unit], rank: usize, may_share: bool) -> Option<usize> {
        if let Some(home) = rank.checked_div(self.map.ranks_per_unit as usize) {
            return home.checked_rem(homes.len()).filter(|_| may_share || home < homes.len());
        }
        let is_full =
            |home: &Unit| (home.ranks + 1) * self.map.width as usize > home.elements.len();
        (0..homes.len()).min_by_key(|&home| (is_full(&homes[home]), homes[home].ranks))
    }

    /// Puts the masks in the order of the ranks. `mapped` holds each one's unit and mask.
    fn in_rank_order(&self, homes: &[Unit], mapped: Vec<(usize, Vec<u32>)>) -> Vec<Vec<u32>> {
        let mut waiting = vec![VecDeque::new(); homes.len()];
        for (order, (home, mask)) in mapped.into_iter().enumerate() {
            waiting[home].push_back((order, mask));
        }
        // For each unit that ranks are numbered by, the units of the mapping that overlap it.
        let overlapping = |unit: &Unit| -> Vec<usize> {
            let overlaps = |home: &usize| {
                unit.elements.iter().any(|it| homes[*home].elements.binary_search(it).is_ok())
            };
            (0..homes.len()).filter(overlaps).collect()
        };
        let turns: Vec<_> = self.units(self.map.rank_by()).iter().map(overlapping).collect();
        let each_turn = if self.map.rank_fill { usize::MAX } else { 1 };
        let mut masks = Vec::new();
        while waiting.iter().any(|queue| !queue.is_empty()) {
            for homes in &turns {
                let next = || {
                    let fronts = homes.iter().filter_map(|&it| Some((waiting[it].front()?.0, it)));
                    let (_, home) = fronts.min()?;
                    waiting[home].pop_front().map(|(_, mask)| mask)
                };
                masks.extend(std::iter::from_fn(next).take(each_turn));
            }
        }
        masks
    }

    /// Says that the ranks do not fit, in numbers.
    fn unfit(&self, ranks: usize) -> String {
        let (map, element) = (self.map, unit_name(self.map.element()));
        format!(
            "its {} in {} cannot hold {} of {} each; ask for fewer, or let ranks share them with \
             --bind-to core:overload-allowed",
            count(self.elements.len(), element),
            count(units(self.cpus, map.map_by()).len(), unit_name(map.map_by())),
            count(ranks, "rank"),
            count(map.width, element),
        )
    }
}

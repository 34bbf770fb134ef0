//! What a job needs from Mesos: the sizes of its tasks, and the tests that a machine must pass.

use mpictl_common::spec::Spec;
use mpictl_common::units::Size;

use super::config::Config;
use super::offer::{Amounts, Machine};

/// Attributes that no offer shows. The coordinator judges them, once an agent has started there.
const FOUND_BY_AGENTS: [&str; 2] = ["arch", "cpu_model"];

/// The job, with what one rank and one task's overhead take.
#[derive(Debug, Clone)]
pub struct Plan {
    pub(super) spec: Spec,
    rank: Amounts,
    overhead: Amounts,
}

/// Ranks that have no task yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lack {
    /// A task may hold any number of them.
    Ranks(u32),
    /// The layout fixes the tasks. Each pair is a number of tasks and the ranks of each, the larger
    /// tasks first.
    Tasks([(u32, u32); 2]),
}

impl Plan {
    pub fn new(spec: &Spec, config: &Config) -> Self {
        let limits = spec.limits();
        let memory = limits.memory_bytes.map_or(config.rank_memory, Size);
        Self {
            spec: spec.clone(),
            rank: Amounts::new(limits.cpus.unwrap_or(1), memory, limits.gpus),
            overhead: Amounts::new(0, config.overhead, 0),
        }
    }

    /// Returns what world 0 lacks before it has any task.
    pub(super) fn whole(&self) -> Lack {
        self.spec.fixed_shares().map_or(Lack::Ranks(self.spec.size()), Lack::Tasks)
    }

    /// Returns the size of a task of so many ranks.
    pub(super) fn task(&self, ranks: u32) -> Amounts {
        let amount = |kind: usize| self.rank.0[kind] * u64::from(ranks) + self.overhead.0[kind];
        Amounts(std::array::from_fn(amount))
    }

    /// Returns the most ranks that one task cut from `free` can hold.
    pub(super) fn room(&self, free: Amounts) -> u32 {
        (free.less(self.overhead).covers(self.rank) / 1000).try_into().unwrap_or(u32::MAX)
    }

    /// Returns the first constraint that a machine fails, or an attribute that it lacks for
    /// `--spread` or `--pack`.
    pub(super) fn unmet(&self, machine: &Machine) -> Option<&str> {
        let failed = self.spec.constraints().iter().find(|constraint| {
            let value = machine.attribute(constraint.key());
            let deferred = value.is_none() && FOUND_BY_AGENTS.contains(&constraint.key());
            !deferred && !constraint.holds(value)
        });
        let layout = self.spec.layout();
        let mut needed = layout.spread.iter().chain(&layout.pack).map(String::as_str);
        failed.map(|it| it.as_str()).or_else(|| needed.find(|key| machine.attribute(key).is_none()))
    }
}

impl Lack {
    pub fn ranks(self) -> u32 {
        match self {
            Self::Ranks(ranks) => ranks,
            Self::Tasks(sizes) => sizes.iter().map(|(tasks, ranks)| tasks * ranks).sum(),
        }
    }

    /// Returns what `--spread` counts: tasks if the layout fixes them, and otherwise ranks.
    pub fn units(self) -> u32 {
        match self {
            Self::Ranks(ranks) => ranks,
            Self::Tasks([(larger, _), (smaller, _)]) => larger + smaller,
        }
    }

    /// Returns the ranks of the largest useful task within `room` ranks and `units`.
    pub fn largest(self, room: u32, units: u32) -> Option<u32> {
        match self {
            Self::Ranks(ranks) => Some(ranks.min(room).min(units)).filter(|ranks| *ranks > 0),
            Self::Tasks(sizes) => {
                let fits = |(tasks, ranks): &(u32, u32)| *tasks > 0 && *ranks <= room && units > 0;
                sizes.into_iter().find(fits).map(|(_, ranks)| ranks)
            }
        }
    }

    /// Returns the ranks of the smallest useful task.
    pub fn smallest(self) -> u32 {
        match self {
            Self::Ranks(_) => 1,
            Self::Tasks([(_, ranks), (0, _)] | [_, (_, ranks)]) => ranks,
        }
    }

    /// Counts in a task of so many ranks, and returns the units that it makes up.
    pub fn meet(&mut self, ranks: u32) -> u32 {
        let before = self.units();
        match self {
            Self::Ranks(left) => *left = left.saturating_sub(ranks),
            Self::Tasks(sizes) => {
                if let Some((tasks, _)) = sizes.iter_mut().find(|it| it.0 > 0 && it.1 == ranks) {
                    *tasks -= 1;
                }
            }
        }
        before - self.units()
    }
}

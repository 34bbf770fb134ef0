//! Amounts of what a node has and a rank needs.

use std::iter::Sum;
use std::ops::{Add, Sub};

use mpictl_common::spec::Spec;

/// Cores, bytes of memory, and GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Resources {
    pub cores: u64,
    pub memory: u64,
    pub gpus: u64,
}

impl Resources {
    /// What one rank of a job reserves.
    pub fn of_rank(spec: &Spec) -> Self {
        let limits = spec.limits();
        Self {
            cores: limits.cpus.or(spec.layout().reserved_cpus).unwrap_or(1).into(),
            memory: limits.memory_bytes(),
            gpus: limits.gpus.into(),
        }
    }

    /// What all ranks of a job reserve, at the smallest size that it can start with.
    pub fn least_of(spec: &Spec) -> Self {
        let least = spec.node_range().map(|it| it.start() * spec.layout().ranks_per_node());
        Self::of_rank(spec).times(least.unwrap_or(spec.size()))
    }

    /// Combines each amount with the same amount of `other`.
    pub fn zip(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            cores: join(self.cores, other.cores),
            memory: join(self.memory, other.memory),
            gpus: join(self.gpus, other.gpus),
        }
    }

    /// What this many ranks need, if one needs `self`.
    pub fn times(self, ranks: u32) -> Self {
        self.zip(self, |each, _| each.saturating_mul(ranks.into()))
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

/// Subtraction stops at zero, since an agent may come back with less than is booked on it.
impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

//! How many worker pods a job needs, and how large each is.

use mpictl_common::spec::Spec;
use mpictl_common::units::{Size, count};
use serde::{Deserialize, Serialize};

use super::config::Config;

/// The size of a worker's pod. All pods of a job have the same.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct PodSize {
    pub ranks: u32,
    pub cpus: u32,
    pub gpus: u32,
    /// What the agent offers to its ranks.
    pub rank_memory_bytes: u64,
    /// What the pod asks for, which also covers the agent and the shepherd.
    pub memory_bytes: u64,
}

impl PodSize {
    pub fn new(spec: &Spec, config: &Config) -> Self {
        let (layout, each) = (spec.layout(), spec.limits());
        let ranks = spec.ranks_per_container();
        let rank_memory_bytes =
            each.memory_bytes.unwrap_or(config.rank_memory.0) * u64::from(ranks);
        Self {
            ranks,
            cpus: each.cpus.or(layout.reserved_cpus).unwrap_or(1).saturating_mul(ranks),
            gpus: each.gpus.saturating_mul(ranks),
            rank_memory_bytes,
            memory_bytes: rank_memory_bytes.saturating_add(config.overhead.0),
        }
    }

    /// Says what the job's first world takes at least, as in "4 pods of 2 CPUs and 2 GiB".
    pub fn describe(&self, spec: &Spec) -> String {
        let spec = spec.smallest();
        let pods = spec.fixed_shares().map_or(spec.size(), |[large, small]| large.0 + small.0);
        format!(
            "{} of {} and {}",
            count(pods, "pod"),
            count(self.cpus, "CPU"),
            Size(self.memory_bytes)
        )
    }
}

/// Writes an amount of memory as Kubernetes reads it, rounded up to a MiB.
pub fn quantity(bytes: u64) -> String {
    format!("{}Mi", bytes.div_ceil(1 << 20))
}

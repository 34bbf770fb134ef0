//! The options that say what each rank may use.

use clap::{Args, ValueEnum};
use mpictl_common::units::Size;
use mpictl_proto::v1 as pb;

#[derive(Debug, Args)]
#[command(next_help_heading = "Limits for each rank")]
pub struct Limits {
    /// Memory, such as 512M or 4G
    #[arg(long, value_name = "SIZE")]
    mem_per_rank: Option<Size>,
    /// Logical CPUs, and the default of OMP_NUM_THREADS
    #[arg(long, value_name = "N")]
    pub cpus_per_rank: Option<u32>,
    /// Processes and threads
    #[arg(long, value_name = "N")]
    pids_per_rank: Option<u32>,
    /// GPUs, named in CUDA_VISIBLE_DEVICES or its like for the node's vendor
    #[arg(long, value_name = "N", default_value_t = 0)]
    gpus_per_rank: u32,
    /// Use only nodes that enforce limits with cgroups
    #[arg(long)]
    require_limits: bool,
    /// Keep each rank on CPUs of its own
    #[arg(long, value_name = "UNIT", ignore_case = true, default_value = "none")]
    bind_to: BindTo,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum BindTo {
    None,
    Core,
    Socket,
    Numa,
}

impl Limits {
    pub fn message(&self) -> pb::RankLimits {
        let binding = match self.bind_to {
            BindTo::None => pb::Binding::None,
            BindTo::Core => pb::Binding::Core,
            BindTo::Socket => pb::Binding::Socket,
            BindTo::Numa => pb::Binding::Numa,
        };
        pb::RankLimits {
            memory_bytes: self.mem_per_rank.map(|size| size.0),
            cpus: self.cpus_per_rank,
            pids: self.pids_per_rank,
            require_cgroups: self.require_limits,
            gpus: self.gpus_per_rank,
            binding: binding.into(),
            rotation: None,
        }
    }
}

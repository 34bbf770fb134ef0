//! What the coordinator, agents and clients of mpictl must agree on.

pub mod backoff;
pub mod capability;
pub mod collective;
pub mod constraint;
pub mod demand;
pub mod descriptors;
pub mod files;
pub mod fold;
pub mod hosts;
pub mod identity;
pub mod ids;
pub mod lanes;
pub mod output;
pub mod plan;
pub mod signal;
pub mod spec;
pub mod stacks;
pub mod state_dir;
pub mod states;
pub mod task;
pub mod text_file;
pub mod transport;
pub mod trust;
pub mod units;
pub mod verdict;

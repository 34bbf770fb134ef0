//! The node agent and the shepherd of mpictl.

pub mod frame;
pub mod pmix;
pub mod process_tree;
pub mod shepherd;
#[allow(unsafe_code)]
pub mod spawn;
pub mod stacks;
pub mod staging;

mod cgroup;
mod config;
mod devices;
mod enrolment;
mod facts;
mod link;
mod node;
mod redial;
mod share;
mod shared_memory;
mod shares;
mod store;
mod uplink;

pub use cgroup::Home as Cgroups;
pub use config::{AgentError, Config, Join};
pub use facts::gather as own_facts;
pub use node::run;

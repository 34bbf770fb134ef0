//! The node agent of mpictl: all that may run as root.

mod cgroup;
mod config;
mod devices;
mod enrolment;
mod facts;
mod link;
mod node;
mod redial;
mod share;
mod shares;
mod store;
mod uplink;

pub use cgroup::Home as Cgroups;
pub use config::{AgentError, Config, Join};
pub use facts::gather as own_facts;
pub use node::run;

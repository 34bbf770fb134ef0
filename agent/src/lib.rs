//! The node agent of mpictl: all that may run as root.
//!
//! An agent joins a coordinator and runs the *shares* that it is assigned. A share is the part of
//! one attempt of a job that lies on one node. For each share the agent prepares a job directory,
//! cgroups and devices, starts a shepherd, relays its messages, and cleans up after it. The shepherd
//! runs as the job's user, and it is the shepherd that starts the ranks.
//!
//! | Module | Job |
//! |---|---|
//! | `lifecycle` | Starts and stops the agent. Begin reading at [`run`]. |
//! | `config` | Holds the settings, and the errors that stop an agent. |
//! | `facts` | Finds the node's cores, memory and names. |
//! | `health` | Checks the node, and runs the operator's prolog and epilog. |
//! | `link` | Enrols, and keeps the control link to the coordinator. |
//! | `shares` | Supervises each share and its shepherd. |
//! | `cgroup` | Makes and removes the shares' cgroups. |
//! | `devices` | Finds the GPUs, and chooses the CPUs and GPUs of each rank. |
//! | `store`, `renewal_file` | Record the shares and their leases in the state directory, for the next agent. |
//!
//! Of the shepherd's crate, the agent uses only the framing of its socket, the cgroup files, and
//! the code that finds and removes the processes and files that a dead shepherd has left.

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests may start bare tasks"))]

mod cgroup;
mod config;
mod devices;
mod facts;
mod health;
mod lifecycle;
mod link;
mod ports;
mod renewal_file;
mod shares;
mod store;

pub use cgroup::Cgroups;
pub use config::{AgentError, Config, Join};
pub use devices::count_gpus;
pub use facts::gather as own_facts;
pub use health::HealthConfig;
pub use lifecycle::run;

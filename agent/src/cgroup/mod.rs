//! Cgroups, v1 and v2, made only beneath the agent's own.
//!
//! ```text
//! OWN/mpictl-agent                      v2 only: the agent and its shepherds
//! OWN/mpictl-JOB.ATTEMPT-RANDOM         a share: the agent makes and removes it (`job`)
//! OWN/mpictl-JOB.ATTEMPT-RANDOM/rank-N  a rank's limits: the shepherd makes it (`rank`)
//! ```
//!
//! [`Home`] is `OWN`. Under v1 there is such a tree for each controller that a job needs. Every
//! group belongs to the agent's user, so the ranks of a root agent can change none of them.

mod home;
pub mod job;
mod membership;
mod v2;

pub use mpictl_shepherd::cgroup::CgroupError;
use mpictl_shepherd::cgroup::{demands, files, name};

pub use self::home::Home;
pub use self::membership::Membership;

//! Makes and removes cgroups, under v1 and v2, and only beneath the agent's own.
//!
//! ```text
//! OWN/mpictl-agent                      v2 only: the agent and its shepherds
//! OWN/mpictl-JOB.ATTEMPT-RANDOM         a share: the agent makes and removes it (`share_group`)
//! OWN/mpictl-JOB.ATTEMPT-RANDOM/rank-N  a rank's limits: the shepherd makes it
//! ```
//!
//! [`Cgroups`] stands for `OWN`. Under v1 there is such a tree for each controller that a job needs. Every
//! group belongs to the agent's user, so the ranks of a root agent can change none of them.

mod membership;
mod own_groups;
pub mod share_group;
mod v2;

pub use mpictl_shepherd::cgroup::CgroupError;
use mpictl_shepherd::cgroup::{demands, files, name};

pub use self::membership::Membership;
pub use self::own_groups::Cgroups;

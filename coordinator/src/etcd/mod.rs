//! Keeps a cluster's state in etcd, and lets etcd decide which of its coordinators leads.
//!
//! | Key, after the prefix | Holds |
//! |---|---|
//! | `ca` | The hash of the CA's key, which tells one cluster from another |
//! | `coordinators/leader` | The leader's address, under its lease |
//! | `coordinators/known/ADDRESS` | Nothing. It lasts for a week after that coordinator was last seen. |
//! | `commit` | A random name for the last write. Each write is conditional on it and on the leader's key. |
//! | `rows/TABLE/ID/PART` | A row of the database, encrypted, in parts |
//! | `pending/PART` | The rows of a commit that does not fit in one write, until they are all in place |

mod client;
mod election;
mod messages;
mod mirror;
mod writes;

use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::units::Size;

pub(crate) use self::client::Client;
pub use self::client::Endpoint;
pub(crate) use self::election::{Candidate, Coordinators, Leadership};
pub(crate) use self::mirror::EtcdMirror;

/// How to reach etcd, and how to use it.
#[derive(Debug, Clone)]
pub struct EtcdConfig {
    pub endpoints: Vec<Endpoint>,
    /// The CA that signed the members' certificates. An `https` endpoint needs it.
    pub ca: Option<PathBuf>,
    /// Our certificate and its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    /// What all of this cluster's keys start with.
    pub prefix: String,
    /// The members' `--quota-backend-bytes`.
    pub quota: Size,
    /// How long a leader may be silent before another takes over.
    pub leader_timeout: Duration,
}

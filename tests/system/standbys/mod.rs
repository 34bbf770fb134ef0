//! Coordinators that share a real etcd, and backups.

mod backups;
mod etcd_limits;
mod set_up;
mod takeovers;

/// With this option, only a leader that stops of its own accord is replaced, however busy the machine is.
pub const PATIENT: &str = "--leader-timeout 10m";

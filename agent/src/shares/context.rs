//! The settings and resources of the node, which all of an agent's shares use.

use std::path::PathBuf;
use std::sync::Arc;

use mpictl_common::units::Size;
use mpictl_common::{task, temp_dir};
use mpictl_proto::v1 as pb;
use mpictl_shepherd::shared_memory;

use super::{SpareSlot, job_dir, strays};
use crate::cgroup::Cgroups;
use crate::devices::Devices;
use crate::health::Health;
use crate::store::AgentStore;

/// What all the shares of an agent have in common. Most of it comes from [`crate::Config`].
pub struct NodeContext {
    /// The state directory, if the agent has one.
    pub store: Option<AgentStore>,
    pub log_dir: Option<PathBuf>,
    pub flat_logs: bool,
    pub staging_env: Vec<pb::Variable>,
    pub container: Option<pb::Container>,
    pub allow_root: bool,
    /// The soft limit on open files that the agent was started with.
    pub open_files: Option<u64>,
    pub devices: Devices,
    pub cgroups: Cgroups,
    pub spare: SpareSlot,
    pub health: Health,
    /// The directory of the file cache, and the most that it may hold for each user.
    pub cache: Option<(PathBuf, Size)>,
}

impl NodeContext {
    /// Starts a thread that removes the cgroups, processes and files that crashed agents without a
    /// state directory have left. Neither a launch nor the agent's exit waits for that thread.
    pub fn sweep_in_background(self: Arc<Self>) {
        let sweep = move || {
            self.cgroups.sweep();
            job_dir::sweep(&temp_dir::usable(), |job_dir, marks| {
                strays::kill(&marks, None);
                shared_memory::remove_noted(shared_memory::DIRECTORY.as_ref(), job_dir, marks.uid);
            });
        };
        if let Err(error) = task::thread("sweep", sweep) {
            tracing::warn!(%error, "what earlier agents left stays until the next start");
        }
    }
}

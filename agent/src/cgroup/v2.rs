//! Divides the agent's cgroup under v2. There, a group that enables controllers for its children
//! may hold no process itself, so the agent first moves into a leaf group.

use std::path::Path;
use std::{fs, io};

use mpictl_proto::v1::Controller;
use mpictl_shepherd::cgroup::files::{self, set, text};
use mpictl_shepherd::cgroup::{CgroupError, name};

/// The name of the leaf group. An agent that starts in such a group treats the group above as its
/// own.
pub const LEAF: &str = "mpictl-agent";
const SUBTREE: &str = "cgroup.subtree_control";

/// Whether this is the machine's root group, which may both hold processes and enable controllers.
/// The root of a container's namespace may not.
pub fn is_root(group: &Path) -> bool {
    !group.join("cgroup.type").exists()
}

pub fn holds_no_other_process(group: &Path) -> bool {
    files::pids(group).iter().all(|pid| *pid == std::process::id())
}

/// Enables the controllers for the children of `group`.
pub fn enable_controllers(group: &Path, controllers: &[Controller]) -> Result<(), CgroupError> {
    controllers.iter().try_for_each(|each| set(group, SUBTREE, format_args!("+{}", name(*each))))
}

/// Moves this process, and no other, from `own` into the leaf.
pub fn move_to_leaf(own: &Path) -> Result<(), CgroupError> {
    if !holds_no_other_process(own) {
        return Err(CgroupError::of("divide", own)(io::Error::other("other processes are in it")));
    }
    let leaf = own.join(LEAF);
    if !leaf.exists() {
        files::make(&leaf)?;
    }
    set(&leaf, "cgroup.procs", 0)
}

/// Moves this process back into `own`, and leaves that group as it was found, so that a process can
/// be put in it again. Does nothing while other processes or groups are there.
pub fn move_back(own: &Path) -> Result<(), CgroupError> {
    let leaf = own.join(LEAF);
    if !holds_no_other_process(&leaf) || files::children(own).any(|child| child != leaf) {
        return Ok(());
    }
    for controller in text(own, SUBTREE).split_whitespace() {
        set(own, SUBTREE, format_args!("-{controller}"))?;
    }
    set(own, "cgroup.procs", 0)?;
    fs::remove_dir(&leaf).map_err(CgroupError::of("remove", &leaf))
}

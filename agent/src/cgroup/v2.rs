//! Divides the agent's cgroup under v2, where a group that hands controllers to its children may
//! hold no process itself.

use std::path::Path;
use std::{fs, io};

use mpictl_proto::v1::Controller;
use mpictl_shepherd::cgroup::files::{self, set, text};
use mpictl_shepherd::cgroup::{CgroupError, name};

/// Where an agent goes to leave its own group empty. One that starts there owns the group above.
pub const LEAF: &str = "mpictl-agent";
const SUBTREE: &str = "cgroup.subtree_control";

/// The rule spares the machine's root group, but not the root of a container's namespace.
pub fn is_root(group: &Path) -> bool {
    !group.join("cgroup.type").exists()
}

pub fn holds_no_other_process(group: &Path) -> bool {
    files::pids(group).iter().all(|pid| *pid == std::process::id())
}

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

/// Leaves `own` as it was found, so that a process can be put in it again, unless it is in use.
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

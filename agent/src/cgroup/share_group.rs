//! Makes and removes a share's group in one hierarchy.
//!
//! The agent that made it and the share's shepherd each hold a shared lock on its directory. A
//! group that nobody holds has lost both, so any agent of the same user may clear it away.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use mpictl_common::ids::AttemptId;
use mpictl_shepherd::process_tree::{self, Process};

pub use super::files::Lock;
use super::files::{hold, remove};
use super::{CgroupError, files};
use crate::store::random_incarnation;

const PREFIX: &str = "mpictl-";
/// How long to try to remove a group. One that stays busy for longer holds a process that is stuck
/// in the kernel.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between tries at removal. A killed process keeps its group busy until it has freed its
/// memory.
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// How often to try to make a group. A try fails only if a sweep finds the group in the instant
/// before it is locked.
const MAKE_TRIES: usize = 8;

/// Returns a name for a share's group. It has a random part, because several agents beneath one
/// group may each have a share of the same attempt.
pub(super) fn new_name(id: AttemptId) -> String {
    format!("{PREFIX}{id}-{}", random_incarnation())
}

fn is_share_group(group: &Path) -> bool {
    let id = || group.file_name()?.to_str()?.strip_prefix(PREFIX)?.split_once('-');
    id().is_some_and(|(id, _)| id.parse::<AttemptId>().is_ok())
}

/// Makes the group, and locks it against sweeps.
pub(super) fn make(group: &Path) -> Result<Lock, CgroupError> {
    let attempt = || files::make(group).and_then(|()| hold(group));
    for _ in 1..MAKE_TRIES {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome,
        }
    }
    attempt()
}

/// Destroys the shares' groups in `parent` that belong to our user and that nobody has locked.
pub(super) fn sweep(parent: &Path) {
    let us = nix::unistd::geteuid().as_raw();
    for group in files::children(parent).filter(|group| is_share_group(group)) {
        let Ok(directory) = File::open(&group) else { continue };
        if directory.metadata().is_ok_and(|it| it.uid() == us) && directory.try_lock().is_ok() {
            // What cannot be removed now is tried again at the next start.
            let _ = destroy(&group);
        }
    }
}

/// Kills everything in a share's group and removes it, blocking until that is done. The group may
/// be gone already.
pub fn destroy(group: &Path) -> Result<(), CgroupError> {
    // The path may come from a damaged record.
    if !is_share_group(group) {
        return Ok(());
    }
    let start = Instant::now();
    loop {
        match remove(group) {
            Err(error)
                if error.kind() == ErrorKind::ResourceBusy && start.elapsed() < DESTROY_TIMEOUT => {
            }
            outcome => return outcome.map_err(CgroupError::of("remove the cgroup", group)),
        }
        kill(group, DESTROY_TIMEOUT.saturating_sub(start.elapsed()));
        std::thread::sleep(RETRY_PAUSE);
    }
}

fn kill(group: &Path, timeout: Duration) {
    // Where the kernel has either file, forks cannot outrun the killing.
    let _ = files::set(group, "cgroup.kill", 1).or_else(|_| files::set(group, "pids.max", 0));
    process_tree::kill_all(|| members(group), timeout);
}

/// Lists the processes in a group and beneath it. The pids are read twice, in case one was reused
/// before its process was identified.
fn members(group: &Path) -> Vec<Process> {
    let mut found: Vec<_> = files::pids(group).into_iter().filter_map(Process::identify).collect();
    let mut still = files::pids(group);
    still.sort_unstable();
    found.retain(|process| still.binary_search(&process.pid).is_ok());
    found.extend(files::children(group).flat_map(|child| members(&child)));
    found
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::JobId;

    use super::*;

    #[test]
    fn a_sweep_takes_only_the_groups_of_shares_that_nobody_holds() {
        let parent = tempfile::tempdir().unwrap();
        let id = AttemptId { job: JobId::random().unwrap(), attempt: 1 };
        let names = [new_name(id), new_name(id), "mpictl-agent".into(), "mpictl-a-b".into()];
        let groups = names.map(|name| parent.path().join(name));
        groups.iter().for_each(|group| drop(make(group).unwrap()));
        let _held = hold(&groups[1]).unwrap();
        sweep(parent.path());
        assert_eq!(groups.map(|group| group.exists()), [false, true, true, true]);
    }
}

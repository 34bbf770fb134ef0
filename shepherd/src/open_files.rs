//! Finds the files in a directory that a job's processes are writing.

use std::path::{Path, PathBuf};

use procfs::process::{FDPermissions, FDTarget, Process};

use crate::process_tree;

/// Lists the files beneath `dir` that processes below `shepherd` have open for writing, by their paths
/// within it. `dir` must lead through no link.
pub fn being_written(dir: &Path, shepherd: u32) -> Vec<PathBuf> {
    let processes = process_tree::descendants(shepherd).into_iter();
    let descriptors = processes.filter_map(|it| Process::new(it.pid as i32).ok()?.fd().ok());
    let writable =
        descriptors.flatten().flatten().filter(|it| it.mode().contains(FDPermissions::WRITE));
    let within = writable.filter_map(|descriptor| match descriptor.target {
        FDTarget::Path(path) => Some(path.strip_prefix(dir).ok()?.to_owned()),
        _ => None,
    });
    within.collect()
}

//! Removes the shared memory that killed ranks had no chance to remove.
//!
//! A file counts as theirs if it appeared after the share began, belongs to the job's user, and was
//! mapped shared or open for both reading and writing in one of the job's processes, as `shm_open`
//! leaves it. It is spared if any other process that we can see still uses it so.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;

pub struct SharedMemory {
    dir: PathBuf,
    /// Inode numbers from before the first rank.
    earlier: HashSet<u64>,
    attributed: HashSet<PathBuf>,
}

impl SharedMemory {
    pub fn watch(dir: &Path) -> Self {
        let earlier = entries(dir).map(|entry| entry.ino()).collect();
        // The kernel names files without symbolic links.
        let dir = dir.canonicalize().unwrap_or_else(|_| dir.into());
        Self { dir, earlier, attributed: HashSet::new() }
    }

    /// `job` lists the job's live processes, and is called only if there is a file to ask about.
    pub fn inspect(&mut self, job: impl FnOnce() -> Vec<u32>) {
        let ours = |found: fs::Metadata| found.is_file() && found.uid() == geteuid().as_raw();
        let new: HashSet<_> = entries(&self.dir)
            .filter(|entry| {
                !self.earlier.contains(&entry.ino()) && entry.metadata().is_ok_and(ours)
            })
            .map(|entry| entry.path())
            .collect();
        if !new.is_empty() {
            self.attributed.extend(job().into_iter().flat_map(used_by).filter(|f| new.contains(f)));
        }
    }

    /// `others` lists the processes that are left, and is called only if there is a file to remove.
    pub fn remove(&mut self, others: impl FnOnce() -> Vec<u32>) {
        self.attributed.retain(|file| file.exists());
        if !self.attributed.is_empty() {
            for file in others().into_iter().flat_map(used_by) {
                self.attributed.remove(&file);
            }
        }
        for file in self.attributed.drain() {
            // Another share on this host may have got there first.
            let _ = fs::remove_file(file);
        }
    }
}

fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

fn used_by(pid: u32) -> Vec<PathBuf> {
    const READ_WRITE: u32 = 0o600;
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mapped = maps.lines().filter_map(|line| {
        let shared = line.split(' ').nth(1)?.ends_with('s');
        line.find('/').filter(|_| shared).map(|start| PathBuf::from(&line[start..]))
    });
    // The mode of such a link shows how the file was opened.
    let open = entries(format!("/proc/{pid}/fd"))
        .filter(|link| link.metadata().is_ok_and(|link| link.mode() & READ_WRITE == READ_WRITE))
        .filter_map(|link| fs::read_link(link.path()).ok());
    mapped.chain(open).collect()
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn only_new_files_that_the_job_alone_shared_are_removed() {
        let dir = tempfile::tempdir().unwrap();
        let share = |name| File::create_new(dir.path().join(name)).unwrap();
        let us = || vec![std::process::id()];
        let older = share("older");
        let mut memory = SharedMemory::watch(dir.path());
        drop(share("unrelated"));
        let (segment, _still_used) = (share("segment"), share("still-used"));
        let result = File::create(dir.path().join("result")).unwrap();
        memory.inspect(us);
        drop((older, segment, result));
        memory.remove(us);
        let mut left: Vec<_> = entries(&dir).map(|entry| entry.file_name()).collect();
        left.sort();
        assert_eq!(left, ["older", "result", "still-used", "unrelated"]);
    }
}

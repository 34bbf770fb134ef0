//! Where the PMIx library and Open MPI keep their files. Nothing is made until a rank connects.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::PathBuf;

use mpictl_storage::remove_tree;

use crate::shared_memory::shared_memory_dir;

pub struct Scratch {
    pub job_dir: PathBuf,
}

impl Scratch {
    pub fn directory(&self) -> PathBuf {
        self.job_dir.join(".pmix")
    }

    /// Returns this share's own directory for Open MPI's shared memory. Open MPI names those files
    /// so that two agents on one host would otherwise share them.
    pub fn shared_memory(&self) -> PathBuf {
        self.directory().join("shm")
    }

    /// Makes the directories. Shared memory goes under `/dev/shm`, or into the job directory if
    /// `/dev/shm` is missing or someone has taken the name.
    pub fn make(&self) -> io::Result<ScratchGuard> {
        let mut private = DirBuilder::new();
        private.mode(0o700).create(self.directory())?;
        let twin = shared_memory_dir(&self.job_dir).filter(|twin| private.create(twin).is_ok());
        let made = ScratchGuard([Some(self.directory()), twin.clone()]);
        match twin {
            Some(twin) => symlink(twin, self.shared_memory())?,
            None => private.create(self.shared_memory())?,
        }
        Ok(made)
    }
}

/// Removes the directories when it is dropped.
pub struct ScratchGuard([Option<PathBuf>; 2]);

impl Drop for ScratchGuard {
    fn drop(&mut self) {
        // The agent removes whatever this cannot.
        self.0.iter().flatten().for_each(|directory| _ = remove_tree(directory));
    }
}

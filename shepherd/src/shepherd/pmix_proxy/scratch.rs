//! Where the PMIx library and Open MPI keep their files. Nothing is made until a rank connects.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::PathBuf;

use crate::shared_memory::memory_twin;

pub struct Scratch {
    pub job_dir: PathBuf,
}

impl Scratch {
    pub fn directory(&self) -> PathBuf {
        self.job_dir.join(".pmix")
    }

    /// Open MPI names these files so that two agents on one host would share them.
    pub fn shared_memory(&self) -> PathBuf {
        self.directory().join("shm")
    }

    /// Falls back on the job directory if /dev/shm is missing, or someone has taken the name.
    pub fn make(&self) -> io::Result<ScratchGuard> {
        let mut private = DirBuilder::new();
        private.mode(0o700).create(self.directory())?;
        let twin = memory_twin(&self.job_dir).filter(|twin| private.create(twin).is_ok());
        let made = ScratchGuard([Some(self.directory()), twin.clone()]);
        match twin {
            Some(twin) => symlink(twin, self.shared_memory())?,
            None => private.create(self.shared_memory())?,
        }
        Ok(made)
    }
}

pub struct ScratchGuard([Option<PathBuf>; 2]);

impl Drop for ScratchGuard {
    fn drop(&mut self) {
        // The agent removes whatever this cannot.
        self.0.iter().flatten().for_each(|directory| _ = fs::remove_dir_all(directory));
    }
}

//! Where the PMIx library and Open MPI keep their files. Nothing is made until a rank connects.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

/// The directory in memory that goes with a job directory. Whoever removes one removes the other.
pub fn memory_twin(job_dir: &Path) -> Option<PathBuf> {
    let name =
        job_dir.file_name().filter(|name| name.as_encoded_bytes().starts_with(b"mpictl-"))?;
    Some(Path::new("/dev/shm").join(name))
}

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
    pub fn make(&self) -> io::Result<Made> {
        let mut private = DirBuilder::new();
        private.mode(0o700).create(self.directory())?;
        let twin = memory_twin(&self.job_dir).filter(|twin| private.create(twin).is_ok());
        let made = Made([Some(self.directory()), twin.clone()]);
        match twin {
            Some(twin) => symlink(twin, self.shared_memory())?,
            None => private.create(self.shared_memory())?,
        }
        Ok(made)
    }
}

pub struct Made([Option<PathBuf>; 2]);

impl Drop for Made {
    fn drop(&mut self) {
        // The agent removes whatever this cannot.
        self.0.iter().flatten().for_each(|directory| _ = fs::remove_dir_all(directory));
    }
}

//! The directory where the PMIx library and Open MPI keep their files. It is not made until a rank connects.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mpictl_storage::remove_tree;
use nix::unistd::{AccessFlags, access};

use crate::shared_memory;

/// One share's directory. It is removed when this is dropped, and the agent removes whatever is left.
#[derive(Default)]
pub struct Scratch {
    pub path: PathBuf,
    is_made: bool,
}

impl Scratch {
    /// Chooses the path. Call it as the job's user.
    ///
    /// It lies under `/dev/shm` if that can be written. Ranks map files there, and ranks in containers share
    /// `/dev/shm` even where each has a `/tmp` of its own.
    pub fn choose(job_dir: &Path) -> Self {
        let is_usable =
            access(shared_memory::DIRECTORY, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
        let shared = shared_memory::new_directory(job_dir).filter(|_| is_usable);
        Self { path: shared.unwrap_or_else(|| job_dir.join(".pmix")), is_made: false }
    }

    /// Makes the directory, unless an earlier call has.
    pub fn make(&mut self) -> io::Result<()> {
        if !self.is_made {
            let explain = |error| io::Error::other(format!("cannot make {:?}: {error}", self.path));
            DirBuilder::new().mode(0o700).create(&self.path).map_err(explain)?;
            self.is_made = true;
        }
        Ok(())
    }

    /// Removes the files. The directory stays, since other users have seen its name by now.
    pub fn empty(&self) {
        let entries = self.is_made.then(|| fs::read_dir(&self.path).ok()).flatten();
        entries.into_iter().flatten().flatten().for_each(|entry| _ = remove_tree(&entry.path()));
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.is_made {
            let _ = remove_tree(&self.path);
        }
    }
}

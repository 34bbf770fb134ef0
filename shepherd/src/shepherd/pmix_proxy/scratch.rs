//! The directory where the PMIx library and Open MPI keep their files. It is not made until a rank connects.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mpictl_storage::remove_tree;
use nix::unistd::{AccessFlags, access};

use crate::shared_memory::{self, shared_memory_dir};

/// Returns the share's directory. Call it as the job's user.
///
/// It lies under `/dev/shm` if that can be written. Ranks map files there, and ranks in containers share
/// `/dev/shm` even where each has a `/tmp` of its own.
pub fn directory(job_dir: &Path) -> PathBuf {
    let is_usable = access(shared_memory::DIRECTORY, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
    shared_memory_dir(job_dir).filter(|_| is_usable).unwrap_or_else(|| job_dir.join(".pmix"))
}

/// The directory once it exists. It is removed when this is dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    /// Makes the directory. One that is already there may be another user's, so that is an error.
    pub fn make(directory: &Path) -> io::Result<Self> {
        let explain = |error| io::Error::other(format!("cannot make {directory:?}: {error}"));
        DirBuilder::new().mode(0o700).create(directory).map_err(explain)?;
        Ok(Self(directory.into()))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // The agent removes whatever this cannot.
        let _ = remove_tree(&self.0);
    }
}

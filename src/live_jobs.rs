//! How other commands find a job whose coordinator lives inside a `run`: by a Unix socket, named
//! after the job, in a directory that only the user can enter.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::temp_dir;
use nix::unistd::geteuid;
use tokio::net::{UnixListener, UnixStream};

use crate::profile::path_variable;

/// A socket that is younger than this is never removed, since a new one refuses connections between
/// `bind` and `listen`.
const MIN_DEAD_AGE: Duration = Duration::from_secs(2);

/// The directory of the user's live jobs' sockets.
pub struct Directory(PathBuf);

/// Removes a job's socket when dropped.
pub struct Entry(PathBuf);

impl Directory {
    /// Opens the user's directory, and makes it if it is missing. Fails if others can enter it.
    pub fn open() -> io::Result<Self> {
        // After `su`, XDG_RUNTIME_DIR may still be the former user's.
        let runtime = path_variable("XDG_RUNTIME_DIR")
            .filter(|path| path.metadata().is_ok_and(|found| found.uid() == geteuid().as_raw()));
        Self::at(match runtime {
            Some(runtime) => runtime.join("mpictl"),
            None => temp_dir::usable().join(format!("mpictl-{}", geteuid())),
        })
    }

    fn at(path: PathBuf) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let found = path.symlink_metadata()?;
        if found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0 {
            Ok(Self(path))
        } else {
            Err(io::Error::other(format!("{} is not a private directory", path.display())))
        }
    }

    /// Makes the job's socket.
    pub fn publish(&self, job: JobId) -> io::Result<(UnixListener, Entry)> {
        let path = self.0.join(job.to_string());
        Ok((UnixListener::bind(&path)?, Entry(path)))
    }

    /// Returns the job's socket, if a `run` is behind it. A dead socket is removed.
    pub async fn find(&self, job: JobId) -> Option<PathBuf> {
        let path = self.0.join(job.to_string());
        match UnixStream::connect(&path).await.map_err(|error| error.kind()) {
            Ok(_) | Err(ErrorKind::WouldBlock) => Some(path),
            Err(ErrorKind::ConnectionRefused) if !is_young(&path) => {
                drop(Entry(path));
                None
            }
            Err(_) => None,
        }
    }

    /// Lists every live job's socket. Those that killed runs have left are removed on the way.
    pub async fn sweep(&self) -> Vec<(JobId, PathBuf)> {
        let mut live = Vec::new();
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if let Some(job) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                live.extend(self.find(job).await.map(|path| (job, path)));
            }
        }
        live
    }
}

fn is_young(path: &Path) -> bool {
    let made = path.metadata().and_then(|found| found.modified());
    made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age < MIN_DEAD_AGE))
}

impl Drop for Entry {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use nix::sys::stat::utimes;
    use nix::sys::time::TimeVal;

    use super::*;

    #[tokio::test]
    async fn a_sweep_keeps_live_sockets_and_removes_dead_ones() {
        let root = tempfile::tempdir().unwrap();
        let directory = Directory::at(root.path().join("jobs")).unwrap();
        let (live, dead) = (JobId::from_bits(1), JobId::from_bits(2));
        let (_listener, entry) = directory.publish(live).unwrap();
        let (_, left) = directory.publish(dead).unwrap();
        utimes(&left.0, &TimeVal::new(1, 0), &TimeVal::new(1, 0)).unwrap();

        assert_eq!(directory.sweep().await, [(live, entry.0.clone())]);
        assert!(!left.0.exists());
        drop(entry);
        assert_eq!(directory.find(live).await, None);
    }

    #[test]
    fn a_shared_or_linked_directory_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let (real, link) = (root.path().join("real"), root.path().join("link"));
        Directory::at(real.clone()).unwrap();
        symlink(&real, &link).unwrap();
        assert!(Directory::at(link).is_err());
        fs::set_permissions(&real, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(Directory::at(real).is_err());
    }
}

//! Chooses where temporary files go. `TMPDIR` often names a directory of another host or of a job that
//! has ended, so mpictl's own small files do not depend on it.

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

/// The directories that stand in for `TMPDIR`, best first.
const FALLBACKS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// Returns `TMPDIR`, or `/tmp` if that is empty or unset. A job's own files go only here.
pub fn preferred() -> PathBuf {
    Some(std::env::temp_dir()).filter(|dir| dir != Path::new("")).unwrap_or_else(|| "/tmp".into())
}

/// Lists the preferred directory, and then those that stand in for it.
pub fn candidates() -> impl Iterator<Item = PathBuf> {
    [preferred()].into_iter().chain(FALLBACKS.map(PathBuf::from))
}

/// Returns the first candidate that this process may write in, or else the preferred directory.
pub fn usable() -> PathBuf {
    let is_usable =
        |dir: &PathBuf| dir.is_dir() && access(dir, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
    candidates().find(is_usable).unwrap_or_else(preferred)
}

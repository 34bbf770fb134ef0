//! Reads and writes the kernel's cgroup files. Errors name the operation, the path and the value.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}: {cause}")]
pub struct CgroupError {
    action: String,
    path: PathBuf,
    cause: io::Error,
}

impl CgroupError {
    /// Returns a function for `map_err` that adds the action and the path to an error.
    pub fn of(action: impl Display, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { action: action.to_string(), path: path.to_owned(), cause }
    }

    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }
}

/// Makes a group. Whatever the umask, the job's user may read it and may not add to it.
pub fn make(group: &Path) -> Result<(), CgroupError> {
    let made = DirBuilder::new().mode(0o755).create(group);
    made.and_then(|()| fs::set_permissions(group, Permissions::from_mode(0o755)))
        .map_err(CgroupError::of("make the cgroup", group))
}

/// Opens one of a group's files for writing.
pub fn open(group: &Path, file: &str) -> Result<File, CgroupError> {
    let path = group.join(file);
    File::options().write(true).open(&path).map_err(CgroupError::of("open", &path))
}

/// Writes a value to one of a group's files.
pub fn set(group: &Path, file: &str, value: impl Display) -> Result<(), CgroupError> {
    // The kernel takes each write as a whole value.
    let value = value.to_string();
    let written = open(group, file)?.write_all(value.as_bytes());
    written.map_err(CgroupError::of(format!("write {value:?} to"), &group.join(file)))
}

/// Writes a value like [`set`]. Returns false if this kernel has no such file.
pub fn set_if_present(group: &Path, file: &str, value: impl Display) -> Result<bool, CgroupError> {
    match set(group, file, value) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// Reads one of a group's files. The text is empty if it cannot be read.
pub fn text(group: &Path, file: &str) -> String {
    fs::read_to_string(group.join(file)).unwrap_or_default()
}

/// Reads a file that holds one number.
pub fn number(group: &Path, file: &str) -> Option<u64> {
    text(group, file).trim().parse().ok()
}

/// Finds a value among lines of `KEY NUMBER`. A missing key gives 0.
pub fn counter(text: &str, key: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}

/// Lists a group's processes. One of another pid namespace is listed as 0, or not at all.
pub fn pids(group: &Path) -> Vec<u32> {
    text(group, "cgroup.procs").lines().filter_map(|line| line.parse().ok()).collect()
}

/// Lists the groups directly beneath this one.
pub fn children(group: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|entry| entry.path())
}

/// Removes the group and those beneath it, if they are empty.
pub fn remove(group: &Path) -> io::Result<()> {
    let outcome = fs::remove_dir(group).or_else(|_| {
        children(group).try_for_each(|child| remove(&child))?;
        fs::remove_dir(group)
    });
    outcome
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Keeps an agent's sweep from removing a group, until it is dropped.
pub struct Lock {
    _directory: File,
}

/// Locks a group against sweeps. Fails with `NotFound` if a sweep came first.
pub fn hold(group: &Path) -> Result<Lock, CgroupError> {
    let lock = || {
        let directory = File::open(group)?;
        // Any user can lock the directory, so this never waits.
        if directory.try_lock_shared().is_err() {
            let _ = fs::remove_dir(group);
        }
        fs::metadata(group).map(|_| Lock { _directory: directory })
    };
    lock().map_err(CgroupError::of("lock the cgroup", group))
}

//! Removes a local directory tree that a job has made, however deep it is.
//!
//! The agent calls this as root while the job's user may still be changing the tree. So every step
//! is relative to an open directory, and no link is followed. Only one directory is open at a time,
//! and no call is recursive, so neither the limit on open files nor the stack limits the depth.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, fstat, openat, unlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A directory on the way from the top of the tree to the one that is being emptied.
struct Level {
    name: CString,
    /// Its device and inode, by which it is recognised on the way back up.
    identity: (u64, u64),
    /// The directories in it that are still to be removed.
    pending: Vec<CString>,
}

/// Removes `path` and all that is beneath it, whatever permissions its owner left on it. A link is
/// removed and not followed, and a missing path is no error. After an error it removes what else it
/// can, and returns the first one.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let top = CString::new(path.as_os_str().as_bytes())?;
    if !unlink_unless_directory(CWD, &top)? {
        return Ok(());
    }
    let mut errors = FirstError(Ok(()));
    if let Some((dir, level)) = enter(CWD, top.clone(), &mut errors) {
        remove_subdirectories(dir, level, &mut errors)?;
    }
    errors.note(unlinkat(CWD, &top, AtFlags::REMOVEDIR));
    Ok(errors.0?)
}

/// Keeps the first error. It is no error that something is gone already.
struct FirstError(Result<(), Errno>);

impl FirstError {
    fn note<T>(&mut self, result: Result<T, Errno>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Errno::NOENT) => {}
            Err(errno) => self.0 = self.0.and(Err(errno)),
        }
        None
    }
}

/// Removes the pending directories of `level`, which is open as `dir`. It fails at once only if it
/// cannot find its way back up.
fn remove_subdirectories(
    mut dir: OwnedFd,
    mut level: Level,
    errors: &mut FirstError,
) -> io::Result<()> {
    let mut above = Vec::new();
    loop {
        if let Some(name) = level.pending.pop() {
            if let Some((inner_dir, inner)) = enter(dir.as_fd(), name, errors) {
                dir = inner_dir;
                above.push(std::mem::replace(&mut level, inner));
            }
        } else if let Some(parent) = above.pop() {
            dir = openat(&dir, c"..", DIRECTORY, Mode::empty())?;
            if identity(&dir)? != parent.identity {
                return Err(io::Error::other("a directory in it was moved during the removal"));
            }
            errors.note(unlinkat(&dir, &level.name, AtFlags::REMOVEDIR));
            level = parent;
        } else {
            return Ok(());
        }
    }
}

/// Opens a directory, removes everything in it but directories, and lists those.
fn enter(
    parent: BorrowedFd<'_>,
    name: CString,
    errors: &mut FirstError,
) -> Option<(OwnedFd, Level)> {
    // chmod would follow a link that the job has just swapped in. That is safe, because root skips
    // it, and any other caller is the job's own user. If it was needed and fails, so does a later step.
    if !geteuid().is_root() {
        let _ = chmodat(parent, &name, Mode::RWXU, AtFlags::empty());
    }
    let dir = errors.note(openat(parent, &name, DIRECTORY, Mode::empty()))?;
    let mut level = Level { name, identity: errors.note(identity(&dir))?, pending: Vec::new() };
    for entry in errors.note(Dir::read_from(&dir))? {
        let Some(entry) = errors.note(entry) else { break };
        let name = entry.file_name();
        if !matches!(name.to_bytes(), b"." | b"..")
            && errors.note(unlink_unless_directory(dir.as_fd(), name)) == Some(true)
        {
            level.pending.push(name.to_owned());
        }
    }
    Some((dir, level))
}

/// Removes a file or a link. Returns true, and removes nothing, if it is a directory.
fn unlink_unless_directory(parent: BorrowedFd<'_>, name: &CStr) -> Result<bool, Errno> {
    match unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(false),
        Err(Errno::ISDIR) => Ok(true),
        // A directory that we may not remove can still be emptied.
        Err(errno) => {
            openat(parent, name, DIRECTORY, Mode::empty()).map(|_| true).map_err(|_| errno)
        }
    }
}

fn identity(dir: &OwnedFd) -> Result<(u64, u64), Errno> {
    fstat(dir).map(|status| (status.st_dev, status.st_ino))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rustix::fs::{mkdirat, symlinkat};

    use super::*;

    #[test]
    fn a_tree_of_10_000_levels_goes_and_what_its_links_name_stays() {
        // On a disk, the removal can take a minute.
        let temp = tempfile::tempdir_in("/dev/shm").unwrap();
        let (tree, other) = (temp.path().join("tree"), temp.path().join("other"));
        fs::create_dir_all(other.join("kept")).unwrap();
        fs::create_dir(&tree).unwrap();
        let mut dir = openat(CWD, &tree, DIRECTORY, Mode::empty()).unwrap();
        for depth in 0..10_000 {
            if depth % 1000 == 0 {
                symlinkat(&other, &dir, "link").unwrap();
                mkdirat(&dir, "closed", Mode::empty()).unwrap();
            }
            mkdirat(&dir, "d", Mode::RWXU).unwrap();
            dir = openat(&dir, "d", DIRECTORY, Mode::empty()).unwrap();
        }
        drop(dir);
        remove_tree(&tree).unwrap();
        remove_tree(&tree).unwrap();
        assert!(!tree.exists() && other.join("kept").exists());
    }
}

//! Makes and removes job directories. Each is private to the job's user, and lies directly under
//! a temporary directory, where that user can reach it. Once the user has it, the agent trusts
//! nothing inside it.
//!
//! A stateful agent finds its directories again through its records. A stateless one leaves only
//! the directory's name, `mpictl-AGENTUID-JOB.ATTEMPT-RANDOM-NODE`, and holds a lock on it, so that
//! any later agent can tell that it is abandoned.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_shepherd::{remove_tree, shared_memory};
use nix::unistd::Uid;
use rustix::fs::{CWD, Mode, OFlags, openat};

use super::strays::ShareMarks;

/// How often to try to make a directory. A try fails only if a sweep finds the directory in the
/// instant before it is locked.
const CREATE_TRIES: usize = 4;
/// The bit of its mode that a directory has until it is locked. No rank has used such a directory, and
/// its share may be alive in another.
const UNUSED: u32 = 0o1000;

/// Chooses an unguessable path for the job directory of a stateful agent. No sweep touches it.
pub fn recorded_path(temp: &Path, id: AttemptId) -> io::Result<PathBuf> {
    std::path::absolute(temp.join(format!("mpictl-job-{id}-{:012x}", random()?)))
}

/// Makes the directory, which must not exist, and opens it.
pub fn create(path: &Path) -> io::Result<File> {
    DirBuilder::new().mode(0o700).create(path)?;
    open(path)
}

/// Makes a directory that is swept once the returned file has been closed.
pub fn create_locked(temp: &Path, id: AttemptId, node: &NodeName) -> io::Result<(PathBuf, File)> {
    for _ in 0..CREATE_TRIES {
        let name = format!("mpictl-{}-{id}-{:012x}-{node:.128}", Uid::effective(), random()?);
        let path = std::path::absolute(temp.join(name))?;
        DirBuilder::new().mode(0o700 | UNUSED).create(&path)?;
        let dir = match open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        // A file system without locks keeps sweeps out too.
        let taken = matches!(dir.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        if !taken && path.exists() {
            dir.set_permissions(fs::Permissions::from_mode(0o700))?;
            return Ok((path, dir));
        }
        // The process may exit before the sweep has removed it.
        let _ = fs::remove_dir(path);
    }
    Err(io::Error::other("another process keeps removing it"))
}

/// Removes the directories that crashed stateless agents of our uid left in `temp`. It first calls
/// `before` with each directory and the marks of its share. Any user can forge a name, so the marks
/// carry the uid that owns the directory.
pub fn sweep(temp: &Path, before: impl Fn(&Path, ShareMarks)) {
    let us = Uid::effective();
    let prefix = format!("mpictl-{us}-");
    let abandoned = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let (id, rest) = name.to_str()?.strip_prefix(&prefix)?.split_once('-')?;
        let (id, node) = (id.parse().ok()?, rest.split_once('-')?.1.parse().ok()?);
        let dir = open(&entry.path()).ok()?;
        let uid = dir.metadata().ok()?.uid();
        let ours = us.is_root() || uid == us.as_raw();
        (ours && dir.try_lock().is_ok()).then_some((dir, ShareMarks { id, node, uid }))
    };
    for entry in fs::read_dir(temp).into_iter().flatten().flatten() {
        if let Some((lock, marks)) = abandoned(&entry) {
            if lock.metadata().is_ok_and(|found| found.mode() & UNUSED == 0) {
                before(&entry.path(), marks);
            }
            // What cannot be removed now is tried again at the next start.
            let _ = remove(&entry.path());
        }
    }
}

/// Removes a job directory and its shared memory without following links, whatever permissions the
/// job left on them.
pub fn remove(path: &Path) -> io::Result<()> {
    for directory in shared_memory::directories_of(path) {
        // A failure here must not keep the job directory.
        let _ = remove_tree(&directory);
    }
    remove_tree(path)
}

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

fn open(path: &Path) -> io::Result<File> {
    Ok(openat(CWD, path, DIRECTORY, Mode::empty())?.into())
}

fn random() -> io::Result<u64> {
    Ok(getrandom::u64()? >> 16)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::os::unix::fs::symlink;
    use std::sync::mpsc::channel;

    use mpictl_common::ids::JobId;

    use super::*;

    #[test]
    fn removal_follows_no_link_and_minds_no_permission() {
        let temp = tempfile::tempdir().unwrap();
        let (job, other) = (temp.path().join("job"), temp.path().join("other"));
        fs::create_dir_all(job.join("closed/inner")).unwrap();
        fs::create_dir_all(other.join("kept")).unwrap();
        symlink(&other, job.join("closed/link")).unwrap();
        fs::set_permissions(job.join("closed"), fs::Permissions::from_mode(0o000)).unwrap();
        remove(&job).unwrap();
        symlink(&other, &job).unwrap();
        remove(&job).unwrap();
        remove(&job).unwrap();
        assert!(!job.exists() && other.join("kept").exists());
    }

    #[test]
    fn a_sweep_that_meets_a_directory_being_made_leaves_its_share_alone() {
        let temp = tempfile::tempdir().unwrap();
        let (id, node) =
            (AttemptId { job: JobId::from_bits(1), attempt: 1 }, "n1".parse().unwrap());
        let (dir, (stop, stopped), (taken, seen)) = (temp.path().to_owned(), channel(), channel());
        mpictl_common::task::thread("sweep", move || {
            while stopped.try_recv().is_err() {
                // A directory that its maker has removed is unlocked too.
                sweep(&dir, |path, _| taken.send(path.exists()).unwrap());
            }
        })
        .unwrap();
        for _ in 0..2000 {
            if let Ok((path, _lock)) = create_locked(temp.path(), id, &node) {
                fs::remove_dir(path).unwrap();
            }
        }
        stop.send(()).unwrap();
        assert!(!seen.iter().any(|was_there| was_there));
        assert_eq!(fs::read_dir(temp.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_sweep_takes_only_abandoned_directories() {
        let temp = tempfile::tempdir().unwrap();
        let id = AttemptId { job: JobId::random().unwrap(), attempt: 2 };
        let node: NodeName = "rack-1".parse().unwrap();
        let (made, _lock) = create_locked(temp.path(), id, &node).unwrap();
        let name = made.file_name().unwrap().to_str().unwrap();
        remove(&made).unwrap();
        let [abandoned, held, recorded] = [
            temp.path().join(name),
            temp.path().join(format!("{name}0")),
            recorded_path(temp.path(), id).unwrap(),
        ];
        let dirs = [&abandoned, &held, &recorded].map(|path| create(path).unwrap());
        dirs[1].try_lock_shared().unwrap();

        let seen = RefCell::new(Vec::new());
        sweep(temp.path(), |_, marks| seen.borrow_mut().push((marks.id, marks.node)));
        assert_eq!(seen.into_inner(), [(id, node)]);
        assert!(!abandoned.exists() && held.exists() && recorded.exists());
    }
}

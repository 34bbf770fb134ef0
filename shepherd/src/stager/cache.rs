//! Keeps one user's input files on a node for later jobs, named by their checksums.
//!
//! An archive is kept unpacked, in `CHECKSUM.unpacked/whole/files`. A job locks `CHECKSUM.unpacked` while
//! it uses that: with others to copy from it, and alone to fill or remove it.
//!
//! Any number of jobs may use the cache at once. None depends on it: a file that is missing, damaged
//! or too large is fetched from the coordinator.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use mpictl_common::files::Digest;
use mpictl_storage::remove_tree;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use super::unpacked::{self, Origin};

/// The least number of bytes that a file counts for against the limit.
const SMALLEST_CHARGE: u64 = 4096;
const UNPACKED_SUFFIX: &str = ".unpacked";
/// How long to wait for another job that is unpacking the same archive. That one may be stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const LOCK_POLL: Duration = Duration::from_millis(20);

/// Opens the user's cache directory `parent/UID`, and makes it if need be. The user may be unable to
/// enter `parent`, so call this before giving up privileges.
pub fn open_for(parent: &Path, uid: u32) -> io::Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
    let path = parent.join(uid.to_string());
    let made = DirBuilder::new().mode(0o700).create(&path).is_ok();
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let dir = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
    if made {
        std::os::unix::fs::fchown(&dir, Some(uid), None)?;
    }
    if dir.metadata()?.uid() != uid {
        return Err(io::Error::other("it belongs to another user"));
    }
    Ok(dir.into())
}

/// One user's cache directory, which holds at most `limit` bytes.
pub struct Cache<'a> {
    pub dir: &'a Path,
    pub limit: u64,
}

/// Verified content that could be cached: `size` bytes of the file at `path`, from `start` on.
pub struct Source<'a> {
    pub digest: Digest,
    pub path: &'a Path,
    pub start: u64,
    pub size: u64,
}

/// What came of asking the cache for an unpacked archive.
pub enum Lookup {
    Copied,
    /// The cache lacks it. Other jobs that want it wait until this is filled or dropped.
    Missing(Vacancy),
}

/// The locked place for one unpacked archive.
pub struct Vacancy {
    dir: PathBuf,
    _lock: File,
}

impl Drop for Vacancy {
    fn drop(&mut self) {
        // This fails, as it should, once the place is filled.
        let _ = fs::remove_dir(&self.dir);
    }
}

/// Returns where the place `dir` has the archive's files.
fn files_in(dir: &Path) -> PathBuf {
    dir.join("whole/files")
}

/// Returns what the place `dir` must have recorded for its files to be trusted. They are not synced to
/// the disk, so they do not outlast a boot.
fn seal_of(dir: &Path) -> io::Result<String> {
    let whole = fs::metadata(dir.join("whole"))?;
    let boot = procfs::sys::kernel::random::boot_id().map_err(io::Error::other)?;
    Ok(format!("{boot} {}.{}", whole.ctime(), whole.ctime_nsec()))
}

impl Cache<'_> {
    /// Copies an unpacked archive into a directory, if the cache has it unchanged.
    pub fn copy_unpacked(&self, key: Digest, into: &Path) -> io::Result<Lookup> {
        let (dir, start) = (self.dir.join(format!("{key}{UNPACKED_SUFFIX}")), Instant::now());
        while start.elapsed() < LOCK_TIMEOUT {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            let Ok(lock) = File::open(&dir) else { continue };
            let is_sealed = || {
                seal_of(&dir).is_ok_and(|it| {
                    fs::read_to_string(dir.join("seal")).is_ok_and(|kept| kept == it)
                })
            };
            match lock.try_lock_shared() {
                Ok(())
                    if is_sealed()
                        && unpacked::copy(&files_in(&dir), Origin::Own, into).is_ok() =>
                {
                    let _ = lock.set_modified(SystemTime::now());
                    return Ok(Lookup::Copied);
                }
                Ok(()) => {
                    let seen = lock.metadata()?.modified()?;
                    // Another job may have removed or filled the place while it was not locked.
                    let is_as_seen = |now: fs::Metadata| {
                        now.nlink() > 0 && now.modified().is_ok_and(|it| it == seen)
                    };
                    if lock.try_lock().is_ok() && is_as_seen(lock.metadata()?) {
                        fs::read_dir(&dir)?.try_for_each(|entry| remove_tree(&entry?.path()))?;
                        return Ok(Lookup::Missing(Vacancy { dir, _lock: lock }));
                    }
                }
                Err(fs::TryLockError::WouldBlock) => {}
                Err(fs::TryLockError::Error(error)) => return Err(error),
            }
            drop(lock);
            std::thread::sleep(LOCK_POLL);
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Takes an archive that was just unpacked at `tree`, which may be gone afterwards, and copies it
    /// into a directory.
    pub fn keep_unpacked(&self, vacancy: Vacancy, tree: &Path, into: &Path) -> io::Result<()> {
        let size = charge(unpacked::disk_use(tree)?);
        let room = self.limit.checked_sub(size).ok_or(io::ErrorKind::FileTooLarge)?;
        self.shrink_to(room)?;
        if free_bytes(self.dir)? < size.saturating_mul(2) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let (draft, dir) = (vacancy.dir.join("draft"), &vacancy.dir);
        fs::write(dir.join("size"), size.to_string())?;
        fs::create_dir(&draft)?;
        if fs::rename(tree, draft.join("files")).is_err() {
            // The cache is on another file system.
            fs::create_dir(draft.join("files"))?;
            unpacked::copy(tree, Origin::Own, &draft.join("files"))?;
        }
        fs::rename(draft, dir.join("whole"))?;
        fs::write(dir.join("seal"), seal_of(dir)?)?;
        unpacked::copy(&files_in(dir), Origin::Own, into)
    }

    /// Opens a cached file, and marks it as just used. The caller must verify what it reads.
    pub fn get(&self, digest: Digest) -> Option<File> {
        let file = File::open(self.dir.join(digest.to_string())).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    /// Removes a file, if the cache has it.
    pub fn forget(&self, digest: Digest) {
        let _ = fs::remove_file(self.dir.join(digest.to_string()));
    }

    /// Adds as many of the sources as fit. To make room, it removes what was used longest ago.
    pub fn keep<'a>(&self, sources: impl Iterator<Item = Source<'a>>) -> io::Result<()> {
        let mut room = self.limit;
        let mut fitting = Vec::new();
        for source in sources {
            if let Some(left) = room.checked_sub(charge(source.size)) {
                room = left;
                fitting.push(source);
            }
        }
        if fitting.is_empty() {
            return Ok(());
        }
        self.shrink_to(room)?;
        fitting.iter().try_for_each(|source| self.add(source))?;
        // Other jobs may have added theirs meanwhile.
        self.shrink_to(self.limit)
    }

    /// Copies one source into the cache. The copy has no name until it is whole, so a killed job
    /// leaves no half-written file.
    fn add(&self, source: &Source) -> io::Result<()> {
        // The job may work on the same disk, so leave as much room as the copy takes.
        if free_bytes(self.dir)? < source.size.saturating_mul(2) {
            return Ok(());
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let mut copy = File::from(rustix::fs::open(self.dir, flags, Mode::RUSR | Mode::WUSR)?);
        let mut original = File::open(source.path)?;
        original.seek(SeekFrom::Start(source.start))?;
        io::copy(&mut original.take(source.size), &mut copy)?;
        let nameless = format!("/proc/self/fd/{}", copy.as_raw_fd());
        let name = self.dir.join(source.digest.to_string());
        match rustix::fs::linkat(CWD, nameless, CWD, name, AtFlags::SYMLINK_FOLLOW) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Keeps the most recently used files that fit in `room` bytes, and removes the others.
    fn shrink_to(&self, mut room: u64) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let (name, found) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
            name.trim_end_matches(UNPACKED_SUFFIX).parse::<Digest>().ok()?;
            let recorded = || fs::read_to_string(entry.path().join("size")).ok()?.parse().ok();
            let size = if found.is_dir() { recorded().unwrap_or(0) } else { charge(found.len()) };
            Some((found.modified().ok()?, size, entry.path()))
        };
        let mut all: Vec<_> = fs::read_dir(self.dir)?.flatten().filter_map(describe).collect();
        all.sort_by_key(|(used, ..)| std::cmp::Reverse(*used));
        for (_, size, path) in all {
            match (room.checked_sub(size), File::open(&path)) {
                (Some(left), _) => room = left,
                // An archive that a job is using stays.
                (None, Ok(file)) if file.try_lock().is_ok() => drop(remove_tree(&path)),
                (None, _) => {}
            }
        }
        Ok(())
    }
}

fn charge(size: u64) -> u64 {
    size.max(SMALLEST_CHARGE)
}

/// Returns how many more bytes this user may write to the file system that holds `dir`.
pub fn free_bytes(dir: &Path) -> io::Result<u64> {
    let found = rustix::fs::statvfs(dir)?;
    // Some file systems report no size at all. Take those as unlimited.
    Ok(if found.f_blocks == 0 { u64::MAX } else { found.f_bavail.saturating_mul(found.f_frsize) })
}

//! Keeps one user's input files on a node for later jobs, named by their checksums.
//!
//! Any number of jobs may use the cache at once. None depends on it: a file that is missing, damaged
//! or too large is fetched from the coordinator.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use mpictl_common::files::Digest;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

/// The least number of bytes that a file counts for against the limit.
const SMALLEST_CHARGE: u64 = 4096;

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

impl Cache<'_> {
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
            let digest: Digest = entry.file_name().to_str()?.parse().ok()?;
            let found = entry.metadata().ok()?;
            Some((found.modified().ok()?, charge(found.len()), digest))
        };
        let mut all: Vec<_> = fs::read_dir(self.dir)?.flatten().filter_map(describe).collect();
        all.sort_by_key(|(used, ..)| std::cmp::Reverse(*used));
        for (_, size, digest) in all {
            match room.checked_sub(size) {
                Some(left) => room = left,
                None => self.forget(digest),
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

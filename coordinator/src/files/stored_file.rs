//! Reads one stored input, and tells whether it is damaged. Every call may block on the disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use mpictl_common::files::{CHUNK_BYTES, Digest, Hasher};

/// The least that checking a file counts against a budget, since opening it takes time too.
const SMALLEST_CHECK: u64 = 64 << 10;

pub struct StoredFile {
    pub digest: Digest,
    pub size: u64,
    location: Location,
    /// When the content was last found right, and the file's stamp at that time. The lock is held
    /// during a check, so that nodes that complain together cause only one.
    checked: Mutex<Option<(Instant, Stamp)>>,
}

pub enum Location {
    /// A file in the state directory.
    Own(PathBuf),
    /// The user's own file, from this offset on. It is never deleted.
    Lent(PathBuf, u64),
    /// A part of the pack, which starts at this offset.
    Packed(Arc<File>, u64),
}

/// The size of a file and the time of its last write. `None` if it is gone, or is in the pack.
type Stamp = Option<(u64, i64, i64)>;

impl StoredFile {
    /// Describes a file whose content has not been checked.
    pub fn new(digest: Digest, size: u64, location: Location) -> Self {
        Self { digest, size, location, checked: Mutex::new(None) }
    }

    /// Describes a file whose content is known to be right.
    pub fn just_written(digest: Digest, size: u64, location: Location) -> Self {
        let file = Self::new(digest, size, location);
        Self { checked: Mutex::new(Some((Instant::now(), file.stamp()))), ..file }
    }

    pub fn is_lent(&self) -> bool {
        matches!(self.location, Location::Lent(..))
    }

    pub fn read_at(&self, data: &mut [u8], offset: u64) -> io::Result<()> {
        match &self.location {
            Location::Own(path) => File::open(path)?.read_exact_at(data, offset),
            Location::Lent(path, start) => {
                File::open(path)?.read_exact_at(data, start.saturating_add(offset))
            }
            Location::Packed(file, start) => file.read_exact_at(data, start.saturating_add(offset)),
        }
    }

    /// Deletes a file in the state directory. If that fails, the next start counts it again.
    pub fn delete(&self) {
        if let Location::Own(path) = &self.location {
            let _ = fs::remove_file(path);
        }
    }

    /// Tells quickly whether the file can be counted on. A file that was never checked is read if
    /// `budget` has that many bytes left, and is otherwise trusted.
    pub fn seems_sound(&self, budget: &mut u64) -> bool {
        // A check that is in progress may take long, and drops the file itself if need be.
        let Ok(checked) = self.checked.try_lock().map(|checked| *checked) else { return true };
        match (checked, budget.checked_sub(self.size.max(SMALLEST_CHECK))) {
            (Some((_, stamp)), _) => stamp == self.stamp(),
            (None, Some(left)) => {
                *budget = left;
                self.is_sound(Instant::now()).unwrap_or(false)
            }
            (None, None) => self.stamp().is_some(),
        }
    }

    /// Reads the whole file and compares its checksum, unless it has been found right `since`. An
    /// error says nothing about the file, as when the process has no descriptor left.
    pub fn is_sound(&self, since: Instant) -> io::Result<bool> {
        let mut checked = self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        if checked.is_some_and(|(at, _)| at > since) {
            return Ok(true);
        }
        let (stamp, mut hasher) = (self.stamp(), Hasher::default());
        for offset in (0..self.size).step_by(CHUNK_BYTES) {
            let mut data = vec![0; (self.size - offset).min(CHUNK_BYTES as u64) as usize];
            match self.read_at(&mut data, offset) {
                Ok(()) => hasher.update(&data),
                Err(error) if is_damage(&error) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        let is_sound = hasher.finish() == self.digest;
        *checked = is_sound.then(|| (Instant::now(), stamp));
        Ok(is_sound)
    }

    fn stamp(&self) -> Stamp {
        let (Location::Own(path) | Location::Lent(path, _)) = &self.location else { return None };
        fs::metadata(path).ok().map(|found| (found.len(), found.mtime(), found.mtime_nsec()))
    }
}

/// Tells whether a failed read is the fault of the file.
fn is_damage(error: &io::Error) -> bool {
    use io::ErrorKind::{NotFound, PermissionDenied, UnexpectedEof};
    matches!(error.kind(), NotFound | PermissionDenied | UnexpectedEof)
        || error.raw_os_error() == Some(nix::libc::EIO)
}

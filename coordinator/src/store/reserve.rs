//! Keeps room on the database's disk, so that jobs can still be killed and can end when it is full.
//!
//! The room is a file of no content, which is given up a step at a time.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::database::DatabaseError;

/// The size of the reserve. The end of a small job takes about 20 KiB of it until the next checkpoint.
const MOST_BYTES: u64 = 16 << 20;
/// On a small disk the reserve is this part of it instead.
const PART_OF_DISK: u64 = 8;
const STEPS: u64 = 16;

pub struct Reserve {
    file: File,
    step_bytes: u64,
    steps_held: u64,
}

impl Reserve {
    /// Opens or makes the reserve, and fills it as far as there is room.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options()
            .create(true)
            .truncate(false)
            .read(true)
            .write(true)
            .mode(0o600)
            .open(path)?;
        let disk = nix::sys::statvfs::fstatvfs(&file)?;
        let disk_bytes = disk.blocks().saturating_mul(disk.fragment_size());
        let step_bytes = (MOST_BYTES.min(disk_bytes / PART_OF_DISK) / STEPS).max(1);
        let mut reserve = Self { file, step_bytes, steps_held: 0 };
        reserve.refill();
        Ok(reserve)
    }

    /// Takes back what was given up, as far as there is room. Returns whether the reserve is whole.
    pub fn refill(&mut self) -> bool {
        while self.steps_held < STEPS {
            let (offset, length) = (self.steps_held * self.step_bytes, self.step_bytes);
            match nix::fcntl::posix_fallocate(&self.file, offset as i64, length as i64) {
                Ok(()) => self.steps_held += 1,
                Err(_) => return false,
            }
        }
        true
    }

    /// Runs `write`, and again with more of the reserve given up for as long as it finds no room.
    pub fn spend_on<T>(
        &mut self,
        mut write: impl FnMut() -> Result<T, DatabaseError>,
    ) -> Result<T, DatabaseError> {
        loop {
            let result = write();
            if !result.as_ref().is_err_and(DatabaseError::may_be_full) || self.steps_held == 0 {
                return result;
            }
            self.steps_held -= 1;
            if self.file.set_len(self.steps_held * self.step_bytes).is_err() {
                return result;
            }
        }
    }
}

//! Keeps the time at which the coordinator last renewed the shares' leases, so that the next agent
//! knows when they end. A thread writes the file, because a busy disk must not delay a heartbeat.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};

use mpictl_common::task;
use mpictl_shepherd::frame::boot_clock_ms;

/// A file that holds one time on the boot clock, in milliseconds.
///
/// A time that is missing or too old does no harm to a shepherd that answers: the next agent only
/// starts sooner to ask it. So failures to write are ignored.
pub struct RenewalFile {
    /// What the last agent wrote, or 0.
    pub found_ms: u64,
    writer: SyncSender<u64>,
}

impl RenewalFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let mut bytes = [0; 8];
        let read = file.as_ref().is_ok_and(|file| file.read_exact_at(&mut bytes, 0).is_ok());
        // A time in the future is from before a reboot.
        let found = Some(u64::from_le_bytes(bytes)).filter(|time| read && *time <= boot_clock_ms());
        let found_ms = found.unwrap_or(0);
        let (writer, times) = mpsc::sync_channel::<u64>(1);
        task::thread("renewals", move || {
            let (Ok(file), mut written) = (file, found_ms) else { return };
            for time in times {
                if time > written && file.write_all_at(&time.to_le_bytes(), 0).is_ok() {
                    written = time;
                }
            }
        })?;
        Ok(Self { found_ms, writer })
    }

    /// Saves a time, unless a later one is saved already. While the thread is behind, the time is
    /// dropped, and the next heartbeat brings it again.
    pub fn save(&self, renewed_at_ms: u64) {
        let _ = self.writer.try_send(renewed_at_ms);
    }
}

//! Works out which files in the checkpoint directory the end of the ranks may have left half-written.
//! It matters only for files that were not renamed into place.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use mpictl_common::files::MAX_ENTRIES;
use mpictl_common::units::millis;
use mpictl_proto::v1 as pb;

use crate::open_files;
use crate::rank_set::{Ending, Event, RankEvent};

/// The kernel stamps files by a clock that may be this far behind.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(10);
/// 128 plus the signals that ask a rank to stop: SIGHUP, SIGINT, SIGUSR1, SIGUSR2 and SIGTERM.
const STOP_CODES: [u8; 5] = [129, 130, 138, 140, 143];

pub struct HalfWritten {
    dir: PathBuf,
    /// The files that were open for writing at an inspection.
    open: BTreeSet<PathBuf>,
    /// The time of the last inspection, since the Unix epoch.
    inspected_at: Option<Duration>,
    /// The last time at which we knew what was open, if a rank has since died where it stood.
    doubted_since: Option<Duration>,
}

impl HalfWritten {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, open: BTreeSet::new(), inspected_at: None, doubted_since: None }
    }

    /// Notes which files are being written. Call it before the job's processes are signalled.
    pub fn inspect(&mut self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.inspected_at = Some(now.saturating_sub(FILE_CLOCK_LAG));
        if let Ok(dir) = self.dir.canonicalize() {
            self.open.extend(open_files::being_written(&dir, std::process::id()));
        }
    }

    /// Notes a rank that has ended without a chance to finish its writing.
    pub fn observe(&mut self, event: &Event) {
        let Event::Rank(_, event) = event else { return };
        let was_cut_short = match event {
            RankEvent::Aborted { .. } | RankEvent::OutOfMemory { .. } => true,
            RankEvent::Exited(exit) => match exit.ending {
                Ending::Code(0) => false,
                // A rank that was told to stop may exit as if the signal had ended it.
                Ending::Code(code) => self.inspected_at.is_none() || !STOP_CODES.contains(&code),
                Ending::Signal(_) | Ending::DumpedCore(_) => true,
            },
            _ => false,
        };
        if was_cut_short {
            self.doubted_since.get_or_insert(self.inspected_at.unwrap_or_default());
        }
    }

    /// Returns what has been found, and starts afresh for the ranks of a later world.
    pub fn take(&mut self) -> pb::LastSave {
        let Self { open, doubted_since, .. } = std::mem::replace(self, Self::new(self.dir.clone()));
        // Past the limit on checkpoint files, none is trusted.
        if open.len() > MAX_ENTRIES {
            return pb::LastSave { open_files: Vec::new(), changed_since_ms: Some(0) };
        }
        let open_files = open.into_iter().map(|path| path.into_os_string().into_vec().into());
        pb::LastSave {
            open_files: open_files.collect(),
            changed_since_ms: doubted_since.map(millis),
        }
    }
}

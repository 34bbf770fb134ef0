//! Writes `audit.log`, which says who did what, as one JSON object on each line.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// At this size the file is renamed to `audit.log.1`, which replaces the last file of that name.
const MAX_BYTES: u64 = 64 << 20;
const MAX_OBJECT_CHARS: usize = 512;

/// A handle to the audit log. The default value records nothing.
#[derive(Clone, Default)]
pub struct Audit(Option<Arc<Mutex<Log>>>);

struct Log {
    path: PathBuf,
    /// Whether the last write failed. Only the first of a series of failures is reported.
    failing: bool,
}

impl Audit {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let path = dir.join("audit.log");
        open(&path)?;
        Ok(Self(Some(Arc::new(Mutex::new(Log { path, failing: false })))))
    }

    /// Appends one entry. It does not wait for the disk, and a full disk does not stop the action.
    pub fn record(&self, who: impl Display, action: &str, object: impl Display) {
        let Some(log) = &self.0 else { return };
        let object: String = object.to_string().chars().take(MAX_OBJECT_CHARS).collect();
        let time = format!("{:.3}", jiff::Timestamp::now());
        let entry = serde_json::json!({ "time": time, "who": who.to_string(), "action": action, "object": object });
        let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
        let written = log.append(&format!("{entry}\n"));
        if let (false, Err(error)) =
            (std::mem::replace(&mut log.failing, written.is_err()), written)
        {
            tracing::error!(%error, "cannot write audit.log");
        }
    }
}

impl Log {
    /// Appends a line. It opens the file each time, so that an admin may move it away at any
    /// moment.
    fn append(&self, line: &str) -> io::Result<()> {
        if self.path.metadata().is_ok_and(|file| file.len() >= MAX_BYTES) {
            fs::rename(&self.path, self.path.with_extension("log.1"))?;
        }
        open(&self.path)?.write_all(line.as_bytes())
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

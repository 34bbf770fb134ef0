//! Copies all that a standing coordinator keeps while it runs, and reads such a copy. `backup.proto` gives the format.

mod file;
mod service;

pub(crate) use self::file::Backup;
pub use self::file::{BackupError, BackupWriter};
pub(crate) use self::service::BackupService;

/// The folders of the data directory that a backup has files of, and the files that it has of the state directory.
const LOGS: &str = "logs";
const UPLOADS: &str = "files";
const AUDIT_LOGS: [&str; 2] = ["audit.log.1", "audit.log"];

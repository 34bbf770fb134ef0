//! The agent's state directory: its incarnation, and a record and a socket for each share.
//!
//! Records are replaced atomically and never synced. They need only outlive the agent: a crash of
//! the machine ends the shares too, and changes the incarnation.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use mpictl_common::ids::AttemptId;
use mpictl_common::state_dir::{StateDir, write_private};
use prost::Message;

use crate::AgentError;

const LAYOUT_VERSION: u32 = 1;
const PAGE_BYTES: usize = 4096;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// What a later agent needs to take a share back, or to clean up after it.
#[derive(Clone, PartialEq, Message)]
pub struct ShareRecord {
    #[prost(string, tag = "1")]
    pub incarnation: String,
    #[prost(string, tag = "2")]
    pub node: String,
    #[prost(uint32, tag = "3")]
    pub uid: u32,
    #[prost(bytes = "vec", tag = "4")]
    pub job_dir: Vec<u8>,
    /// Absent until the shepherd is started, which is before it is told what to run.
    #[prost(uint32, optional, tag = "5")]
    pub shepherd_pid: Option<u32>,
    #[prost(uint64, tag = "6")]
    pub shepherd_started: u64,
    #[prost(message, optional, tag = "10")]
    pub devices: Option<crate::devices::DeviceClaim>,
    #[prost(string, repeated, tag = "11")]
    pub cgroups: Vec<String>,
}

pub struct AgentStore {
    dir: StateDir,
    shares: PathBuf,
    open_shares: File,
    pub incarnation: String,
}

pub fn random_incarnation() -> String {
    format!("{:016x}", getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)))
}

/// A path into an open directory that fits a socket's 108 bytes, however long the real one is.
pub fn short_path(dir: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into()
}

impl AgentStore {
    pub fn open(path: &Path) -> Result<Self, AgentError> {
        let dir = StateDir::open(path, "agent", LAYOUT_VERSION)?;
        let id_file = dir.path().join("id");
        if !id_file.exists() {
            write_private(&id_file, random_incarnation().as_bytes())
                .map_err(AgentError::file(&id_file))?;
        }
        let id = fs::read_to_string(&id_file).map_err(AgentError::file(id_file))?;
        let boot = procfs::sys::kernel::random::boot_id()
            .map_err(io::Error::other)
            .map_err(AgentError::file(BOOT_ID))?;
        let shares = dir.path().join("shares");
        let open_shares = fs::create_dir_all(&shares)
            .and_then(|()| File::open(&shares))
            .map_err(AgentError::file(&shares))?;
        Ok(Self { dir, shares, open_shares, incarnation: format!("{}.{}", id.trim(), boot.trim()) })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn socket(&self, id: AttemptId) -> PathBuf {
        short_path(&self.open_shares, &format!("{id}.socket"))
    }

    pub fn save(&self, id: AttemptId, record: &ShareRecord) -> io::Result<()> {
        let (path, bytes) = (self.shares.join(id.to_string()), record.encode_to_vec());
        // ext4 writes a file out when it is renamed over another. Within a page, a write is atomic too.
        if bytes.len() <= PAGE_BYTES
            && let Ok(old) = File::options().write(true).open(&path)
            && old.metadata()?.len() <= bytes.len() as u64
        {
            return old.write_all_at(&bytes, 0);
        }
        let draft = self.shares.join(format!("{id}.new"));
        fs::write(&draft, bytes)?;
        fs::rename(draft, path)
    }

    /// The record goes last. One that stays is released again by the next agent.
    pub fn forget(&self, id: AttemptId) {
        for suffix in [".socket", ".new", ""] {
            let _ = fs::remove_file(self.shares.join(format!("{id}{suffix}")));
        }
    }

    /// A record that a power cut has torn reads as one of no incarnation.
    pub fn records(&self) -> Result<Vec<(AttemptId, ShareRecord)>, AgentError> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.shares).map_err(AgentError::file(&self.shares))?.flatten() {
            if let Ok(id) = entry.file_name().to_string_lossy().parse() {
                let bytes = fs::read(entry.path()).map_err(AgentError::file(entry.path()))?;
                records.push((id, ShareRecord::decode(&*bytes).unwrap_or_default()));
            }
        }
        Ok(records)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};

    use mpictl_common::ids::JobId;

    use super::*;

    #[test]
    fn a_share_is_kept_until_it_is_forgotten_under_a_path_too_long_for_a_socket() {
        let temp = tempfile::tempdir().unwrap();
        let store = AgentStore::open(&temp.path().join("x".repeat(200))).unwrap();
        let id = AttemptId { job: JobId::from_bits(7), attempt: 1 };
        let record = ShareRecord { uid: 5, shepherd_pid: Some(9), ..ShareRecord::default() };
        store.save(id, &record).unwrap();
        let _listener = UnixListener::bind(store.socket(id)).unwrap();
        UnixStream::connect(store.socket(id)).unwrap();
        assert_eq!(store.records().unwrap(), [(id, record)]);
        store.forget(id);
        assert_eq!(fs::read_dir(&store.shares).unwrap().count(), 0);
    }
}

//! The agent's state directory, which holds its id, the coordinator's last epoch, the time of the last
//! renewal of leases, and a record and a socket for each share.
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
use mpictl_proto::v1::Epoch;
use prost::Message;

use crate::AgentError;
use crate::renewal_file::RenewalFile;

const LAYOUT_VERSION: u32 = 1;
const PAGE_BYTES: usize = 4096;
const EPOCH_FILE: &str = "epoch";
/// More than an encoded epoch takes.
const EPOCH_BYTES: usize = 256;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// What a later agent needs in order to take a share back, or to clean up after it. Agents of other
/// releases read it, so its tags never change.
#[derive(Clone, PartialEq, Message)]
pub struct ShareRecord {
    /// The incarnation that wrote the record. After a reboot it differs from the store's.
    #[prost(string, tag = "1")]
    pub incarnation: String,
    #[prost(string, tag = "2")]
    pub node: String,
    /// The user that the ranks run as.
    #[prost(uint32, tag = "3")]
    pub uid: u32,
    #[prost(bytes = "vec", tag = "4")]
    pub job_dir: Vec<u8>,
    /// The shepherd's pid. It is absent at first, and recorded before the shepherd is told what to
    /// run.
    #[prost(uint32, optional, tag = "5")]
    pub shepherd_pid: Option<u32>,
    /// When the shepherd started, in clock ticks since boot. This tells it from a later process
    /// with the same pid.
    #[prost(uint64, tag = "6")]
    pub shepherd_started: u64,
    /// The devices of world 0.
    #[prost(message, optional, tag = "10")]
    pub devices: Option<crate::devices::DeviceClaim>,
    /// The paths of the share's cgroups.
    #[prost(string, repeated, tag = "11")]
    pub cgroups: Vec<String>,
    /// The terms of the share's lease. An agent of release 0.1 did not record them.
    #[prost(message, optional, tag = "12")]
    pub lease: Option<mpictl_proto::v1::Lease>,
    /// The devices of spawned worlds, and what it takes to deal more.
    #[prost(message, optional, tag = "13")]
    pub spawn_devices: Option<crate::devices::SpawnDevices>,
}

/// An open state directory, locked against other agents.
pub struct AgentStore {
    dir: StateDir,
    shares: PathBuf,
    open_shares: File,
    epoch: File,
    /// The directory's id joined with the kernel's boot id. It changes whenever the agent may have
    /// forgotten a share.
    pub incarnation: String,
    pub renewal: RenewalFile,
}

/// Returns 16 random hexadecimal digits. An agent without a state directory uses them as its
/// incarnation.
pub fn random_incarnation() -> String {
    format!("{:016x}", getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)))
}

/// Returns a path to `name` in an open directory. It fits the 108 bytes of a socket's address,
/// however long the real path is.
pub fn short_path(dir: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into()
}

/// Empties the epoch in a state directory, whose node has joined another cluster.
pub fn forget_epoch(state_dir: &Path) -> Result<(), AgentError> {
    let file = state_dir.join(EPOCH_FILE);
    fs::write(&file, []).map_err(AgentError::file(file))
}

/// Lists the shepherds' sockets that have no sound record. A socket is made after its record and removed
/// before it, so each is a share that may be running and that the agent has forgotten.
fn unrecorded_sockets(shares: &Path) -> io::Result<Vec<PathBuf>> {
    let is_sound = |record: PathBuf| {
        let record = fs::read(record).ok().and_then(|bytes| ShareRecord::decode(&*bytes).ok());
        record.is_some_and(|record| !record.incarnation.is_empty())
    };
    let paths = fs::read_dir(shares)?.flatten().map(|entry| entry.path());
    let sockets = paths.filter(|path| path.extension() == Some("socket".as_ref()));
    Ok(sockets.filter(|socket| !is_sound(socket.with_extension(""))).collect())
}

impl AgentStore {
    pub fn open(path: &Path) -> Result<Self, AgentError> {
        let dir = StateDir::open(path, "agent", LAYOUT_VERSION)?;
        let (id_file, shares) = (dir.path().join("id"), dir.path().join("shares"));
        let forgotten = unrecorded_sockets(&shares);
        if !id_file.exists() || !forgotten.as_ref().is_ok_and(Vec::is_empty) {
            write_private(&id_file, random_incarnation().as_bytes())
                .map_err(AgentError::file(&id_file))?;
        }
        forgotten.iter().flatten().for_each(|socket| drop(fs::remove_file(socket)));
        let id = fs::read_to_string(&id_file).map_err(AgentError::file(id_file))?;
        let boot = procfs::sys::kernel::random::boot_id()
            .map_err(io::Error::other)
            .map_err(AgentError::file(BOOT_ID))?;
        let open_shares = fs::create_dir_all(&shares)
            .and_then(|()| File::open(&shares))
            .map_err(AgentError::file(&shares))?;
        let renewal = dir.path().join("renewed");
        let renewal = RenewalFile::open(&renewal).map_err(AgentError::file(&renewal))?;
        let epoch_file = dir.path().join(EPOCH_FILE);
        let epoch =
            File::options().create(true).truncate(false).read(true).write(true).open(&epoch_file);
        let epoch = epoch.map_err(AgentError::file(epoch_file))?;
        let incarnation = format!("{}.{}", id.trim(), boot.trim());
        Ok(Self { dir, shares, open_shares, epoch, incarnation, renewal })
    }

    /// Reads the epoch that was saved last. One that is damaged reads as none.
    pub fn last_epoch(&self) -> Option<Epoch> {
        let mut bytes = [0; EPOCH_BYTES];
        let length = self.epoch.read_at(&mut bytes, 0).ok()?;
        Epoch::decode_length_delimited(&bytes[..length]).ok()
    }

    /// Overwrites the epoch in place, which is atomic and needs no room after the first time.
    pub fn save_epoch(&self, epoch: Epoch) -> io::Result<()> {
        self.epoch.write_all_at(&epoch.encode_length_delimited_to_vec(), 0)
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Returns the path of the socket that the share's shepherd listens on.
    pub fn socket(&self, id: AttemptId) -> PathBuf {
        short_path(&self.open_shares, &format!("{id}.socket"))
    }

    /// Writes a share's record, replacing any earlier one atomically.
    pub fn save(&self, id: AttemptId, record: &ShareRecord) -> io::Result<()> {
        let (path, bytes) = (self.shares.join(id.to_string()), record.encode_to_vec());
        // Overwrite in place when possible, because ext4 flushes a file to disk when it is renamed
        // over another. A write within one page is atomic too.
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

    /// Changes the record that a share has.
    pub fn update(&self, id: AttemptId, change: impl FnOnce(&mut ShareRecord)) -> io::Result<()> {
        let mut record = ShareRecord::decode(&*fs::read(self.shares.join(id.to_string()))?)?;
        change(&mut record);
        self.save(id, &record)
    }

    /// Removes a share's files, and its record last. If the record stays, the next agent releases
    /// the share again.
    pub fn forget(&self, id: AttemptId) {
        for suffix in [".socket", ".new", ""] {
            let _ = fs::remove_file(self.shares.join(format!("{id}{suffix}")));
        }
    }

    /// Reads every share's record. One that a power cut has damaged reads as an empty record, which
    /// matches no incarnation.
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

    #[test]
    fn a_lost_record_changes_the_incarnation_once() {
        let temp = tempfile::tempdir().unwrap();
        let incarnation = || AgentStore::open(temp.path()).unwrap().incarnation;
        let first = incarnation();
        assert_eq!(incarnation(), first);
        fs::write(temp.path().join("shares/lost.socket"), "").unwrap();
        let second = incarnation();
        assert_ne!(second, first);
        assert_eq!(incarnation(), second);
    }
}

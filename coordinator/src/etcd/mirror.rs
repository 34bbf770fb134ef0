//! Mirrors the database in etcd, with a key for each row.
//!
//! A commit that is too large for one write is first stored whole under `pending/`. It counts once that is there.
//! Its rows are then put in place, by this leader or by the next.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::task;
use mpictl_common::units::Size;
use mpictl_proto::v1::{StoredRow, StoredRows};
use prost::Message;
use tokio::sync::{Mutex, watch};
use tokio::time::sleep;
use tonic::Status;

use super::messages::{Entry, MemberStatus, Number, Operation, Range};
use super::writes::{Writes, fitting};
use super::{Client, Leadership};
use crate::database::{Cipher, Mirror, VERSION_TABLE};

/// The largest part of a row or of a pending commit.
const PART_BYTES: usize = 256 << 10;
/// The name of a pending commit's last part, which sorts after the numbers of the others.
const LAST_PART: &str = "last";
const READ_LIMIT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// How often etcd's history is dropped, and its size is read.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
/// New work is refused once this many fifths of the quota are in use. The rest is for ends, kills and revocations.
const FIFTHS_FOR_NEW_WORK: u64 = 4;

pub struct EtcdMirror {
    state: Mutex<State>,
    leadership: Leadership,
    quota: Size,
    bytes_in_use: Arc<AtomicU64>,
}

struct State {
    writes: Writes,
    cipher: Cipher,
    /// Whether etcd holds no whole database yet.
    is_empty: bool,
    /// The folders of the rows that may have more than one part.
    large_rows: HashSet<String>,
    /// What must be done before the next commit, such as the rest of a pending one.
    owed: VecDeque<Operation>,
}

impl EtcdMirror {
    /// Reads what etcd holds, and returns the mirror and its rows. It waits for as long as etcd does not answer.
    pub async fn open(
        mut client: Client,
        leadership: Leadership,
        cipher: Cipher,
        quota: Size,
    ) -> Result<(Self, Vec<StoredRow>), String> {
        let (writes, entries, pending) = loop {
            let read = async {
                let entries = client.read(Range::under(client.key("rows/")), READ_LIMIT).await?;
                let pending = client.read(Range::under(client.key("pending/")), READ_LIMIT).await?;
                Ok::<_, Status>((
                    Writes::open(client.clone(), leadership.clone()).await?,
                    entries,
                    pending,
                ))
            };
            match read.await {
                Ok(read) => break read,
                Err(status) => tracing::warn!("{} (trying again)", status.message()),
            }
            sleep(RETRY_PAUSE).await;
        };
        let bytes_in_use = Arc::default();
        task::spawn(keep_up(client, writes.revision.subscribe(), Arc::clone(&bytes_in_use)));
        let state = State {
            writes,
            cipher,
            is_empty: false,
            large_rows: HashSet::new(),
            owed: VecDeque::new(),
        };
        // Decrypting a large state takes a while, in which the lease must be renewed.
        let load = move || {
            let mut state = state;
            state.load(&entries, &pending).map(|rows| (state, rows))
        };
        let (state, rows) = task::blocking(load).await.map_err(|error| error.to_string())??;
        Ok((Self { state: Mutex::new(state), leadership, quota, bytes_in_use }, rows))
    }
}

impl State {
    /// Decodes the rows, with any pending commit applied. What that commit lacks in etcd is owed.
    fn load(&mut self, entries: &[Entry], pending: &[Entry]) -> Result<Vec<StoredRow>, String> {
        let is_committed = pending.last().is_some_and(|last| last.key.ends_with(LAST_PART));
        let changes =
            if is_committed { self.decode::<StoredRows>(pending)?.rows } else { Vec::new() };
        let changed: HashSet<_> = changes.iter().map(|row| self.folder_of(row)).collect();
        let mut rows = Vec::new();
        let has_version = entries.last().is_some_and(|last| last.key.contains(VERSION_TABLE));
        for parts in
            entries.chunk_by(|a, b| folder(&a.key) == folder(&b.key)).filter(|_| has_version)
        {
            let folder = folder(&parts[0].key);
            self.large_rows.extend((parts.len() > 1).then(|| folder.to_owned()));
            // A row of the pending commit may be half in place.
            if !changed.contains(folder) {
                rows.push(self.decode(parts)?);
            }
        }
        self.is_empty = !has_version;
        self.owed = self.operations(&changes)?;
        let stale = if self.is_empty { &["rows/", "pending/"][..] } else { &["pending/"] };
        self.owed.extend(
            stale.iter().map(|name| Operation::delete(Range::under(self.writes.client.key(name)))),
        );
        rows.extend(changes.into_iter().filter(|row| !row.cells.is_empty()));
        Ok(rows)
    }

    async fn commit(&mut self, changes: Vec<StoredRow>) -> Result<(), String> {
        self.writes.drain(&mut self.owed).await?;
        let mut operations = self.operations(&changes)?;
        // A first database needs no more, since it counts only once its last row is there.
        if self.is_empty || fitting(&operations) == operations.len() {
            self.writes.drain(&mut operations).await?;
            self.is_empty = false;
            return Ok(());
        }
        let folder = self.writes.client.key("pending/");
        let whole = self
            .cipher
            .encrypt(&folder, StoredRows { rows: changes, is_whole: false }.encode_to_vec())?;
        let last = whole.len().div_ceil(PART_BYTES) - 1;
        let name =
            |number| if number == last { LAST_PART.to_owned() } else { format!("{number:08x}") };
        let parts = whole.chunks(PART_BYTES).enumerate();
        let mut parts = parts
            .map(|(number, part)| Operation::put(folder.clone() + &name(number), part, 0))
            .collect();
        self.owed.push_back(Operation::delete(Range::under(folder)));
        self.writes.drain(&mut parts).await?;
        operations.append(&mut self.owed);
        self.owed = operations;
        // If this is refused, the next commit tries it again.
        let _ = self.writes.drain(&mut self.owed).await;
        Ok(())
    }

    /// Makes the operations that put these rows in place.
    fn operations(&mut self, changes: &[StoredRow]) -> Result<VecDeque<Operation>, String> {
        let mut operations = VecDeque::new();
        for row in changes {
            let folder = self.folder_of(row);
            let value = if row.cells.is_empty() {
                Vec::new()
            } else {
                self.cipher.encrypt(&folder, row.encode_to_vec())?
            };
            let (key, parts) =
                (|number: usize| format!("{folder}{number:04x}"), value.chunks(PART_BYTES));
            if parts.len() == 0 || self.large_rows.contains(&folder) {
                operations.push_back(Operation::delete(Range {
                    key: key(parts.len()),
                    ..Range::under(folder.clone())
                }));
            }
            self.large_rows.extend((parts.len() > 1).then(|| folder.clone()));
            operations.extend(
                parts.enumerate().map(|(number, part)| Operation::put(key(number), part, 0)),
            );
        }
        Ok(operations)
    }

    fn folder_of(&self, row: &StoredRow) -> String {
        self.writes.client.key(&format!("rows/{}/{:016x}/", row.table, row.id))
    }

    /// Joins and decrypts the entries of one folder.
    fn decode<T: Message + Default>(&self, parts: &[Entry]) -> Result<T, String> {
        let folder = folder(&parts[0].key);
        let plain = self
            .cipher
            .decrypt(folder, Vec::from_iter(parts.iter().map(|part| &part.value[..])).concat())?;
        T::decode(&plain[..]).map_err(|error| format!("{folder} is damaged: {error}"))
    }
}

#[async_trait]
impl Mirror for EtcdMirror {
    async fn commit(&self, changes: Vec<StoredRow>) -> Result<(), String> {
        self.state.lock().await.commit(changes).await
    }

    fn is_ours(&self) -> bool {
        self.leadership.is_held()
    }

    fn lack_of_room(&self) -> Option<String> {
        let used = Size(self.bytes_in_use.load(Relaxed));
        (used.0 > self.quota.0 / 5 * FIFTHS_FOR_NEW_WORK)
            .then(|| format!("etcd holds {used} of its quota of {}", self.quota))
    }
}

/// Returns a key up to its last slash.
fn folder(key: &str) -> &str {
    key.trim_end_matches(|character| character != '/')
}

/// Drops etcd's history up to the last write, and reads how full etcd is. A failure is made up for in the next round.
async fn keep_up(mut client: Client, revision: watch::Receiver<i64>, bytes_in_use: Arc<AtomicU64>) {
    let mut compacted = 0;
    loop {
        if let Ok(status) = client.call::<MemberStatus>("Maintenance/Status", (), READ_LIMIT).await
        {
            bytes_in_use.store(status.bytes_in_use as u64, Relaxed);
        }
        sleep(UPKEEP_INTERVAL).await;
        let latest = *revision.borrow();
        if latest > compacted {
            match client.call::<()>("KV/Compact", Number { value: latest }, READ_LIMIT).await {
                // Somebody else has dropped more.
                Err(status) if status.code() != tonic::Code::OutOfRange => {
                    tracing::warn!("cannot compact {}", status.message())
                }
                _ => compacted = latest,
            }
        }
    }
}

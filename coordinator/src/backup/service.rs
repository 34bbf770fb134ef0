//! The `Backups` service.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use mpictl_common::files::Hasher;
use mpictl_common::identity::Identity;
use mpictl_common::task;
use mpictl_proto::v1::backup_part::Content;
use mpictl_proto::v1::backups_server::Backups;
use mpictl_proto::v1::{self as pb, BackupPart};
use prost::Message;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{AUDIT_LOGS, LOGS, UPLOADS};
use crate::Coordinator;
use crate::database::{Database, DatabaseError, Snapshot};
use crate::trust::Trust;

const PART_BYTES: usize = 1 << 20;
/// A client that takes nothing for this long is given up, since its snapshot keeps old rows from being erased.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct BackupService {
    pub coordinator: Coordinator,
    pub trust: Trust,
    pub database: Database,
    pub state_dir: PathBuf,
    pub data_dir: PathBuf,
}

/// Sends the parts of one backup, from a thread that may block.
struct Sender {
    parts: mpsc::Sender<Result<BackupPart, Status>>,
    runtime: Handle,
    hasher: Hasher,
}

#[tonic::async_trait]
impl Backups for BackupService {
    type TakeStream = ReceiverStream<Result<BackupPart, Status>>;

    async fn take(
        &self,
        request: Request<pb::BackupRequest>,
    ) -> Result<Response<Self::TakeStream>, Status> {
        self.trust.audit.record(Identity::Admin(Identity::admin(&request)?), "backup", "");
        let database = self.database.clone();
        let snapshot = task::blocking(move || database.snapshot()).await??;
        let mut paths: Vec<_> =
            AUDIT_LOGS.iter().map(|name| (self.state_dir.clone(), PathBuf::from(name))).collect();
        paths.extend(
            self.needed_uploads().await?.into_iter().map(|path| (self.data_dir.clone(), path)),
        );
        paths.extend(
            (!request.get_ref().without_logs).then(|| (self.data_dir.clone(), LOGS.into())),
        );
        let id = getrandom::u64().map_err(|error| Status::internal(error.to_string()))?;
        let header = pb::BackupHeader { id, ca_key_pem: self.trust.ca_key().expose_pem() };

        let (parts, receiver) = mpsc::channel(1);
        let sender =
            Sender { parts: parts.clone(), runtime: Handle::current(), hasher: Hasher::default() };
        task::spawn(async move {
            let sent = task::blocking(move || sender.send_all(header, snapshot, &paths)).await;
            if let Err(status) = sent.unwrap_or_else(|error| Err(error.into())) {
                let _ = parts.send_timeout(Err(status), STALL_TIMEOUT).await;
            }
        });
        Ok(Response::new(receiver.into()))
    }
}

impl BackupService {
    /// Lists the uploaded files that live jobs need. The others are only a cache.
    async fn needed_uploads(&self) -> Result<HashSet<PathBuf>, Status> {
        let mut paths = HashSet::new();
        for folder in fs::read_dir(self.data_dir.join(UPLOADS)).into_iter().flatten().flatten() {
            let Ok(user) = folder.file_name().to_string_lossy().parse() else { continue };
            let needed = self.coordinator.engine.needed_inputs(user).await?;
            paths.extend(needed.iter().map(|digest| {
                Path::new(UPLOADS).join(folder.file_name()).join(digest.to_string())
            }));
        }
        Ok(paths)
    }
}

impl Sender {
    /// `paths` are files and folders, each with the directory that it is relative to.
    fn send_all(
        mut self,
        header: pb::BackupHeader,
        snapshot: Snapshot,
        paths: &[(PathBuf, PathBuf)],
    ) -> Result<(), Status> {
        self.send(Content::Header(header))?;
        let (mut rows, mut bytes) = (pb::StoredRows::default(), 0);
        snapshot.each(|row| {
            bytes += row.encoded_len();
            rows.rows.push(row);
            if bytes < PART_BYTES {
                return Ok(());
            }
            bytes = 0;
            self.send(Content::Rows(std::mem::take(&mut rows)))
        })?;
        drop(snapshot);
        self.send(Content::Rows(rows))?;
        paths.iter().try_for_each(|(root, path)| self.send_tree(root, path))?;
        let checksum = std::mem::take(&mut self.hasher).finish().to_bytes();
        self.send(Content::Checksum(checksum))
    }

    /// Sends a file, or all that a folder holds. What is deleted meanwhile is left out.
    fn send_tree(&mut self, root: &Path, path: &Path) -> Result<(), Status> {
        let whole = root.join(path);
        let unreadable =
            |error: io::Error| Status::data_loss(format!("cannot read {whole:?}: {error}"));
        let opened = File::open(&whole).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened.map_err(unreadable)?,
        };
        if metadata.is_dir() {
            let mut entries = fs::read_dir(&whole).into_iter().flatten();
            return entries.try_for_each(|entry| {
                self.send_tree(root, &path.join(entry.map_err(unreadable)?.file_name()))
            });
        }
        let mut file = file.take(metadata.len());
        loop {
            let mut data = Vec::new();
            let length =
                file.by_ref().take(PART_BYTES as u64).read_to_end(&mut data).map_err(unreadable)?;
            self.send(Content::File(pb::BackupFile {
                path: path.to_string_lossy().into(),
                data: data.into(),
            }))?;
            if length < PART_BYTES {
                return Ok(());
            }
        }
    }

    fn send(&mut self, content: Content) -> Result<(), Status> {
        let part = BackupPart { content: Some(content) };
        self.hasher.update(&part.encode_to_vec());
        let sent = self.runtime.block_on(self.parts.send_timeout(Ok(part), STALL_TIMEOUT));
        sent.map_err(|_| Status::aborted("the client did not take the backup in time"))
    }
}

impl From<DatabaseError> for Status {
    fn from(error: DatabaseError) -> Self {
        Self::internal(error.to_string())
    }
}

//! Where jobs and nodes are kept: SQLite for a standing coordinator, memory for one inside `run`.

mod schema;
mod writer;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use mpictl_common::ids::{JobId, UserName};
use mpictl_proto::v1 as pb;
use rusqlite::Connection;
use tonic::Status;

pub use self::schema::{Saved, StoreError};
pub use self::writer::{Write, WriteOutcome};
use crate::cluster::Record;

#[derive(Clone)]
pub enum Store {
    /// Ended jobs, oldest first. A `run` has only one.
    Memory(Arc<Mutex<Vec<pb::JobStatus>>>),
    /// Reads have their own connection, so that they never wait for a commit.
    Disk { writes: mpsc::Sender<Vec<Write>>, reader: Arc<Mutex<Connection>> },
}

impl Store {
    pub fn in_memory() -> Self {
        Self::Memory(Arc::default())
    }

    pub fn holding(ended: pb::JobStatus) -> Self {
        Self::Memory(Arc::new(Mutex::new(vec![ended])))
    }

    /// `report` is called on the writer's thread with the outcomes of each commit.
    pub fn open(
        path: &Path,
        report: impl Fn(Vec<WriteOutcome>) + Send + 'static,
    ) -> Result<(Self, Saved), StoreError> {
        let (writer, reader) = (schema::open(path)?, schema::open(path)?);
        let saved = schema::load(&reader)?;
        let writes = writer::start(writer, report)?;
        Ok((Self::Disk { writes, reader: Arc::new(Mutex::new(reader)) }, saved))
    }

    /// Commits the writes together. Returns the outcomes that are known at once; the rest are
    /// reported. The writer's queue is bounded by its users: a job has one save outstanding.
    pub fn write(&self, batch: Vec<Write>) -> Vec<WriteOutcome> {
        match self {
            Self::Disk { writes, .. } => match writes.send(batch) {
                Ok(()) => Vec::new(),
                Err(mpsc::SendError(batch)) => {
                    writer::failed(&batch, "the database writer has stopped")
                }
            },
            Self::Memory(ended) => {
                let keep = |write| {
                    let Write::SaveJob(id, record) = write else { return None };
                    if let Record::Ended { status, .. } = record {
                        lock(ended).push(*status);
                    }
                    Some(WriteOutcome::Saved(id, Ok(())))
                };
                batch.into_iter().filter_map(keep).collect()
            }
        }
    }

    pub async fn ended(
        &self,
        id: JobId,
        with_shares: bool,
    ) -> Result<Option<pb::JobStatus>, Status> {
        match self {
            Self::Disk { reader, .. } => {
                read(reader, move |db| schema::ended(db, id, with_shares)).await
            }
            Self::Memory(ended) => {
                let found = lock(ended).iter().find(|status| status.id == id.to_string()).cloned();
                Ok(if with_shares { found } else { found.as_ref().map(schema::summary) })
            }
        }
    }

    /// Summaries of the jobs that ended last.
    pub async fn latest(&self, limit: u32) -> Result<Vec<pb::JobStatus>, Status> {
        match self {
            Self::Disk { reader, .. } => read(reader, move |db| schema::latest(db, limit)).await,
            Self::Memory(ended) => {
                Ok(lock(ended).iter().rev().take(limit as usize).map(schema::summary).collect())
            }
        }
    }

    /// Whether the job, live or ended, is known to be absent from the disk.
    pub async fn lacks(&self, id: JobId) -> bool {
        let Self::Disk { reader, .. } = self else { return false };
        read(reader, move |db| schema::holds(db, id)).await.is_ok_and(|held| !held)
    }

    /// The job that an earlier copy of this request made.
    pub async fn submitted(
        &self,
        user: &UserName,
        request_id: &str,
    ) -> Result<Option<JobId>, Status> {
        let Self::Disk { reader, .. } = self else { return Ok(None) };
        let (user, request_id) = (user.clone(), request_id.to_owned());
        read(reader, move |db| schema::submitted(db, &user, &request_id)).await
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn read<T: Send + 'static>(
    reader: &Arc<Mutex<Connection>>,
    query: impl FnOnce(&Connection) -> Result<T, StoreError> + Send + 'static,
) -> Result<T, Status> {
    let reader = Arc::clone(reader);
    let answer = tokio::task::spawn_blocking(move || query(&lock(&reader))).await;
    answer
        .map_err(|error| Status::internal(error.to_string()))?
        .map_err(|error| Status::internal(error.to_string()))
}

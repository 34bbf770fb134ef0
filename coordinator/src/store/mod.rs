//! Keeps the records of jobs and nodes: in the database, or in memory for a coordinator that nothing outlives.

mod memory;
mod records;
mod reserve;
mod usage;
mod writer;

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use mpictl_common::ids::{JobId, UserName};
use mpictl_common::{job_filter, task};
use mpictl_proto::v1 as pb;
use rusqlite::Connection;
use tonic::Status;

use self::memory::MemoryStore;
pub use self::records::StoreError;
use self::reserve::Reserve;
use self::usage::UserUsage;
pub use self::writer::{Write, WriteOutcome};
use crate::cluster::{JobQuery, SavedState, Time};
use crate::database::Database;

/// A handle to the records. Clones share them.
#[derive(Clone)]
pub enum Store {
    Memory(Arc<Mutex<MemoryStore>>),
    /// Writes go to the writer's thread. Reads have their own connection, so they never wait for a
    /// commit.
    Disk {
        database: Database,
        writes: mpsc::Sender<Vec<Write>>,
        reader: Arc<Mutex<Connection>>,
    },
}

impl Store {
    pub fn in_memory() -> Self {
        Self::Memory(Arc::default())
    }

    /// Makes a store in memory that already holds one job.
    pub fn with_ended_job(ended: pb::JobStatus) -> Self {
        Self::Memory(Arc::new(Mutex::new(MemoryStore::with_ended_job(ended))))
    }

    /// Starts to use the database, and returns what the last coordinator saved. `report` is called on the
    /// writer's thread with the outcomes of each commit.
    pub fn open(
        database: Database,
        report: impl Fn(Vec<WriteOutcome>) + Send + 'static,
    ) -> Result<(Self, SavedState), StoreError> {
        let reader = database.reader()?;
        let saved = records::load(&reader)?;
        let reserve = Reserve::open(&database.path().with_extension("reserve"))
            .map_err(StoreError::Reserve)?;
        let writes = writer::start(database.clone(), reserve, report)?;
        Ok((Self::Disk { database, writes, reader: Arc::new(Mutex::new(reader)) }, saved))
    }

    /// Returns the database, if there is one.
    pub fn database(&self) -> Option<&Database> {
        if let Self::Disk { database, .. } = self { Some(database) } else { None }
    }

    /// Commits the writes together, without waiting. Returns the outcomes that are known at once,
    /// and the rest go to `report`. The writer's queue is bounded because a job or a node has one
    /// save outstanding at most.
    pub fn write(&self, batch: Vec<Write>) -> Vec<WriteOutcome> {
        match self {
            Self::Disk { writes, .. } => match writes.send(batch) {
                Ok(()) => Vec::new(),
                Err(mpsc::SendError(batch)) => {
                    writer::failed(&batch, "the database writer has stopped")
                }
            },
            Self::Memory(memory) => {
                batch.into_iter().filter_map(|it| lock(memory).write(it)).collect()
            }
        }
    }

    /// Returns the status of a job that has ended, or only its summary.
    pub async fn ended(
        &self,
        id: JobId,
        with_shares: bool,
    ) -> Result<Option<pb::JobStatus>, Status> {
        match self {
            Self::Disk { reader, .. } => {
                read(reader, move |db| records::ended(db, id, with_shares)).await
            }
            Self::Memory(memory) => {
                let found = lock(memory).find(id).cloned();
                Ok(if with_shares { found } else { found.as_ref().map(records::summary) })
            }
        }
    }

    /// Returns the summaries of the last jobs to end that a query asks for, newest first, and how many more there
    /// are.
    pub async fn latest_ended(&self, query: JobQuery) -> Result<(Vec<pb::JobStatus>, u64), Status> {
        let memory = match self {
            _ if !job_filter::admits_ended(query.filter()) => return Ok((Vec::new(), 0)),
            Self::Disk { reader, .. } => {
                return read(reader, move |db| records::latest_ended(db, &query)).await;
            }
            Self::Memory(memory) => lock(memory),
        };
        let passing = memory.ended().rev().filter(|job| {
            (job.membership.is_none() || query.lists_members())
                && query.ended_from.until.is_none_or(|until| job.ended_at_ms() <= until.0)
                && query.passes_whole(job)
        });
        let mut passing = passing.skip(query.ended_from.skip);
        let latest =
            passing.by_ref().take(query.request.ended_limit as usize).map(records::summary);
        Ok((latest.collect(), passing.count() as u64))
    }

    /// Returns each user's count of jobs that ended in this span, and the part of their usage that lies in it.
    pub async fn usage(&self, span: RangeInclusive<Time>) -> Result<Vec<UserUsage>, Status> {
        let Self::Disk { reader, .. } = self else { return Ok(Vec::new()) };
        read(reader, move |db| usage::by_user(db, span)).await
    }

    /// Says whether the database surely has no record of the job, live or ended. An error gives
    /// false.
    pub async fn is_known_absent(&self, id: JobId) -> bool {
        let Self::Disk { reader, .. } = self else { return false };
        read(reader, move |db| records::contains(db, id)).await.is_ok_and(|held| !held)
    }

    /// Finds the job that an earlier copy of this request made.
    pub async fn job_of_request(
        &self,
        user: &UserName,
        request_id: &str,
    ) -> Result<Option<JobId>, Status> {
        let reader = match self {
            Self::Disk { reader, .. } => reader,
            Self::Memory(it) => return Ok(lock(it).job_of_request(user.as_str(), request_id)),
        };
        let (user, request_id) = (user.clone(), request_id.to_owned());
        read(reader, move |db| records::job_of_request(db, &user, &request_id)).await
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
    let answer = task::blocking(move || query(&lock(&reader))).await?;
    answer.map_err(|error| Status::internal(error.to_string()))
}

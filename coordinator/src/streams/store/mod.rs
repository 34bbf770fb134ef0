//! Stored output, in segments that are dropped oldest first to stay within the caps.
//!
//! One [`Writer`] makes every change, in the order asked. On disk it has a thread of its own.
//! Readers share only a live job's [`Index`] with it, and read the segments themselves.

mod disk;
mod index;
mod marks;
mod medium;
mod writer;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_common::units::Size;
use mpictl_proto::v1 as pb;
use tokio::sync::{oneshot, watch};
use tonic::Status;

use disk::Disk;
use index::Index;
pub use index::{Extent, StreamKey};
pub use marks::Mark;
use medium::{Medium, SegmentId};
use writer::Writer;

/// Logs leave this much of their file system free, so that the database has room.
const RESERVE: Size = Size(64 << 20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogCaps {
    /// For stdout and stderr together, in one attempt.
    pub per_rank: Size,
    pub total: Size,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot keep logs in {}: {cause}", path.display())]
pub struct LogStoreError {
    path: PathBuf,
    cause: io::Error,
}

#[derive(Clone)]
pub struct LogStore {
    medium: Arc<Medium>,
    writer: WriterHandle,
}

type Task = Box<dyn FnOnce(&mut Writer) + Send>;

#[derive(Clone)]
enum WriterHandle {
    Inline(Arc<Mutex<Writer>>),
    /// The queue is bounded by its callers: one task for each call in progress, three for each job.
    Thread(mpsc::Sender<Task>),
}

impl LogStore {
    /// Enough to see what a job is doing now.
    pub fn in_memory() -> Self {
        let medium = Arc::new(Medium::Memory(Mutex::default()));
        let caps = LogCaps { per_rank: Size(1 << 20), total: Size(8 << 20) };
        let writer = Writer::new(Arc::clone(&medium), caps, 0);
        Self { medium, writer: WriterHandle::Inline(Arc::new(Mutex::new(writer))) }
    }

    /// Makes the directory if need be, and blocks while it measures what is there.
    pub fn open(directory: &Path, caps: LogCaps) -> Result<Self, LogStoreError> {
        Self::open_with_reserve(directory, caps, RESERVE)
    }

    pub(super) fn open_with_reserve(
        directory: &Path,
        caps: LogCaps,
        reserve: Size,
    ) -> Result<Self, LogStoreError> {
        let failed = |cause| LogStoreError { path: directory.into(), cause };
        let disk = Disk::open(directory, reserve).map_err(failed)?;
        let used = disk.measure().map_err(failed)?;
        let medium = Arc::new(Medium::Disk(disk));
        let mut writer = Writer::new(Arc::clone(&medium), caps, used);
        let (tasks, queue) = mpsc::channel::<Task>();
        std::thread::Builder::new()
            .name("log-store".into())
            .spawn(move || queue.into_iter().for_each(|task| task(&mut writer)))
            .map_err(failed)?;
        Ok(Self { medium, writer: WriterHandle::Thread(tasks) })
    }

    /// The jobs that have output here.
    pub async fn jobs(&self) -> Result<Vec<JobId>, Status> {
        self.consult(Medium::jobs).await
    }

    pub(super) fn job_live(&self, job: JobId) {
        self.tell(move |writer| writer.job_live(job));
    }

    pub(super) fn job_over(&self, job: JobId) {
        self.tell(move |writer| writer.job_over(job));
    }

    pub(super) fn expire(&self, job: JobId) {
        self.tell(move |writer| writer.expire(job));
    }

    /// Stores what is new in the pieces, as far as there is room.
    pub(super) async fn append(
        &self,
        id: AttemptId,
        share: u32,
        pieces: Vec<pb::Piece>,
    ) -> Result<(), Status> {
        self.append_as_of(id, share, pieces, crate::clock::wall_clock_ms()).await
    }

    pub(super) async fn append_as_of(
        &self,
        id: AttemptId,
        share: u32,
        pieces: Vec<pb::Piece>,
        at_ms: u64,
    ) -> Result<(), Status> {
        self.ask(move |writer| writer.append(id, share, &pieces, at_ms)).await
    }

    /// The channel is closed once the job is over.
    pub(super) async fn watch(&self, job: JobId) -> Result<watch::Receiver<Index>, Status> {
        if let Some(index) = self.ask(move |writer| writer.watch(job)).await? {
            return Ok(index);
        }
        let index = self.consult(move |medium| medium.index(job)).await?;
        Ok(watch::channel(index).1)
    }

    /// Reads a range of offsets within one segment. Nothing comes back if it has been dropped.
    pub(super) async fn read(
        &self,
        job: JobId,
        stream: StreamKey,
        start: u64,
        range: Range<u64>,
    ) -> Result<Bytes, Status> {
        let (at, length) = (range.start - start, (range.end - range.start) as usize);
        self.consult(move |medium| medium.read(SegmentId { job, stream, start }, at, length)).await
    }

    /// Of the segment that starts there.
    pub(super) async fn marks(
        &self,
        job: JobId,
        stream: StreamKey,
        start: u64,
    ) -> Result<Vec<Mark>, Status> {
        self.consult(move |medium| medium.marks(SegmentId { job, stream, start })).await
    }

    fn tell(&self, task: impl FnOnce(&mut Writer) + Send + 'static) {
        match &self.writer {
            WriterHandle::Inline(writer) => {
                task(&mut writer.lock().unwrap_or_else(PoisonError::into_inner));
            }
            WriterHandle::Thread(tasks) => drop(tasks.send(Box::new(task))),
        }
    }

    async fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Writer) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.tell(move |writer| drop(reply.send(task(writer))));
        answer.await.map_err(|_| Status::internal("the log store has stopped"))
    }

    async fn consult<T: Send + 'static>(
        &self,
        task: impl FnOnce(&Medium) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let medium = Arc::clone(&self.medium);
        let result = match *self.medium {
            Medium::Memory(_) => task(&medium),
            Medium::Disk(_) => tokio::task::spawn_blocking(move || task(&medium))
                .await
                .unwrap_or_else(|error| Err(error.into())),
        };
        result.map_err(|cause| Status::data_loss(format!("cannot read the stored logs: {cause}")))
    }
}

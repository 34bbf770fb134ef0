//! Stores output. Each stream is kept in segments, which are dropped oldest first to stay within
//! the caps.
//!
//! One [`Writer`] makes every change, in the order asked. On disk it has a thread of its own.
//! Readers share only a live job's [`Index`] with it, and read the segments themselves.

mod backend;
mod disk;
pub mod excerpt;
mod index;
mod timestamps;
mod writer;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_common::task;
use mpictl_common::units::Size;
use mpictl_proto::v1 as pb;
use tokio::sync::{oneshot, watch};
use tonic::Status;

use backend::{Backend, SegmentId};
use disk::Disk;
use index::Index;
pub use index::{Extent, StreamKey};
pub use timestamps::Timestamp;
use writer::Writer;

/// Logs leave this much of their file system free, so that the database has room.
const RESERVE: Size = Size(64 << 20);

/// The limits on stored output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogCaps {
    /// The limit for one rank's stdout and stderr together, in one attempt.
    pub per_rank: Size,
    /// The limit for all jobs together.
    pub total: Size,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot keep logs in {}: {cause}", path.display())]
pub struct LogStoreError {
    path: PathBuf,
    cause: io::Error,
}

/// A handle to the stored output. Clones share it.
#[derive(Clone)]
pub struct LogStore {
    backend: Arc<Backend>,
    writer: WriterHandle,
}

type Task = Box<dyn FnOnce(&mut Writer) + Send>;

#[derive(Clone)]
enum WriterHandle {
    /// In memory nothing blocks, so the caller runs the writer itself.
    Inline(Arc<Mutex<Writer>>),
    /// The queue of the writer's thread. Its callers bound it: one task for each call in progress,
    /// and three for each job.
    Thread(mpsc::Sender<Task>),
}

impl LogStore {
    /// Makes a small store in memory, which holds enough to see what a job is doing now.
    pub fn in_memory() -> Self {
        let backend = Arc::new(Backend::Memory(Mutex::default()));
        let caps = LogCaps { per_rank: Size(1 << 20), total: Size(8 << 20) };
        let writer = Writer::new(Arc::clone(&backend), caps, 0);
        Self { backend, writer: WriterHandle::Inline(Arc::new(Mutex::new(writer))) }
    }

    /// Opens a store on disk. It makes the directory if need be. Writes wait until what is there has been measured.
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
        let backend = Arc::new(Backend::Disk(disk));
        let ((tasks, queue), written) = (mpsc::channel::<Task>(), Arc::clone(&backend));
        task::thread("log-store", move || {
            let used = written.measure().inspect_err(|error| {
                tracing::warn!(%error, "cannot measure the stored logs, so they may pass their cap");
            });
            let mut writer = Writer::new(written, caps, used.unwrap_or(0));
            queue.into_iter().for_each(|task| task(&mut writer));
        })
            .map_err(|error| failed(error.into()))?;
        Ok(Self { backend, writer: WriterHandle::Thread(tasks) })
    }

    /// Lists the jobs that have output here.
    pub async fn jobs(&self) -> Result<Vec<JobId>, Status> {
        self.read_backend(Backend::jobs).await
    }

    pub(super) fn job_live(&self, job: JobId) {
        self.send_task(move |writer| writer.job_live(job));
    }

    pub(super) fn job_over(&self, job: JobId) {
        self.send_task(move |writer| writer.job_over(job));
    }

    pub(super) fn expire(&self, job: JobId) {
        self.send_task(move |writer| writer.expire(job));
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

    /// Does the same as [`Self::append`], and records `at_ms` as the time of arrival.
    pub(super) async fn append_as_of(
        &self,
        id: AttemptId,
        share: u32,
        pieces: Vec<pb::Piece>,
        at_ms: u64,
    ) -> Result<(), Status> {
        self.run_task(move |writer| writer.append(id, share, &pieces, at_ms)).await
    }

    /// Follows the index of a job's output. The channel is closed once the job is over.
    pub(super) async fn watch(&self, job: JobId) -> Result<watch::Receiver<Index>, Status> {
        if let Some(index) = self.run_task(move |writer| writer.watch(job)).await? {
            return Ok(index);
        }
        let index = self.read_backend(move |backend| backend.index(job)).await?;
        Ok(watch::channel(index).1)
    }

    /// Reads a range of offsets from the segment that begins at `start`. The result is empty if the
    /// segment has been dropped.
    pub(super) async fn read(
        &self,
        job: JobId,
        stream: StreamKey,
        start: u64,
        range: Range<u64>,
    ) -> Result<Bytes, Status> {
        let (at, length) = (range.start - start, (range.end - range.start) as usize);
        self.read_backend(move |backend| backend.read(SegmentId { job, stream, start }, at, length))
            .await
    }

    /// Reads the timestamps of the segment that begins at `start`.
    pub(super) async fn timestamps(
        &self,
        job: JobId,
        stream: StreamKey,
        start: u64,
    ) -> Result<Vec<Timestamp>, Status> {
        self.read_backend(move |backend| backend.timestamps(SegmentId { job, stream, start })).await
    }

    /// Gives the writer a task, without waiting for it.
    fn send_task(&self, task: impl FnOnce(&mut Writer) + Send + 'static) {
        match &self.writer {
            WriterHandle::Inline(writer) => {
                task(&mut writer.lock().unwrap_or_else(PoisonError::into_inner));
            }
            WriterHandle::Thread(tasks) => drop(tasks.send(Box::new(task))),
        }
    }

    /// Gives the writer a task, and waits for its result.
    async fn run_task<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Writer) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.send_task(move |writer| drop(reply.send(task(writer))));
        answer.await.map_err(|_| Status::internal("the log store has stopped"))
    }

    /// Reads from the backend without the writer. On disk, a thread that may block does it.
    async fn read_backend<T: Send + 'static>(
        &self,
        task: impl FnOnce(&Backend) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let backend = Arc::clone(&self.backend);
        let result = match *self.backend {
            Backend::Memory(_) => task(&backend),
            Backend::Disk(_) => task::blocking(move || task(&backend)).await?,
        };
        result.map_err(|cause| Status::data_loss(format!("cannot read the stored logs: {cause}")))
    }
}

//! The plain files on the node that hold a copy of each stream: `DIR/JOB/ATTEMPT/W.R.STREAM`.
//!
//! A file system can hang, so each directory has a thread that opens and writes its files. The
//! shepherd's loop only adds to that thread's queue. A full queue holds the ranks back, as a slow
//! reader does, until the thread catches up or its directory is given up.

use std::collections::{HashMap, VecDeque};
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::ids::ProcessId;
use mpictl_common::task;
use mpictl_common::units::show_duration;
use mpictl_proto::v1::StreamKind;

use crate::shepherd::own_process::now;
use crate::shepherd::poller::Waker;

/// The size at which a directory's queue is full.
const MAX_QUEUE_BYTES: usize = 1 << 20;
/// The cost of each task besides its data, so that a flood of tiny writes is bounded too.
const TASK_OVERHEAD: usize = 128;
/// How long one open, write or close may take. After that, a directory that the job is waiting for
/// is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("cannot write logs in {dir:?}: {cause}; check --log-dir")]
pub struct LogError {
    pub dir: PathBuf,
    pub cause: io::Error,
}

/// A directory that exists and takes the attempt's logs.
#[derive(Debug, PartialEq, Eq)]
pub struct LogDir {
    pub path: PathBuf,
    /// What the name of each file starts with.
    pub prefix: String,
    /// The mode of the files. Without it they follow the umask.
    pub mode: Option<u32>,
}

/// One step of writing a stream's file. The number is the stream's.
#[derive(Clone)]
enum Task {
    Open(usize, ProcessId, StreamKind),
    Write(usize, Bytes),
    Close(usize),
}

impl Task {
    fn cost(&self) -> usize {
        TASK_OVERHEAD + if let Self::Write(_, data) = self { data.len() } else { 0 }
    }
}

/// What the loop shares with one directory's thread. No file is touched while it is locked.
#[derive(Default)]
struct Queue {
    /// The tasks that are not finished. The thread is working on the first.
    tasks: VecDeque<Task>,
    bytes: usize,
    /// When the first task became the first.
    since: Duration,
    /// The first failure that the loop has not yet taken.
    error: Option<io::Error>,
}

/// One directory with its queue.
struct LogWriter {
    dir: LogDir,
    queue: Mutex<Queue>,
    /// Notified when the queue becomes empty, and when it stops being so.
    changed: Condvar,
}

impl LogWriter {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Carries out tasks for as long as the process lives.
    fn run(&self, waker: &Waker) {
        let mut files = HashMap::new();
        loop {
            let queue = self.changed.wait_while(self.queue(), |queue| queue.tasks.is_empty());
            let next = queue.unwrap_or_else(PoisonError::into_inner).tasks.front().cloned();
            let Some(task) = next else { continue };
            let error = self.carry_out(&task, &mut files).err();

            let mut queue = self.queue();
            let was_full = queue.bytes >= MAX_QUEUE_BYTES;
            queue.bytes -= queue.tasks.pop_front().as_ref().map_or(0, Task::cost);
            queue.since = now();
            if was_full || queue.tasks.is_empty() || error.is_some() {
                waker.wake();
                self.changed.notify_all();
            }
            queue.error = queue.error.take().or(error);
        }
    }

    fn carry_out(&self, task: &Task, files: &mut HashMap<usize, File>) -> io::Result<()> {
        match task {
            Task::Open(stream, ProcessId { world, rank }, kind) => {
                let LogDir { path, prefix, mode } = &self.dir;
                let suffix = if *kind == StreamKind::Stdout { "stdout" } else { "stderr" };
                let file = File::create(path.join(format!("{prefix}{world}.{rank}.{suffix}")))?;
                if let Some(mode) = mode {
                    file.set_permissions(Permissions::from_mode(*mode))?;
                }
                files.insert(*stream, file);
            }
            // A file that fails is given up, so that it has no hole in the middle.
            Task::Write(stream, data) => {
                if let Some(mut file) = files.remove(stream) {
                    file.write_all(data)?;
                    files.insert(*stream, file);
                }
            }
            Task::Close(stream) => drop(files.remove(stream)),
        }
        Ok(())
    }
}

/// The log directories of one share. Only `wait_until_written` blocks.
#[derive(Default)]
pub struct Logs {
    writers: Vec<Arc<LogWriter>>,
}

impl Logs {
    /// Starts to log into `dir`. `waker` is called when there is news for the methods below.
    pub fn add(&mut self, dir: LogDir, waker: Waker) -> Result<(), LogError> {
        let writer = Arc::new(LogWriter { dir, queue: Mutex::default(), changed: Condvar::new() });
        let theirs = Arc::clone(&writer);
        let started = task::thread("logs", move || theirs.run(&waker));
        started.map_err(|error| LogError { dir: writer.dir.path.clone(), cause: error.into() })?;
        self.writers.push(writer);
        Ok(())
    }

    /// Creates the files of a stream, which the caller knows by the number `stream`.
    pub fn open(&self, stream: usize, process: ProcessId, kind: StreamKind) {
        self.push(&Task::Open(stream, process, kind));
    }

    /// Appends to each of a stream's files. The caller bounds the queues by asking `has_room`.
    pub fn write(&self, stream: usize, data: &[u8]) {
        if !self.writers.is_empty() {
            self.push(&Task::Write(stream, Bytes::copy_from_slice(data)));
        }
    }

    pub fn close(&self, stream: usize) {
        self.push(&Task::Close(stream));
    }

    pub fn has_room(&self) -> bool {
        self.writers.iter().all(|writer| writer.queue().bytes < MAX_QUEUE_BYTES)
    }

    /// Whether everything has been written, and every failure taken.
    pub fn is_written(&self) -> bool {
        let mut queues = self.writers.iter().map(|writer| writer.queue());
        queues.all(|queue| queue.tasks.is_empty() && queue.error.is_none())
    }

    /// Returns when `take_errors` would give up a directory. `ending` says that the job waits for
    /// every write, and not only for room.
    pub fn deadline(&self, ending: bool) -> Option<Duration> {
        self.writers.iter().filter_map(|writer| give_up_at(&writer.queue(), ending)).min()
    }

    /// Gives up the directories that have stalled, and returns every new failure.
    pub fn take_errors(&mut self, ending: bool, now: Duration) -> Vec<LogError> {
        let mut errors = Vec::new();
        self.writers.retain(|writer| {
            let mut queue = writer.queue();
            let error = |cause| LogError { dir: writer.dir.path.clone(), cause };
            errors.extend(queue.error.take().map(error));
            let stalled = give_up_at(&queue, ending).is_some_and(|at| at <= now);
            if stalled {
                *queue = Queue::default();
                let cause = format!("it has not answered for {}", show_duration(STALL_TIMEOUT));
                errors.push(error(io::Error::other(cause)));
            }
            !stalled
        });
        errors
    }

    /// Blocks until everything is written, or until `timeout` has passed.
    pub fn wait_until_written(&self, timeout: Duration) {
        let deadline = now() + timeout;
        for writer in &self.writers {
            let left = deadline.saturating_sub(now());
            let is_busy = |queue: &mut Queue| !queue.tasks.is_empty();
            drop(writer.changed.wait_timeout_while(writer.queue(), left, is_busy));
        }
    }

    fn push(&self, task: &Task) {
        for writer in &self.writers {
            let mut queue = writer.queue();
            if queue.tasks.is_empty() {
                queue.since = now();
                writer.changed.notify_all();
            }
            queue.bytes += task.cost();
            queue.tasks.push_back(task.clone());
        }
    }
}

/// Returns when a directory is given up, if the job is waiting for it.
fn give_up_at(queue: &Queue, ending: bool) -> Option<Duration> {
    let is_awaited = queue.bytes >= MAX_QUEUE_BYTES || (ending && !queue.tasks.is_empty());
    is_awaited.then(|| queue.since + STALL_TIMEOUT)
}

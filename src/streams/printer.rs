//! Puts ranks' output and notices on stdout and stderr, in bounded memory.
//!
//! Each descriptor has a lane of its own, so that a stalled stdout keeps nothing from stderr. If
//! both lead to the same place, as on a terminal, they share a lane, so that lines stay whole there.
//! Streams that go to files have one more lane between them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use mpictl_proto::v1::StreamKind;
use nix::errno::Errno;
use nix::sys::stat::fstat;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::Descriptor;
use super::files::Files;
use super::live_line::LiveLine;
use super::pattern::Style;
use super::sink::Sink;
use super::weave::{Chunk, Source, Weaver};
use crate::console::signed;

/// Output that waits to be written. Past this, [`Printer::print`] waits.
const QUEUE_BYTES: usize = 2 << 20;

/// The least that a call is charged, which bounds the number of small ones.
const LEAST_COST: usize = 8 << 10;

/// Notices that wait for a stalled stderr. Further ones are dropped.
const MAX_NOTICES: usize = 1024;

#[derive(Clone)]
pub struct Printer {
    /// The last takes stderr.
    lanes: Arc<[mpsc::UnboundedSender<Task>]>,
    files: Option<(mpsc::UnboundedSender<Task>, Arc<Style>)>,
    room: Arc<Semaphore>,
    notice_room: Arc<Semaphore>,
    impatient: watch::Sender<bool>,
    failure: watch::Sender<Option<Errno>>,
}

enum Task {
    Print(Vec<Chunk>, Arc<Receipt>),
    Live(Option<String>, OwnedSemaphorePermit),
    Finish(Option<String>, oneshot::Sender<()>),
}

/// Dropped when every lane has dealt with one call's output, and so with all before it.
struct Receipt {
    _room: Option<OwnedSemaphorePermit>,
    then: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(then) = self.then.take() {
            then();
        }
    }
}

impl Printer {
    pub fn standard(style: Style) -> Self {
        Self::new(Box::new(io::stdout()), Box::new(io::stderr()), style)
    }

    pub fn new(stdout: Descriptor, stderr: Descriptor, style: Style) -> Self {
        let place = |to: &Descriptor| fstat(to.as_fd()).map(|file| (file.st_dev, file.st_ino));
        let apart = place(&stdout) != place(&stderr);
        let (impatient, failure) = (watch::Sender::new(false), watch::Sender::new(None));
        let lanes = std::iter::once(stdout).chain(apart.then_some(stderr)).map(|descriptor| {
            let (lane, tasks) = mpsc::unbounded_channel();
            let sink = Sink::new(descriptor, impatient.subscribe());
            tokio::spawn(run_lane(tasks, Weaver::new(style.label.clone()), sink, failure.clone()));
            lane
        });
        let mut printer = Self {
            lanes: lanes.collect(),
            files: None,
            room: Arc::new(Semaphore::new(QUEUE_BYTES)),
            notice_room: Arc::new(Semaphore::new(MAX_NOTICES)),
            impatient,
            failure,
        };
        if style.stdout_file.is_some() || style.stderr_file.is_some() {
            let (lane, tasks) = mpsc::unbounded_channel();
            tokio::spawn(run_files(tasks, Files::new(style.clone()), printer.clone()));
            printer.files = Some((lane, Arc::new(style)));
        }
        printer
    }

    /// Returns once the chunks are queued. `then` runs when they are written, held or discarded.
    pub async fn print(&self, mut chunks: Vec<Chunk>, then: impl FnOnce() + Send + Sync + 'static) {
        let bytes: usize = chunks.iter().map(|chunk| chunk.data.len() + size_of::<Chunk>()).sum();
        let cost = bytes.clamp(LEAST_COST, QUEUE_BYTES) as u32;
        let room = Arc::clone(&self.room).acquire_many_owned(cost).await.ok();
        let receipt = Arc::new(Receipt { _room: room, then: Some(Box::new(then)) });
        if let Some((lane, style)) = &self.files {
            let own = chunks.extract_if(.., |chunk| {
                matches!(chunk.source, Source::Rank(stream) if style.file(stream.kind).is_some())
            });
            let _ = lane.send(Task::Print(own.collect(), Arc::clone(&receipt)));
        }
        if let [stdout, _] = &*self.lanes {
            let own = chunks.extract_if(.., |chunk| {
                matches!(chunk.source, Source::Rank(stream) if stream.kind == StreamKind::Stdout)
            });
            let _ = stdout.send(Task::Print(own.collect(), Arc::clone(&receipt)));
        }
        self.send_to_stderr(Task::Print(chunks, receipt));
    }

    pub fn notice(&self, line: String) {
        if let Ok(room) = Arc::clone(&self.notice_room).try_acquire_owned() {
            let receipt = Arc::new(Receipt { _room: Some(room), then: None });
            self.send_to_stderr(Task::Print(vec![Chunk::notice(line)], receipt));
        }
    }

    pub fn live(&self, line: Option<String>) {
        if let Ok(room) = Arc::clone(&self.notice_room).try_acquire_owned() {
            self.send_to_stderr(Task::Live(line, room));
        }
    }

    pub fn abandon_if_stalled(&self) {
        self.impatient.send_replace(true);
    }

    /// Resolves with the first error that a write gave.
    pub async fn failed(&self) -> io::Error {
        let mut failure = self.failure.subscribe();
        let errno = failure.wait_for(Option::is_some).await.ok().and_then(|errno| *errno);
        errno.unwrap_or(Errno::EIO).into()
    }

    /// Writes all that is queued or held, and then `last_words` on stderr.
    pub async fn finish(self, mut last_words: Option<String>) -> io::Result<()> {
        if let Some((lane, _)) = &self.files {
            let (done, finished) = oneshot::channel();
            let _ = lane.send(Task::Finish(None, done));
            let _ = finished.await;
        }
        for (number, lane) in (1..).zip(self.lanes.iter()) {
            let (done, finished) = oneshot::channel();
            let _ =
                lane.send(Task::Finish(last_words.take_if(|_| number == self.lanes.len()), done));
            let _ = finished.await;
        }
        self.failure.borrow().map_or(Ok(()), |errno| Err(errno.into()))
    }

    fn send_to_stderr(&self, task: Task) {
        if let Some(lane) = self.lanes.last() {
            let _ = lane.send(task);
        }
    }
}

async fn run_lane(
    mut tasks: mpsc::UnboundedReceiver<Task>,
    mut weaver: Weaver,
    mut sink: Sink,
    failure: watch::Sender<Option<Errno>>,
) {
    let mut now = Duration::ZERO;
    let (mut finished, mut live) = (None, LiveLine::default());
    while finished.is_none() {
        let Some(arrived) = receive(&mut tasks, weaver.deadline(), &mut now).await else { return };
        let mut receipts = Vec::new();
        for task in arrived {
            match task {
                Task::Print(chunks, receipt) => {
                    chunks.into_iter().for_each(|chunk| weaver.push(chunk, now));
                    receipts.push(receipt);
                }
                Task::Live(line, _room) => live.set(line),
                Task::Finish(last_words, done) => {
                    live.set(None);
                    weaver.finish(last_words);
                    finished = Some(done);
                    break;
                }
            }
        }
        weaver.release(now);
        if let Err(errno) = sink.write(live.around(weaver.take())).await {
            failure.send_modify(|first| *first = first.or(Some(errno)));
        }
    }
}

/// `printer` is for telling of a file that cannot be written.
async fn run_files(mut tasks: mpsc::UnboundedReceiver<Task>, mut files: Files, printer: Printer) {
    let mut now = Duration::ZERO;
    let mut finished = None;
    while finished.is_none() {
        let Some(arrived) = receive(&mut tasks, files.deadline(), &mut now).await else { return };
        let mut receipts = Vec::new();
        for task in arrived {
            match task {
                Task::Print(chunks, receipt) => {
                    chunks.into_iter().for_each(|chunk| files.push(chunk, now));
                    receipts.push(receipt);
                }
                Task::Finish(_, done) => {
                    files.finish();
                    finished = Some(done);
                }
                Task::Live(..) => {}
            }
        }
        let written = tokio::task::spawn_blocking(move || (files.write(now), files));
        let Ok((result, back)) = written.await else { return };
        files = back;
        if let Err((path, error)) = result
            && printer.failure.borrow().is_none()
        {
            printer.notice(signed(&format!("cannot write {}: {error}", path.display())));
            printer
                .failure
                .send_replace(Some(error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)));
        }
    }
}

/// Waits for tasks, or until `deadline`. The clock `now` runs only here, since the rest of a line
/// cannot get through during a write.
async fn receive(
    tasks: &mut mpsc::UnboundedReceiver<Task>,
    deadline: Option<Duration>,
    now: &mut Duration,
) -> Option<Vec<Task>> {
    let (mut arrived, started) = (Vec::new(), Instant::now());
    let receive = tasks.recv_many(&mut arrived, usize::MAX);
    let count = match deadline {
        Some(deadline) => timeout(deadline.saturating_sub(*now), receive).await.ok(),
        None => Some(receive.await),
    };
    *now += started.elapsed();
    (count != Some(0)).then_some(arrived)
}

//! Prints the ranks' output and mpictl's notices on stdout and stderr, in bounded memory.
//!
//! Each descriptor has a writer task of its own, so that a stalled stdout does not hold up stderr.
//! If both lead to the same file, as on a terminal, they share one writer, so that lines stay whole
//! there. One more writer serves all the streams that go to files.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::ProcessId;
use mpictl_common::task;
use mpictl_proto::v1::StreamKind;
use nix::errno::Errno;
use nix::sys::stat::fstat;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::Descriptor;
use super::files::OutputFiles;
use super::live_line::LiveLine;
use super::merge::{Chunk, LineMerger, Source};
use super::pattern::Style;
use super::sink::Sink;
use crate::console::prefixed;

/// The most output that may wait to be written. At this limit, [`Printer::print`] waits.
const QUEUE_BYTES: usize = 2 << 20;

/// The least room that one call of [`Printer::print`] takes, which bounds the number of small ones.
const MIN_COST_BYTES: usize = 8 << 10;

/// The most notices that may wait for a stalled stderr. Further ones are dropped.
const MAX_NOTICES: usize = 1024;

/// A handle on the writer tasks.
#[derive(Clone)]
pub struct Printer {
    /// The writers of the descriptors. The last one takes stderr.
    writers: Arc<[mpsc::UnboundedSender<WriterMessage>]>,
    files: Option<(mpsc::UnboundedSender<WriterMessage>, Arc<Style>)>,
    /// Whether the ranks' stderr goes to stdout.
    merged: bool,
    /// Holds a permit for each free byte of the queue.
    room: Arc<Semaphore>,
    notice_room: Arc<Semaphore>,
    abandon_stalled: watch::Sender<bool>,
    /// The first error that a write gave.
    failure: watch::Sender<Option<Errno>>,
}

enum WriterMessage {
    Print(Vec<Chunk>, Arc<Receipt>),
    /// Replaces or removes the line of progress.
    Live(Option<String>, OwnedSemaphorePermit),
    /// Writes all that is held and then the final message, and answers when that is done.
    Finish(Option<String>, oneshot::Sender<()>),
}

/// Frees one call's room in the queue and runs its callback when dropped. That happens once every
/// writer has dealt with the call's output, and so with all output before it.
struct Receipt {
    _room: Option<OwnedSemaphorePermit>,
    on_done: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(on_done) = self.on_done.take() {
            on_done();
        }
    }
}

impl Printer {
    /// Makes a printer for this process's stdout and stderr.
    pub fn standard(style: Style) -> Self {
        Self::new(Box::new(io::stdout()), Box::new(io::stderr()), style)
    }

    pub fn new(stdout: Descriptor, stderr: Descriptor, style: Style) -> Self {
        let file_id = |to: &Descriptor| fstat(to.as_fd()).map(|file| (file.st_dev, file.st_ino));
        let separate = file_id(&stdout) != file_id(&stderr);
        let (abandon_stalled, failure) = (watch::Sender::new(false), watch::Sender::new(None));
        let writers = std::iter::once(stdout).chain(separate.then_some(stderr)).map(|descriptor| {
            let (writer, messages) = mpsc::unbounded_channel();
            let pty_rank = style.pty_rank.filter(|_| descriptor.as_fd().is_terminal());
            let sink = Sink::new(descriptor, abandon_stalled.subscribe());
            task::spawn(run_descriptor_writer(
                messages,
                LineMerger::new(style.label.clone()),
                pty_rank,
                sink,
                failure.clone(),
            ));
            writer
        });
        let mut printer = Self {
            writers: writers.collect(),
            files: None,
            merged: style.merged,
            room: Arc::new(Semaphore::new(QUEUE_BYTES)),
            notice_room: Arc::new(Semaphore::new(MAX_NOTICES)),
            abandon_stalled,
            failure,
        };
        if style.stdout_file.is_some() || style.stderr_file.is_some() {
            let (writer, messages) = mpsc::unbounded_channel();
            task::spawn(run_file_writer(
                messages,
                OutputFiles::new(style.clone()),
                printer.clone(),
            ));
            printer.files = Some((writer, Arc::new(style)));
        }
        printer
    }

    /// Queues chunks, waiting for room if need be. `on_done` runs once they have been written, held
    /// back for an unfinished line, or discarded.
    pub async fn print(
        &self,
        mut chunks: Vec<Chunk>,
        on_done: impl FnOnce() + Send + Sync + 'static,
    ) {
        let bytes: usize = chunks.iter().map(|chunk| chunk.data.len() + size_of::<Chunk>()).sum();
        let cost = bytes.clamp(MIN_COST_BYTES, QUEUE_BYTES) as u32;
        let room = Arc::clone(&self.room).acquire_many_owned(cost).await.ok();
        let receipt = Arc::new(Receipt { _room: room, on_done: Some(Box::new(on_done)) });
        if let Some((writer, style)) = &self.files {
            let is_filed = |chunk: &Chunk| matches!(chunk.source, Source::Rank(stream) if style.file(stream.kind).is_some());
            let own = match style.copy_files {
                true => chunks.iter().filter(|chunk| is_filed(chunk)).cloned().collect(),
                false => chunks.extract_if(.., |chunk| is_filed(chunk)).collect(),
            };
            let _ = writer.send(WriterMessage::Print(own, Arc::clone(&receipt)));
        }
        if let [stdout, _] = &*self.writers {
            let own = chunks.extract_if(.., |chunk| {
                matches!(chunk.source, Source::Rank(stream) if self.merged || stream.kind == StreamKind::Stdout)
            });
            let _ = stdout.send(WriterMessage::Print(own.collect(), Arc::clone(&receipt)));
        }
        self.send_to_stderr(WriterMessage::Print(chunks, receipt));
    }

    /// Queues a line of mpictl's own for stderr.
    pub fn notice(&self, line: String) {
        if let Ok(room) = Arc::clone(&self.notice_room).try_acquire_owned() {
            let receipt = Arc::new(Receipt { _room: Some(room), on_done: None });
            self.send_to_stderr(WriterMessage::Print(vec![Chunk::notice(line)], receipt));
        }
    }

    /// Replaces the line of progress, or with `None` removes it.
    pub fn live(&self, line: Option<String>) {
        if let Ok(room) = Arc::clone(&self.notice_room).try_acquire_owned() {
            self.send_to_stderr(WriterMessage::Live(line, room));
        }
    }

    /// Makes the writers discard the output of any reader that stalls from now on.
    pub fn abandon_if_stalled(&self) {
        self.abandon_stalled.send_replace(true);
    }

    /// Waits until a write has failed, and returns the first error.
    pub async fn failed(&self) -> io::Error {
        let mut failure = self.failure.subscribe();
        let errno = failure.wait_for(Option::is_some).await.ok().and_then(|errno| *errno);
        errno.unwrap_or(Errno::EIO).into()
    }

    /// Writes all that is queued or held, and then `final_message` on stderr.
    pub async fn finish(self, mut final_message: Option<String>) -> io::Result<()> {
        if let Some((writer, _)) = &self.files {
            let (done, finished) = oneshot::channel();
            let _ = writer.send(WriterMessage::Finish(None, done));
            let _ = finished.await;
        }
        for (number, writer) in (1..).zip(self.writers.iter()) {
            let (done, finished) = oneshot::channel();
            let _ = writer.send(WriterMessage::Finish(
                final_message.take_if(|_| number == self.writers.len()),
                done,
            ));
            let _ = finished.await;
        }
        self.failure.borrow().map_or(Ok(()), |errno| Err(errno.into()))
    }

    fn send_to_stderr(&self, message: WriterMessage) {
        if let Some(writer) = self.writers.last() {
            let _ = writer.send(message);
        }
    }
}

/// Merges and writes the output for one descriptor, until it is told to finish.
async fn run_descriptor_writer(
    mut messages: mpsc::UnboundedReceiver<WriterMessage>,
    mut merger: LineMerger,
    pty_rank: Option<u32>,
    mut sink: Sink,
    failure: watch::Sender<Option<Errno>>,
) {
    let mut now = Duration::ZERO;
    let (mut finished, mut live) = (None, LiveLine::default());
    while finished.is_none() {
        let Some(arrived) = receive(&mut messages, merger.deadline(), &mut now).await else {
            return;
        };
        let mut receipts = Vec::new();
        for message in arrived {
            match message {
                WriterMessage::Print(chunks, receipt) => {
                    for mut chunk in chunks {
                        if let Some(rank) = pty_rank {
                            add_carriage_returns(&mut chunk, ProcessId { world: 0, rank });
                        }
                        merger.push(chunk, now);
                    }
                    receipts.push(receipt);
                }
                WriterMessage::Live(line, _room) => live.set(line),
                WriterMessage::Finish(final_message, done) => {
                    live.set(None);
                    merger.finish(final_message);
                    finished = Some(done);
                    break;
                }
            }
        }
        merger.release(now);
        if let Err(errno) = sink.write(live.around(merger.take())).await {
            failure.send_modify(|first| *first = first.or(Some(errno)));
        }
    }
}

/// Makes a chunk's lines start at the left edge of a raw terminal. What comes from the terminal of
/// `pty_rank` is left as it is.
fn add_carriage_returns(chunk: &mut Chunk, pty_rank: ProcessId) {
    let start: &[u8] = match chunk.source {
        Source::Rank(it) if (it.process, it.kind) == (pty_rank, StreamKind::Stdout) => return,
        Source::Rank(_) => b"",
        // The merger may put a bare newline before a notice.
        Source::Launcher => b"\r",
    };
    let lines: Vec<_> = chunk.data.split(|byte| *byte == b'\n').collect();
    chunk.data = [start, &lines.join(&b"\r\n"[..])].concat().into();
}

/// Writes the output that goes to files, until it is told to finish. It reports a file that cannot
/// be written through `printer`.
async fn run_file_writer(
    mut messages: mpsc::UnboundedReceiver<WriterMessage>,
    mut files: OutputFiles,
    printer: Printer,
) {
    let mut now = Duration::ZERO;
    let mut finished = None;
    while finished.is_none() {
        let Some(arrived) = receive(&mut messages, files.deadline(), &mut now).await else {
            return;
        };
        let mut receipts = Vec::new();
        for message in arrived {
            match message {
                WriterMessage::Print(chunks, receipt) => {
                    chunks.into_iter().for_each(|chunk| files.push(chunk, now));
                    receipts.push(receipt);
                }
                WriterMessage::Finish(_, done) => {
                    files.finish();
                    finished = Some(done);
                }
                WriterMessage::Live(..) => {}
            }
        }
        let written = task::blocking_or_inline(move || (files.write(now), files));
        let (result, back) = written.await.unwrap_or_else(|error| task::fatal(error));
        files = back;
        if let Err((path, error)) = result
            && printer.failure.borrow().is_none()
        {
            printer.notice(prefixed(&format!("cannot write {}: {error}", path.display())));
            printer
                .failure
                .send_replace(Some(error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)));
        }
    }
}

/// Waits for messages, or until `deadline`. Returns `None` if the channel has closed.
///
/// The clock `now` advances only here. The rest of an unfinished line cannot arrive during a write,
/// so that time must not count against the line.
async fn receive(
    messages: &mut mpsc::UnboundedReceiver<WriterMessage>,
    deadline: Option<Duration>,
    now: &mut Duration,
) -> Option<Vec<WriterMessage>> {
    let (mut arrived, started) = (Vec::new(), Instant::now());
    let receive = messages.recv_many(&mut arrived, usize::MAX);
    let count = match deadline {
        Some(deadline) => timeout(deadline.saturating_sub(*now), receive).await.ok(),
        None => Some(receive.await),
    };
    *now += started.elapsed();
    (count != Some(0)).then_some(arrived)
}

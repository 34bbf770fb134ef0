//! Reads the ranks' streams in turn, for as long as the window and the logs have room.
//!
//! The streams have a poller of their own, so that back-pressure turns them all off with one call
//! and a flood never stands between the shepherd and an order.

mod channel;
mod lines;
mod logs;
mod window;

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use mpictl_common::ids::ProcessId;
use mpictl_proto::v1::{StreamKind, TerminalSize};
use nix::sys::epoll::EpollFlags;

pub use self::channel::Channel;
use self::lines::{LineSplitter, MAX_LINE_BYTES, STDIO_BLOCK};
pub use self::logs::{LogDir, LogError, Logs};
use self::window::SendWindow;
use crate::shepherd::poller::{PollToken, Poller, READ};

/// The most pseudo-terminals that a share has open. Further streams are pipes. By default Linux has 4,096
/// for the whole machine, and logins need some.
const MAX_TERMINALS: usize = 1024;
/// How long the end of a job that has failed or was stopped waits for its logs.
const STOPPED_LOGS_TIMEOUT: Duration = Duration::from_secs(1);
/// How long an exiting shepherd waits for its logs to be written. It is less than the agent waits
/// for the exit.
const LAST_LOGS_TIMEOUT: Duration = Duration::from_secs(3);

/// How long the share's end waits for its logs to be written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LogWait {
    UntilWritten,
    Until(Duration),
    Over,
}

/// The stdout or stderr of one rank.
struct RankStream {
    channel: Channel,
    lines: LineSplitter,
    /// Whether it is in the read queue.
    queued: bool,
    /// The most that is still read after `finish`. Without this bound, a writer from outside the
    /// job could keep the stream open for ever.
    bytes_left: Option<usize>,
}

/// The output of all local ranks, on its way to the logs and the agent.
pub struct RankOutput {
    /// The shepherd's main poller, which watches `channels`.
    outer: Rc<Poller>,
    channels: Poller,
    /// Every stream that was opened. A closed one leaves its place empty.
    streams: Vec<Option<RankStream>>,
    open: usize,
    /// How many of the open streams are pseudo-terminals.
    terminals: usize,
    /// The streams to read, in turn. Any that are left after a pump are waiting for room.
    read_queue: VecDeque<usize>,
    /// Whether `outer` has said that a stream is ready, since `channels` was last asked which.
    is_ready: bool,
    paused: bool,
    /// Whether something has been read since [`Self::take_activity`].
    has_read: bool,
    /// When each unfinished line is due.
    timers: BTreeSet<(Duration, usize)>,
    buffer: Vec<u8>,
    has_other_ranks: bool,
    pub window: SendWindow,
    pub logs: Logs,
    log_wait: LogWait,
}

impl RankOutput {
    /// Starts with no streams. `has_other_ranks` says that the job has more than one rank.
    pub fn new(window_bytes: usize, has_other_ranks: bool, outer: &Rc<Poller>) -> io::Result<Self> {
        let channels = Poller::new()?;
        outer.add(&channels, PollToken::Output, READ)?;
        let blocks = (window_bytes / 2).clamp(STDIO_BLOCK, MAX_LINE_BYTES) / STDIO_BLOCK;
        Ok(Self {
            outer: Rc::clone(outer),
            channels,
            streams: Vec::new(),
            open: 0,
            terminals: 0,
            read_queue: VecDeque::new(),
            is_ready: false,
            paused: false,
            has_read: false,
            timers: BTreeSet::new(),
            buffer: vec![0; blocks * STDIO_BLOCK],
            has_other_ranks,
            window: SendWindow::new(window_bytes),
            logs: Logs::default(),
            log_wait: LogWait::UntilWritten,
        })
    }

    /// Adds a stream, and returns the rank's end of it. With `terminal` that is a pseudo-terminal of this
    /// size, if one can be had, and otherwise it is a pipe.
    pub fn open(
        &mut self,
        process: ProcessId,
        kind: StreamKind,
        terminal: Option<TerminalSize>,
    ) -> io::Result<OwnedFd> {
        let terminal = terminal.filter(|_| self.terminals < MAX_TERMINALS);
        let terminal = terminal.and_then(|size| Channel::terminal(size).ok());
        let (channel, writer) = terminal.map_or_else(Channel::pipe, Ok)?;
        self.logs.open(self.streams.len(), process, kind);
        self.add(channel, LineSplitter::new(process, kind, self.has_other_ranks))?;
        Ok(writer)
    }

    /// Makes the screen of a rank's own terminal its stdout. What appears there is sent at once.
    pub fn open_screen(&mut self, process: ProcessId, screen: File) -> io::Result<()> {
        self.logs.open(self.streams.len(), process, StreamKind::Stdout);
        self.add(Channel::Terminal(screen), LineSplitter::for_screen(process))
    }

    fn add(&mut self, channel: Channel, lines: LineSplitter) -> io::Result<()> {
        self.channels.add(&channel, PollToken::Pipe(self.streams.len()), READ)?;
        self.terminals += usize::from(matches!(channel, Channel::Terminal(_)));
        self.streams.push(Some(RankStream { channel, lines, queued: false, bytes_left: None }));
        self.open += 1;
        Ok(())
    }

    /// Adds text to a rank's stderr. It goes through the rank's own pipe, to keep its place among
    /// what the rank wrote.
    pub fn add_to_stderr(&mut self, process: ProcessId, text: &[u8]) {
        let mut open = self.streams.iter().flatten();
        if let Some(stream) = open.find(|it| it.lines.is_of(process, StreamKind::Stderr)) {
            stream.channel.append(text);
        }
    }

    /// Returns when `pump` is next needed if nothing else happens.
    pub fn deadline(&self) -> Option<Duration> {
        let line = self.timers.first().map(|(due, _)| *due).filter(|_| !self.paused);
        let log_wait = match self.log_wait {
            LogWait::Until(time) => Some(time),
            LogWait::UntilWritten | LogWait::Over => None,
        };
        [line, log_wait, self.logs.deadline(self.open == 0)].into_iter().flatten().min()
    }

    /// Limits how long the share's end waits for its logs. Call it before `is_drained`, each time, once
    /// the job has failed or was stopped.
    pub fn hurry_logs(&mut self, now: Duration) {
        self.log_wait = match self.log_wait {
            LogWait::UntilWritten if self.open == 0 && !self.logs.is_written() => {
                LogWait::Until(now + STOPPED_LOGS_TIMEOUT)
            }
            LogWait::Until(time) if time <= now => LogWait::Over,
            unchanged => unchanged,
        };
    }

    /// Returns the new failures of the logs. Call it before `pump`, since giving up a directory that
    /// has stalled makes room.
    pub fn take_log_errors(&mut self, now: Duration) -> Vec<LogError> {
        self.logs.take_errors(self.open == 0, now)
    }

    /// Whether every stream has closed and all output has been delivered and logged.
    pub fn is_drained(&self) -> bool {
        let is_logged = || self.log_wait == LogWait::Over || self.logs.is_written();
        self.open == 0 && self.window.is_empty() && is_logged()
    }

    /// Notes that the main poller has reported [`PollToken::Output`].
    pub fn mark_ready(&mut self) {
        self.is_ready = true;
    }

    /// Moves what it can from the streams to the window.
    pub fn pump(&mut self, now: Duration) -> io::Result<()> {
        if self.open > 0 && self.read_queue.front().is_none_or(|index| self.has_room(*index)) {
            if std::mem::take(&mut self.is_ready) || self.paused {
                for token in self.channels.ready(false)? {
                    if let PollToken::Pipe(index) = token {
                        self.enqueue(index);
                    }
                }
            }
            while let Some(&(due, index)) = self.timers.first()
                && due <= now
            {
                self.timers.pop_first();
                self.enqueue(index);
            }
            // Each read is followed by another only if it was full, so the window ends this loop.
            while let Some(&index) = self.read_queue.front()
                && self.has_room(index)
            {
                self.read_queue.pop_front();
                self.read(index, now);
            }
        }
        if self.paused == self.read_queue.is_empty() {
            self.paused = !self.paused;
            let interest = if self.paused { EpollFlags::empty() } else { READ };
            self.outer.change(&self.channels, PollToken::Output, interest)?;
        }
        Ok(())
    }

    /// Says whether a rank has written since the last call, or had output waiting for room.
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.has_read) || self.paused
    }

    /// Makes an empty stream count as closed from now on. Call it when the job's processes are dead.
    pub fn finish(&mut self) {
        for index in 0..self.streams.len() {
            if let Some(stream) = &mut self.streams[index] {
                stream.bytes_left = Some(stream.channel.capacity());
                self.enqueue(index);
            }
        }
    }

    /// Copies what is left in the streams to the log files, although nobody will receive it, and blocks
    /// for a short time until they are written. Call it after `finish`.
    pub fn write_rest_to_logs(&mut self) {
        for (index, stream) in self.streams.drain(..).enumerate() {
            let Some(stream) = stream else { continue };
            let mut rest = stream.channel.take(stream.bytes_left.unwrap_or(0) as u64);
            while let Ok(count @ 1..) = rest.read(&mut self.buffer) {
                self.logs.write(index, &self.buffer[..count]);
            }
        }
        self.logs.wait_until_written(LAST_LOGS_TIMEOUT);
    }

    fn has_room(&self, index: usize) -> bool {
        let Some(stream) = &self.streams[index] else { return true };
        // What dead ranks have left in a pipe is bounded, so it need not wait for a stalled log.
        (stream.bytes_left.is_some() || self.logs.has_room())
            && self.window.has_room(stream.lines.held_bytes() + self.buffer.len())
    }

    fn enqueue(&mut self, index: usize) {
        if let Some(stream) = self.streams[index].as_mut().filter(|stream| !stream.queued) {
            stream.queued = true;
            self.read_queue.push_back(index);
        }
    }

    fn read(&mut self, index: usize, now: Duration) {
        let Some(stream) = &mut self.streams[index] else { return };
        stream.queued = false;
        if let Some(due) = stream.lines.due() {
            self.timers.remove(&(due, index));
        }
        let result = match stream.bytes_left {
            Some(0) => Ok(0),
            _ => stream.channel.read(&mut self.buffer),
        };
        let mut again = false;
        let piece = match result {
            Ok(count @ 1..) => {
                let data = &self.buffer[..count];
                self.has_read = true;
                self.logs.write(index, data);
                stream.bytes_left = stream.bytes_left.map(|bytes| bytes.saturating_sub(count));
                again = count == self.buffer.len() || stream.bytes_left.is_some();
                stream.lines.push(data, now)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock && stream.bytes_left.is_none() => {
                stream.lines.take_overdue(now)
            }
            Ok(0) | Err(_) => return self.close(index),
        };
        self.timers.extend(stream.lines.due().map(|due| (due, index)));
        if let Some(piece) = piece {
            self.window.push(piece);
        }
        if again {
            self.enqueue(index);
        }
    }

    fn close(&mut self, index: usize) {
        if let Some(mut stream) = self.streams[index].take() {
            if let Some(piece) = stream.lines.close() {
                self.window.push(piece);
            }
            self.terminals -= usize::from(matches!(stream.channel, Channel::Terminal(_)));
            self.channels.remove(stream.channel);
            self.logs.close(index);
            self.open -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{IsTerminal, Write};

    use super::*;

    fn output(window_bytes: usize) -> RankOutput {
        RankOutput::new(window_bytes, true, &Rc::new(Poller::new().unwrap())).unwrap()
    }

    fn open(output: &mut RankOutput, rank: u32) -> File {
        output.open(ProcessId { world: 0, rank }, StreamKind::Stdout, None).unwrap().into()
    }

    /// Pumps once and acknowledges the pieces, each given with its rank.
    fn exchange(output: &mut RankOutput, now: Duration) -> Vec<(u32, Vec<u8>)> {
        output.mark_ready();
        output.pump(now).unwrap();
        let batches: Vec<_> = std::iter::from_fn(|| output.window.next_to_send()).collect();
        output.window.delivered(u64::MAX);
        let pieces = batches.into_iter().flat_map(|batch| batch.pieces);
        pieces.map(|piece| (piece.process.unwrap().rank, piece.data.into())).collect()
    }

    #[test]
    fn a_flood_does_not_starve_another_rank() {
        let mut output = output(2 * STDIO_BLOCK);
        let (mut loud, mut soft) = (open(&mut output, 0), open(&mut output, 1));
        loud.write_all(&[b'\n'; 8 * STDIO_BLOCK]).unwrap();
        exchange(&mut output, Duration::ZERO);
        soft.write_all(b"me too\n").unwrap();
        let next: Vec<_> = (0..2).flat_map(|_| exchange(&mut output, Duration::ZERO)).collect();
        assert!(next.contains(&(1, b"me too\n".into())));
    }

    #[test]
    fn a_line_is_not_cut_while_its_rest_is_in_the_pipe() {
        let mut output = output(1 << 20);
        let mut pipe = open(&mut output, 0);
        pipe.write_all(b"half").unwrap();
        assert_eq!(exchange(&mut output, Duration::ZERO), []);
        pipe.write_all(b" a line\n").unwrap();
        assert_eq!(exchange(&mut output, Duration::from_secs(9)), [(0, b"half a line\n".into())]);
    }

    #[test]
    fn finishing_reads_all_that_a_terminal_holds_and_changes_no_byte() {
        let mut output = output(1 << 20);
        let size = Some(TerminalSize::default());
        let mut rank =
            File::from(output.open(ProcessId::default(), StreamKind::Stdout, size).unwrap());
        assert!(rank.is_terminal());
        let bytes: Vec<u8> = (0..=255).cycle().take(6000).collect();
        rank.write_all(&bytes).unwrap();
        output.finish();
        let pieces = exchange(&mut output, Duration::ZERO);
        assert_eq!(pieces.into_iter().flat_map(|(_, data)| data).collect::<Vec<_>>(), bytes);
        assert!(output.is_drained() && output.terminals == 0);
    }

    #[test]
    fn finishing_reads_the_pipes_without_waiting_for_their_end() {
        let mut output = output(1 << 20);
        let (mut talker, _silent) = (open(&mut output, 0), open(&mut output, 1));
        talker.write_all(b"last words").unwrap();
        output.finish();
        assert_eq!(exchange(&mut output, Duration::ZERO), [(0, b"last words".into())]);
        assert!(output.is_drained());
    }
}

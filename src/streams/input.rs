//! Sends standard input to the rank that asks for it. Each byte is kept until the rank's pipe has
//! taken it, so that it can be sent again after a break.
//!
//! Nothing is read before the first request, so a job that takes no input leaves it for the shell.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use mpictl_proto::v1::{self as pb, from_terminal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::stdin::StdinReader;
use super::{Descriptor, terminal};

/// The most input that may be read and not yet taken by the rank. At this limit, reading pauses.
const WINDOW_BYTES: usize = 1 << 20;
/// The most input in one message.
const MESSAGE_BYTES: usize = 256 << 10;

/// A request for input, and the call to answer it on.
pub type Request = (pb::InputWanted, mpsc::UnboundedSender<from_terminal::Message>);

/// How input is treated, beyond being passed on.
#[derive(Debug, Clone, Copy, Default)]
pub struct InputMode {
    /// The reader has a terminal of its own. Ours is then raw, and its size is passed on.
    pub feeds_terminal: bool,
    /// The hang-up of our terminal does not end the reader's input, since another client may come.
    pub outlives_hang_up: bool,
}

/// Answers requests for input until `requests` closes. With no descriptor, the input is empty. If
/// it cannot be read, this fails, and the rank is not told that its input has ended.
pub async fn feed(
    descriptor: Option<Descriptor>,
    mode: InputMode,
    mut requests: mpsc::Receiver<Request>,
) -> io::Result<()> {
    let Some((wanted, mut call)) = requests.recv().await else { return Ok(()) };
    let mut window = InputWindow { ended: descriptor.is_none(), ..InputWindow::default() };
    window.want(wanted);
    let stdin = descriptor.map(StdinReader::start).transpose()?;
    let mut resizes =
        mode.feeds_terminal.then(|| signal(SignalKind::window_change())).transpose()?;
    let (mut reading, mut is_size_due, mut has_hung_up) = (None, true, false);
    loop {
        if mode.feeds_terminal {
            terminal::want_raw(!window.done);
            if std::mem::take(&mut is_size_due) {
                let (attempt, resize) = (window.attempt, Some(terminal::size()));
                let size = pb::Input { attempt, resize, ..Default::default() };
                let _ = call.send(from_terminal::Message::Input(size));
            }
        }
        while let Some(input) = window.next_message() {
            let _ = call.send(from_terminal::Message::Input(input));
        }
        if reading.is_none() && window.room() > 0 && !has_hung_up {
            reading = stdin.as_ref().map(|stdin| stdin.read(window.room()));
        }
        tokio::select! {
            request = requests.recv() => {
                let Some(request) = request else { return Ok(()) };
                window.want(request.0);
                is_size_due |= request.0.again;
                call = request.1;
            }
            Some(data) = async { Some(reading.as_mut()?.await) } => {
                reading = None;
                let data = data.map_err(io::Error::other)??;
                has_hung_up = data.is_empty() && mode.outlives_hang_up && terminal::has_hung_up();
                if !has_hung_up {
                    window.add(&data);
                }
            }
            Some(()) = async { resizes.as_mut()?.recv().await } => is_size_due = true,
        }
    }
}

/// The input that has been read and that the rank has not yet taken. It does no I/O.
#[derive(Default)]
struct InputWindow {
    attempt: u32,
    /// The bytes, of which the first is at `offset` in this attempt's input.
    buffer: BytesMut,
    offset: u64,
    /// How much of `buffer` has been sent.
    sent: usize,
    /// How much of a former client's input the rank has yet to take. It counts against the window.
    ahead: usize,
    /// Standard input has reached its end.
    ended: bool,
    end_sent: bool,
    /// This attempt's rank will read no more.
    done: bool,
}

impl InputWindow {
    /// Applies a request: drops what the rank has taken, and rewinds if the rest must be sent
    /// again. A request of an earlier attempt is ignored.
    fn want(&mut self, wanted: pb::InputWanted) {
        if wanted.attempt < self.attempt {
            return;
        }
        let restarted = wanted.attempt > self.attempt;
        if restarted {
            // Whatever the shepherd already has of this attempt came from a former client.
            (self.attempt, self.offset, self.done) =
                (wanted.attempt, wanted.offset.max(wanted.received), false);
        }
        self.ahead = self.offset.saturating_sub(wanted.offset).min(WINDOW_BYTES as u64) as usize;
        let taken = wanted.offset.saturating_sub(self.offset).min(self.buffer.len() as u64);
        self.buffer.advance(taken as usize);
        self.offset += taken;
        self.sent = self.sent.saturating_sub(taken as usize);
        self.done |= wanted.done;
        if restarted || wanted.again {
            (self.sent, self.end_sent) = (0, false);
        }
    }

    /// Returns how many bytes to read next.
    fn room(&self) -> usize {
        if self.ended || self.done {
            0
        } else {
            MESSAGE_BYTES.min(WINDOW_BYTES.saturating_sub(self.buffer.len() + self.ahead))
        }
    }

    /// Adds bytes that were read. An empty slice marks the end of the input.
    fn add(&mut self, data: &[u8]) {
        self.ended |= data.is_empty();
        self.buffer.extend_from_slice(data);
    }

    /// Returns the next message to send, if any bytes or the end of the input are still unsent.
    fn next_message(&mut self) -> Option<pb::Input> {
        let unsent = &self.buffer[self.sent..];
        if self.done || self.end_sent || (unsent.is_empty() && !self.ended) {
            return None;
        }
        let data = Bytes::copy_from_slice(&unsent[..unsent.len().min(MESSAGE_BYTES)]);
        let offset = self.offset + self.sent as u64;
        self.sent += data.len();
        self.end_sent = self.ended && self.sent == self.buffer.len();
        Some(pb::Input { attempt: self.attempt, offset, data, closed: self.end_sent, resize: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_client_starts_after_what_the_shepherd_holds() {
        let mut window = InputWindow::default();
        window.want(pb::InputWanted { attempt: 1, offset: 10, received: 25, ..Default::default() });
        window.add(b"new");
        window.want(pb::InputWanted { attempt: 1, offset: 20, received: 25, ..Default::default() });
        let message = window.next_message().unwrap();
        assert_eq!((message.offset, &message.data[..]), (25, &b"new"[..]));
    }

    #[test]
    fn input_arrives_whole_through_losses_and_restarts() {
        let source: Vec<u8> = (0..3 << 20).map(|index| (index % 251) as u8).collect();
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut window, mut unread) = (InputWindow::default(), &source[..]);
            let mut wanted = pb::InputWanted { attempt: 1, ..Default::default() };
            let (mut received, mut closed) = (Vec::new(), false);
            while !closed {
                window.want(wanted);
                while window.room() > 0 && random.u8(..8) > 0 {
                    let data;
                    (data, unread) =
                        unread.split_at(random.usize(1..=window.room()).min(unread.len()));
                    window.add(data);
                }
                let last = wanted.offset;
                wanted.again = false;
                while let Some(input) = window.next_message() {
                    assert!(
                        input.offset as usize + input.data.len() <= last as usize + WINDOW_BYTES
                    );
                    wanted.again |= random.u8(..4) == 0;
                    if !wanted.again {
                        assert_eq!((input.attempt, input.offset), (wanted.attempt, wanted.offset));
                        received.extend_from_slice(&input.data);
                        wanted.offset += input.data.len() as u64;
                        closed = input.closed;
                    }
                }
                if random.u8(..5) == 0 {
                    window.want(pb::InputWanted { done: true, ..wanted });
                    assert_eq!((window.room(), window.next_message()), (0, None));
                    wanted = pb::InputWanted { attempt: wanted.attempt + 1, ..Default::default() };
                }
            }
            assert!(received == source, "seed {seed}");
        }
    }
}

//! Carries the client's input into one rank's pipe or terminal, and tells the client how far it has got.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use bytes::{Buf, Bytes};
use mpictl_proto::v1 as pb;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::shepherd::poller::{PollToken, Poller, WRITE};
use crate::shepherd::pty;

/// The most input that is queued, which is twice what a client may have outstanding. Input past it
/// is dropped.
const MAX_QUEUED_BYTES: u64 = 2 << 20;
/// What is typed at a terminal when the input ends: one Ctrl-D to finish a line, and one for the end.
const END_KEYS: &[u8] = b"\x04\x04";

/// The standard input of the one rank that reads the client's.
pub struct RankInput {
    poller: Rc<Poller>,
    /// The rank's pipe. It is `None` once the rank can be given no more.
    pipe: Option<File>,
    /// Whether the poller is waiting for room in the pipe.
    watching: bool,
    queue: VecDeque<Bytes>,
    /// The offset at which the queue ends.
    received: u64,
    /// Whether the input ends with the queue.
    complete: bool,
    /// What to tell the client. Its offset is where the queue begins.
    wanted: pb::InputWanted,
    /// What the client was last told.
    last_sent: Option<pb::InputWanted>,
}

impl RankInput {
    pub fn new(attempt: u32, pipe: impl Into<OwnedFd>, poller: &Rc<Poller>) -> io::Result<Self> {
        let pipe = File::from(pipe.into());
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self {
            poller: Rc::clone(poller),
            pipe: Some(pipe),
            watching: false,
            queue: VecDeque::new(),
            received: 0,
            complete: false,
            wanted: pb::InputWanted { attempt, ..Default::default() },
            last_sent: None,
        })
    }

    /// Queues the part of `input` that continues the input so far, and drops the rest. A new size is
    /// applied at once.
    pub fn receive(&mut self, input: pb::Input) {
        if let Some(size) = input.resize {
            // It fails only for a pipe, which has no size.
            let _ = self.pipe.as_ref().map(|terminal| pty::resize(terminal, size));
            return;
        }
        let Some(known) = self.received.checked_sub(input.offset) else { return };
        let Some(new) = (input.data.len() as u64).checked_sub(known) else { return };
        let fits = self.received.saturating_sub(self.wanted.offset) + new <= MAX_QUEUED_BYTES;
        if input.attempt == self.wanted.attempt && fits && self.pipe.is_some() && !self.complete {
            self.queue.extend((new > 0).then(|| input.data.slice(known as usize..)));
            self.received += new;
            self.complete = input.closed;
            if input.closed && self.pipe.as_ref().is_some_and(IsTerminal::is_terminal) {
                self.queue.push_back(Bytes::from_static(END_KEYS));
            }
        }
    }

    /// Writes what the pipe takes.
    pub fn pump(&mut self) -> io::Result<()> {
        let Some(pipe) = &mut self.pipe else { return Ok(()) };
        while let Some(data) = self.queue.front_mut() {
            match pipe.write(data) {
                Ok(count) => {
                    data.advance(count);
                    self.wanted.offset += count as u64;
                    self.queue.pop_front_if(|data| data.is_empty());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    self.queue.clear();
                    self.complete = true;
                }
            }
        }
        match (self.watching, self.queue.is_empty()) {
            (false, false) => self.poller.add(&*pipe, PollToken::Wake, WRITE)?,
            (true, true) => self.poller.remove(&*pipe),
            _ => {}
        }
        self.watching = !self.queue.is_empty();
        if self.complete && self.queue.is_empty() {
            self.close();
        }
        Ok(())
    }

    /// Closes the rank's pipe, and drops what is queued.
    pub fn close(&mut self) {
        if let Some(pipe) = self.pipe.take() {
            self.poller.remove(pipe);
        }
        self.queue.clear();
        self.wanted.done = true;
    }

    /// Asks the client to send again, after a new connection. Input that was on its way is lost.
    pub fn rewind(&mut self) {
        self.last_sent = None;
    }

    /// Returns how far the input has got, if the client has not been told yet.
    pub fn next_to_send(&mut self) -> Option<pb::InputWanted> {
        let last_sent = self.last_sent.replace(self.wanted);
        let (again, received) = (last_sent.is_none(), self.received);
        (last_sent != self.last_sent).then_some(pb::InputWanted { again, received, ..self.wanted })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn input(offset: u64, data: &'static str, closed: bool) -> pb::Input {
        pb::Input { attempt: 1, offset, data: data.into(), closed, resize: None }
    }

    #[test]
    fn repeats_gaps_and_other_attempts_are_dropped() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut stdin = RankInput::new(1, writer, &Rc::new(Poller::new().unwrap())).unwrap();
        assert!(stdin.next_to_send().unwrap().again);
        assert_eq!(stdin.next_to_send(), None);
        stdin.receive(pb::Input { attempt: 2, ..input(0, "xyz", true) });
        stdin.receive(input(0, "abc", false));
        stdin.receive(input(4, "gap", true));
        stdin.receive(input(0, "ab", false));
        stdin.receive(input(1, "bcde", true));
        stdin.pump().unwrap();
        let done = pb::InputWanted { attempt: 1, offset: 5, again: false, done: true, received: 5 };
        assert_eq!(stdin.next_to_send(), Some(done));
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!(text, "abcde");
    }
}

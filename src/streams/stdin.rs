//! Reads standard input on request. The reads happen on a thread that the process does not wait for
//! when it exits.

use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::sync::mpsc;
use std::time::Duration;

use mpictl_common::task::{self, TaskError};
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{getpgrp, tcgetpgrp};
use rustix::buffer::spare_capacity;
use tokio::sync::oneshot;

use super::Descriptor;
use super::sink::wait_until;

/// How often a background process tries to read its terminal again. It must poll, because no event
/// tells a running process that it has been brought to the foreground.
const FOREGROUND_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Receives the result of one read. No bytes mean the end of the input.
pub type Reading = oneshot::Receiver<io::Result<Vec<u8>>>;

/// A handle on the thread that reads.
pub struct StdinReader(mpsc::Sender<(usize, oneshot::Sender<io::Result<Vec<u8>>>)>);

impl StdinReader {
    pub fn start(descriptor: Descriptor) -> Result<Self, TaskError> {
        let (requests, queue) = mpsc::channel();
        let stdin = Self(requests);
        task::thread("input", move || {
            // With SIGTTIN blocked, a read from the background fails and does not stop the process.
            let _ = SigSet::from(Signal::SIGTTIN).thread_block();
            let is_terminal = is_or_was_terminal(descriptor.as_fd());
            for (limit, reply) in queue {
                // The buffer is not zeroed, so a job that gets no input touches none of its pages.
                let mut buffer = Vec::with_capacity(limit);
                let read = match read_some(descriptor.as_fd(), &mut buffer) {
                    // These are ends: `nohup` leaves an input that is open only for writing, and a
                    // terminal that has hung up gives no more.
                    Err(Errno::EBADF) => Ok(0),
                    Err(Errno::EIO) if is_terminal => Ok(0),
                    read => read,
                };
                buffer.shrink_to_fit();
                let _ = reply.send(read.map(|_| buffer).map_err(io::Error::from));
            }
        })?;
        Ok(stdin)
    }

    /// Asks for up to `limit` bytes.
    pub fn read(&self, limit: usize) -> Reading {
        let (reply, data) = oneshot::channel();
        let _ = self.0.send((limit, reply));
        data
    }
}

/// Says whether the descriptor is a terminal, or one that has hung up.
fn is_or_was_terminal(descriptor: BorrowedFd) -> bool {
    descriptor.is_terminal() || tcgetpgrp(descriptor) == Err(Errno::EIO)
}

/// Reads once into the spare capacity of `buffer`. It waits while there is no data, and while this
/// process is in the background of the terminal that it reads.
fn read_some(descriptor: BorrowedFd, buffer: &mut Vec<u8>) -> Result<usize, Errno> {
    let in_background = || tcgetpgrp(descriptor).is_ok_and(|group| group != getpgrp());
    loop {
        let began_in_background = in_background();
        let read = rustix::io::read(descriptor, spare_capacity(buffer));
        match read.map_err(|errno| Errno::from_raw(errno.raw_os_error())) {
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => wait_until(descriptor, PollFlags::POLLIN)?,
            Err(Errno::EIO) if began_in_background || in_background() => {
                std::thread::sleep(FOREGROUND_CHECK_INTERVAL);
            }
            result => return result,
        }
    }
}

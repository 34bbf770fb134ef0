//! Reads standard input on request, on a thread that the exit of the process does not wait for.

use std::os::fd::BorrowedFd;
use std::sync::mpsc;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{getpgrp, read, tcgetpgrp};
use tokio::sync::oneshot;

use super::Descriptor;
use super::sink::wait_until;

/// No event says that a running process has been brought to the foreground.
const FOREGROUND_CHECK: Duration = Duration::from_millis(100);

pub struct Stdin(mpsc::Sender<(usize, oneshot::Sender<Vec<u8>>)>);

impl Stdin {
    pub fn start(descriptor: Descriptor) -> Self {
        let (requests, queue) = mpsc::channel();
        let stdin = Self(requests);
        // If the thread cannot start, the queue closes, which reads as the end of the input.
        let _ = std::thread::Builder::new().name("input".into()).spawn(move || {
            // With SIGTTIN blocked, a read from the background fails and does not stop the process.
            let _ = SigSet::from(Signal::SIGTTIN).thread_block();
            let mut buffer = Vec::new();
            for (limit, reply) in queue {
                buffer.resize(limit, 0);
                let count = read_some(descriptor.as_fd(), &mut buffer).unwrap_or(0);
                let _ = reply.send(buffer[..count].to_vec());
            }
        });
        stdin
    }

    /// Up to `limit` bytes. None, or a closed channel, is the end of the input.
    pub fn read(&self, limit: usize) -> oneshot::Receiver<Vec<u8>> {
        let (reply, data) = oneshot::channel();
        let _ = self.0.send((limit, reply));
        data
    }
}

fn read_some(descriptor: BorrowedFd, buffer: &mut [u8]) -> Result<usize, Errno> {
    let in_background = || tcgetpgrp(descriptor).is_ok_and(|group| group != getpgrp());
    loop {
        let began_in_background = in_background();
        match read(descriptor, buffer) {
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => wait_until(descriptor, PollFlags::POLLIN)?,
            Err(Errno::EIO) if began_in_background || in_background() => {
                std::thread::sleep(FOREGROUND_CHECK);
            }
            result => return result,
        }
    }
}

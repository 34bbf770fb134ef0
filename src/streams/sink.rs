//! Writes to one descriptor, unbuffered, on a thread that starts with the first write.
//!
//! A blocked write cannot be interrupted. To abandon a reader that has stalled, the sink therefore
//! leaves its thread behind.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::mpsc;
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::task;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::Descriptor;

/// A reader that takes nothing for this long has stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The same for a regular file. It has no reader that could have stopped, and a busy disk often takes
/// seconds over one write.
const FILE_STALL_TIMEOUT: Duration = Duration::from_secs(20);

/// The largest write, which is the size of a pipe. Progress shows only when a write returns.
const WRITE_BYTES: usize = 64 << 10;
/// The largest write once stalled readers are to be abandoned. It is one page, so that a slow
/// reader still shows progress and is not taken for a stalled one.
const WATCHED_WRITE_BYTES: usize = 4 << 10;

/// The most slices in one write, which is Linux's `IOV_MAX`.
const MAX_SLICES: usize = 1024;

/// Data for the thread to write, and where to send the result.
type Request = (Vec<Bytes>, oneshot::Sender<Result<(), Errno>>);

/// The writing end of stdout or stderr.
pub struct Sink {
    state: State,
    stall_timeout: Duration,
    abandon_stalled: watch::Receiver<bool>,
}

enum State {
    Unused(Descriptor),
    Writing { requests: mpsc::Sender<Request>, progress: watch::Receiver<()> },
    Discarding,
}

impl Sink {
    /// Makes a sink. Once `abandon_stalled` is true, it stops waiting for a reader that has
    /// stalled.
    pub fn new(descriptor: Descriptor, abandon_stalled: watch::Receiver<bool>) -> Self {
        let is_file = rustix::fs::fstat(descriptor.as_fd())
            .is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file());
        let stall_timeout = if is_file { FILE_STALL_TIMEOUT } else { STALL_TIMEOUT };
        Self { state: State::Unused(descriptor), stall_timeout, abandon_stalled }
    }

    /// Writes all of `data`. After an error or an abandoned stall, later calls discard their data
    /// and return `Ok`.
    pub async fn write(&mut self, data: Vec<Bytes>) -> Result<(), Errno> {
        if data.is_empty() {
            return Ok(());
        }
        let (requests, mut progress) = match std::mem::replace(&mut self.state, State::Discarding) {
            State::Unused(descriptor) => start(descriptor, self.abandon_stalled.clone())?,
            State::Writing { requests, progress } => (requests, progress),
            State::Discarding => return Ok(()),
        };
        let (done, written) = oneshot::channel();
        let _ = requests.send((data, done));
        let stalled = async {
            let _ = self.abandon_stalled.wait_for(|abandon_stalled| *abandon_stalled).await;
            while let Ok(Ok(())) = timeout(self.stall_timeout, progress.changed()).await {}
        };
        tokio::select! {
            biased;
            result = written => result.unwrap_or(Err(Errno::EIO))?,
            () = stalled => return Ok(()),
        }
        self.state = State::Writing { requests, progress };
        Ok(())
    }
}

/// Starts the thread. Returns its queue, and a channel that changes each time a write returns.
fn start(
    descriptor: Descriptor,
    abandon_stalled: watch::Receiver<bool>,
) -> Result<(mpsc::Sender<Request>, watch::Receiver<()>), Errno> {
    let (requests, queue) = mpsc::channel::<Request>();
    let (progress, watched) = watch::channel(());
    let serve = move || {
        for (data, done) in queue {
            let result = write_all(descriptor.as_fd(), &data, &abandon_stalled, &progress);
            drop(data);
            let _ = done.send(result);
        }
    };
    task::thread("output", serve).map_err(|_| Errno::EAGAIN)?;
    Ok((requests, watched))
}

fn write_all(
    descriptor: BorrowedFd,
    data: &[Bytes],
    abandon_stalled: &watch::Receiver<bool>,
    progress: &watch::Sender<()>,
) -> Result<(), Errno> {
    let mut slices: Vec<_> = data.iter().map(|bytes| IoSlice::new(bytes)).collect();
    let mut left = &mut slices[..];
    while !left.is_empty() {
        let limit = if *abandon_stalled.borrow() { WATCHED_WRITE_BYTES } else { WRITE_BYTES };
        let part = left.iter().take(MAX_SLICES).scan(limit, |room, slice| {
            let length = slice.len().min(*room);
            *room -= length;
            (length > 0).then(|| IoSlice::new(&slice[..length]))
        });
        match nix::sys::uio::writev(descriptor, &part.collect::<Vec<_>>()) {
            Ok(0) => return Err(Errno::EIO),
            Ok(count) => {
                IoSlice::advance_slices(&mut left, count);
                // This fails once the reader is abandoned, since the sink then drops the receiver.
                progress.send(()).map_err(|_| Errno::ETIMEDOUT)?;
            }
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => wait_until(descriptor, PollFlags::POLLOUT)?,
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// Waits until a descriptor is ready, which is needed if another program has left it non-blocking.
/// It may return early.
pub fn wait_until(descriptor: BorrowedFd, ready: PollFlags) -> Result<(), Errno> {
    match poll(&mut [PollFd::new(descriptor, ready)], PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno),
    }
}

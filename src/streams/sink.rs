//! Writes to one descriptor, unbuffered, on a thread that starts with the first write. A blocked
//! write cannot be interrupted, so giving up on a reader means leaving the thread behind.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::mpsc;
use std::time::Duration;

use bytes::Bytes;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::Descriptor;

const STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Progress shows only when a write returns, so writes are no larger than a pipe, and no larger
/// than a page once a slow reader has to be told from a stalled one.
const WRITE_BYTES: usize = 64 << 10;
const WATCHED_WRITE_BYTES: usize = 4 << 10;

/// Linux's `IOV_MAX`.
const MAX_SLICES: usize = 1024;

type Request = (Vec<Bytes>, oneshot::Sender<Result<(), Errno>>);

pub struct Sink {
    state: State,
    abandon_stalled: watch::Receiver<bool>,
}

enum State {
    Unused(Descriptor),
    Writing { requests: mpsc::Sender<Request>, progress: watch::Receiver<()> },
    Discarding,
}

impl Sink {
    /// Once `abandon_stalled` is set, a reader that stalls is given up.
    pub fn new(descriptor: Descriptor, abandon_stalled: watch::Receiver<bool>) -> Self {
        Self { state: State::Unused(descriptor), abandon_stalled }
    }

    /// After an error or a stall, everything is discarded without complaint.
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
            while let Ok(Ok(())) = timeout(STALL_TIMEOUT, progress.changed()).await {}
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
    std::thread::Builder::new().name("output".into()).spawn(serve).map_err(|_| Errno::EAGAIN)?;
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
                // Nobody watches any more once the reader is given up.
                progress.send(()).map_err(|_| Errno::ETIMEDOUT)?;
            }
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => wait_until(descriptor, PollFlags::POLLOUT)?,
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// For a descriptor that another program has left non-blocking. It may return early.
pub fn wait_until(descriptor: BorrowedFd, ready: PollFlags) -> Result<(), Errno> {
    match poll(&mut [PollFd::new(descriptor, ready)], PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno),
    }
}

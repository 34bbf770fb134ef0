//! Level-triggered `epoll`, with a name for each thing that the shepherd waits on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

pub const READ: EpollFlags = EpollFlags::EPOLLIN;
pub const WRITE: EpollFlags = EpollFlags::EPOLLOUT;

/// The most that one wait returns. The kernel serves the rest first next time.
const MAX_EVENTS: usize = 256;

/// Names a descriptor that is ready. It may no longer be ready when it is handled, so its handler
/// must not block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PollToken {
    /// The socket that the agent connects to, or a connection that has not yet said its kind.
    AgentSocket,
    Control,
    Streams,
    Signals,
    /// Something that the loop checks after every wait, so it only has to end the wait.
    Wake,
    /// A rank's PMI socket, by slot.
    Pmi(usize),
    /// The poller of all the ranks' output streams.
    Output,
    /// A rank's output pipe, by its index among the streams.
    Pipe(usize),
    /// The loopback port that ranks connect to for PMIx.
    PmixPort,
    Sidecar,
    /// A PMIx connection, by its number.
    Relay(usize),
}

impl PollToken {
    fn event(self, interest: EpollFlags) -> EpollEvent {
        let (kind, index) = match self {
            Self::AgentSocket => (0, 0),
            Self::Control => (1, 0),
            Self::Streams => (2, 0),
            Self::Signals => (3, 0),
            Self::Pmi(slot) => (4, slot),
            Self::Pipe(index) => (5, index),
            Self::Wake => (6, 0),
            Self::Output => (7, 0),
            Self::PmixPort => (16, 0),
            Self::Sidecar => (17, 0),
            Self::Relay(number) => (18, number),
        };
        EpollEvent::new(interest, (index as u64) << 8 | kind)
    }

    fn of(event: &EpollEvent) -> Self {
        let index = (event.data() >> 8) as usize;
        match event.data() as u8 {
            0 => Self::AgentSocket,
            1 => Self::Control,
            2 => Self::Streams,
            3 => Self::Signals,
            4 => Self::Pmi(index),
            5 => Self::Pipe(index),
            7 => Self::Output,
            16 => Self::PmixPort,
            17 => Self::Sidecar,
            18 => Self::Relay(index),
            _ => Self::Wake,
        }
    }
}

/// Lets another thread end a poller's wait.
#[derive(Clone)]
pub struct Waker(Arc<EventFd>);

impl Waker {
    pub fn wake(&self) {
        // It could fail only after 2^64 calls.
        let _ = self.0.write(1);
    }
}

pub struct Poller(Epoll);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    pub fn add(&self, fd: impl AsFd, token: PollToken, interest: EpollFlags) -> io::Result<()> {
        Ok(self.0.add(fd, token.event(interest))?)
    }

    pub fn change(&self, fd: impl AsFd, token: PollToken, interest: EpollFlags) -> io::Result<()> {
        Ok(self.0.modify(fd, &mut token.event(interest))?)
    }

    /// Makes a waker. Each of its calls ends one wait, and nothing has to be read afterwards.
    pub fn waker(&self) -> io::Result<Waker> {
        let counter = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        self.add(&counter, PollToken::Wake, READ | EpollFlags::EPOLLET)?;
        Ok(Waker(Arc::new(counter)))
    }

    /// Stops watching a descriptor. Closing it is not enough, since a new rank holds copies of our
    /// descriptors until late in `exec`.
    pub fn remove(&self, fd: impl AsFd) {
        // It can fail only if there is nothing to remove.
        let _ = self.0.delete(fd);
    }

    /// Returns the tokens that are ready. With `wait`, it blocks until there is one or a signal
    /// interrupts it.
    pub fn ready(&self, wait: bool) -> io::Result<Vec<PollToken>> {
        let mut events = [EpollEvent::empty(); MAX_EVENTS];
        let timeout = if wait { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        match self.0.wait(&mut events, timeout) {
            Ok(count) => Ok(events[..count].iter().map(PollToken::of).collect()),
            Err(Errno::EINTR) => Ok(Vec::new()),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// A poller is readable when anything that it watches is ready, so another poller can watch it.
impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

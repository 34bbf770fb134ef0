//! A Unix socket that the poller watches and that never blocks.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use bytes::{Buf, BytesMut};
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::sys::socket::{MsgFlags, recv, send};

use crate::shepherd::poller::{PollToken, Poller, READ, WRITE};

/// A socket, with the bytes that it has not yet been able to send.
pub struct PolledSocket {
    socket: UnixStream,
    poller: Rc<Poller>,
    token: PollToken,
    interest: EpollFlags,
    /// Bytes that wait for `flush`. The caller that adds to them must bound them.
    pub unsent: BytesMut,
}

impl PolledSocket {
    pub fn new(socket: UnixStream, poller: &Rc<Poller>, token: PollToken) -> io::Result<Self> {
        poller.add(&socket, token, READ)?;
        let poller = Rc::clone(poller);
        Ok(Self { socket, poller, token, interest: READ, unsent: BytesMut::new() })
    }

    /// Changes the token by which the poller reports this socket.
    pub fn set_token(&mut self, token: PollToken) -> io::Result<()> {
        self.token = token;
        self.poller.change(&self.socket, token, self.interest)
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Stops watching the socket, and returns it for another process to use.
    pub fn into_socket(self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }

    /// Returns what has arrived, which may be nothing. Returns `None` once the peer has closed.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        match recv(self.socket.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => Some(&[]),
            Ok(0) | Err(_) => None,
            Ok(count) => Some(&buffer[..count]),
        }
    }

    /// Sends what the socket takes. If some is left, the poller then watches for room to send and
    /// for the events in `meanwhile`. Otherwise it watches for input.
    pub fn flush(&mut self, meanwhile: EpollFlags) -> io::Result<()> {
        if !self.unsent.is_empty() {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            match send(self.socket.as_raw_fd(), &self.unsent, flags) {
                Ok(count) => self.unsent.advance(count),
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                // The peer has gone. Reading finds that out, after the last of what it sent.
                Err(Errno::EPIPE | Errno::ECONNRESET) => self.unsent.clear(),
                Err(errno) => return Err(errno.into()),
            }
        }
        let interest = if self.unsent.is_empty() { READ } else { WRITE | meanwhile };
        if interest != self.interest {
            self.interest = interest;
            self.poller.change(&self.socket, self.token, interest)?;
        }
        Ok(())
    }
}

impl Drop for PolledSocket {
    fn drop(&mut self) {
        self.poller.remove(&self.socket);
    }
}

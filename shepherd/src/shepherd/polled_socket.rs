//! A socket that never blocks, with what it has not yet been able to send.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use bytes::{Buf, BytesMut};
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::sys::socket::{MsgFlags, recv, send};

use crate::shepherd::poller::{PollToken, Poller, READ, WRITE};

pub struct PolledSocket {
    socket: UnixStream,
    poller: Rc<Poller>,
    token: PollToken,
    interest: EpollFlags,
    /// Whoever adds to this bounds it.
    pub unsent: BytesMut,
}

impl PolledSocket {
    pub fn new(socket: UnixStream, poller: &Rc<Poller>, token: PollToken) -> io::Result<Self> {
        poller.add(&socket, token, READ)?;
        let poller = Rc::clone(poller);
        Ok(Self { socket, poller, token, interest: READ, unsent: BytesMut::new() })
    }

    pub fn set_token(&mut self, token: PollToken) -> io::Result<()> {
        self.token = token;
        self.poller.change(&self.socket, token, self.interest)
    }

    /// The socket, for another process to use.
    pub fn into_socket(self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }

    /// What has arrived, which may be nothing. `None` once the peer has closed.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        match recv(self.socket.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => Some(&[]),
            Ok(0) | Err(_) => None,
            Ok(count) => Some(&buffer[..count]),
        }
    }

    /// Sends what the socket takes. If some is left, waits to send more, and for `meanwhile`.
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

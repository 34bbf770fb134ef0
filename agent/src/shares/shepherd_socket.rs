//! Connects the agent to a shepherd's listening socket.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::unistd::Uid;
use rustix::fs::{Mode, OFlags};
use socket2::{SockAddr, Socket};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

/// A handle on the socket that one shepherd listens on. It is a descriptor and not a path, so the
/// socket's file may be unlinked, and the job's user cannot put another in its place.
pub struct ShepherdSocket(OwnedFd);

impl ShepherdSocket {
    /// Binds `socket` to `path` and listens on it. `path` must lie in a directory that only the
    /// agent can enter.
    pub fn bind(socket: &Socket, path: &Path) -> io::Result<Self> {
        socket.bind(&SockAddr::unix(path)?)?;
        socket.listen(libc::SOMAXCONN)?;
        Self::open(path)
    }

    /// Opens a socket that is already bound, such as one that an earlier agent made.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::open(path, flags, Mode::empty())?))
    }

    /// Opens a connection, and sends the byte that says what it is for. `kind` is one of the bytes
    /// in [`mpictl_shepherd::frame`].
    pub async fn connect(&self, kind: u8) -> io::Result<UnixStream> {
        let path = format!("/proc/self/fd/{}", self.0.as_raw_fd());
        let mut socket = UnixStream::connect(path).await?;
        // These are the credentials of whoever called `listen`: an agent, never the shepherd.
        if socket.peer_cred()?.uid() != Uid::effective().as_raw() {
            return Err(io::Error::other("another user is listening on the shepherd's socket"));
        }
        socket.write_all(&[kind]).await?;
        Ok(socket)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[tokio::test]
    async fn a_socket_connects_after_its_file_is_gone() {
        let temp = tempfile::tempdir().unwrap();
        let listener = Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
        let shepherd_socket = ShepherdSocket::bind(&listener, &temp.path().join("socket")).unwrap();
        drop(temp);
        drop(shepherd_socket.connect(b'c').await.unwrap());
        let mut said = String::new();
        listener.accept().unwrap().0.read_to_string(&mut said).unwrap();
        assert_eq!(said, "c");
    }
}

//! The PMI socket of a rank that is this binary itself.

use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;

use super::PMI_FD;

/// Returns the PMI socket that this process inherited as a rank. It is a copy of the descriptor, so
/// that whatever else may own that number keeps it.
pub fn inherited_pmi_socket() -> io::Result<UnixStream> {
    // SAFETY: duplicating touches no memory, and fails harmlessly if the descriptor is not open.
    let copy = Errno::result(unsafe { libc::fcntl(PMI_FD, libc::F_DUPFD_CLOEXEC, 0) })?;
    // SAFETY: the descriptor was just made, and nothing else owns it.
    let socket = unsafe { UnixStream::from_raw_fd(copy) };
    socket.peer_addr().map(|_| socket)
}

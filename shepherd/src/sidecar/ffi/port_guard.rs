//! Guards the library's own port, where it would take any local user's word for who they are.
//!
//! The library offers no hook for that, and Linux lets only root put a filter on a TCP socket. So
//! this executable defines `accept`, which the dynamic linker prefers to the C library's. Rust code
//! calls `accept4`, and outside the sidecar the guard is never armed.

use std::ffi::c_int;
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;
use socket2::Socket;

use crate::sidecar::socket_owner;

/// How long the library has to take the connection that tests its port.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

static ARMED: AtomicBool = AtomicBool::new(false);
static ADMITTED: AtomicBool = AtomicBool::new(false);
/// Told of the next connection, which the library is then not given.
static PROBE: Mutex<Option<mpsc::Sender<()>>> = Mutex::new(None);

/// Makes `accept` refuse other users from now on.
pub(super) fn arm() {
    ARMED.store(true, SeqCst);
}

/// Whether the guard has let a connection through. If the library has a client while this is false,
/// it accepts connections in some way that avoids the guard.
pub fn has_admitted_a_client() -> bool {
    ADMITTED.load(SeqCst)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept(
    listener: c_int,
    address: *mut libc::sockaddr,
    length: *mut libc::socklen_t,
) -> c_int {
    // SAFETY: the arguments are the caller's, for a call with the same rules.
    let accepted = unsafe { libc::accept4(listener, address, length, 0) };
    if accepted < 0 || !ARMED.load(SeqCst) {
        return accepted;
    }
    // SAFETY: the descriptor is new, and nobody else has it yet.
    let stream = unsafe { TcpStream::from_raw_fd(accepted) };
    if let Some(probe) = PROBE.lock().unwrap_or_else(PoisonError::into_inner).take() {
        let _ = probe.send(());
    } else if socket_owner::peer_is_our_user(&stream).unwrap_or(false) {
        ADMITTED.store(true, SeqCst);
        return stream.into_raw_fd();
    }
    drop(stream);
    // After any other error, some version of the library stops listening.
    Errno::EAGAIN.set();
    -1
}

/// Checks that the library takes connections. Some versions carry on when the thread for that could not
/// be started, and every rank would then wait for ever.
pub fn check_accepts(port: u16) -> io::Result<()> {
    let (probe, accepted) = mpsc::channel();
    *PROBE.lock().unwrap_or_else(PoisonError::into_inner) = Some(probe);
    let _connection = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    let cause = "it takes no connections, as when it cannot start a thread";
    accepted.recv_timeout(PROBE_TIMEOUT).map_err(|_| io::Error::other(cause))
}

/// Finds the library's port on the IPv4 loopback among this process's descriptors.
pub fn port() -> io::Result<u16> {
    let port_of = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: it is only duplicated, which fails harmlessly if it has been closed since.
        let socket =
            Socket::from(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()?);
        let address = socket.local_addr().ok()?.as_socket_ipv4()?;
        (socket.is_listener().ok()? && address.ip().is_loopback()).then_some(address.port())
    };
    let port = fs::read_dir("/proc/self/fd")?.flatten().find_map(port_of);
    port.ok_or_else(|| io::Error::other("it does not listen on 127.0.0.1; check PMIX_MCA_ptl_*"))
}

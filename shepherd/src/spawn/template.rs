//! Makes shepherds by forking one that has no job, which costs far less than loading the binary again.
//!
//! A *template* is an `mpictl shepherd` whose standard input is connected to its agent. Each request is one byte,
//! which carries the three standard streams of a new shepherd. The answer is the new pid or a negated error number,
//! and then a zero once that process is the agent's child. Each is an `i32` in this machine's byte order.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, write};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, getpeername, recvmsg, sendmsg,
};

const STREAMS_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

/// Asks a template for a shepherd with these standard streams.
pub fn request(template: BorrowedFd, streams: [BorrowedFd; 3]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); STREAMS_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&streams));
    Ok(sendmsg(template, &[IoSlice::new(b"!")], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

/// Whether this process was started as a template. A shepherd's standard input has no peer.
pub fn is_template() -> bool {
    getpeername(io::stdin()).is_ok()
}

/// Serves the agent, and returns false once that has gone. It returns true in each new shepherd. The process must
/// have a single thread.
pub fn serve() -> io::Result<bool> {
    let answer = |number: i32| write(io::stdin(), &number.to_ne_bytes());
    while let Some(streams) = next_request()? {
        // A process in between exits at once, and so leaves the shepherd to the agent, which is a subreaper.
        // SAFETY: there is no other thread, so the child may do anything.
        match unsafe { fork() } {
            Ok(ForkResult::Parent { child }) => drop(waitpid(child, None)),
            Err(error) => drop(answer(-(error as i32))?),
            Ok(ForkResult::Child) => {
                // SAFETY: as above.
                let _ = answer(match unsafe { fork() } {
                    Ok(ForkResult::Child) => return take_streams(streams).map(|()| true),
                    Ok(ForkResult::Parent { child }) => child.as_raw(),
                    Err(error) => -(error as i32),
                });
                // SAFETY: this ends the process, and runs none of its code.
                unsafe { libc::_exit(0) }
            }
        }
        drop(streams);
        answer(0)?;
    }
    Ok(false)
}

fn next_request() -> io::Result<Option<[OwnedFd; 3]>> {
    let mut space = [MaybeUninit::uninit(); STREAMS_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(io::stdin(), &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(streams)) = control.drain().next() else {
        return Ok(None);
    };
    Ok(Vec::from_iter(streams).try_into().ok())
}

/// Makes these the standard streams, and waits until the agent writes to the second or closes it. Until then this
/// process stays in the agent's process group, so that the agent does not take it for a stray.
fn take_streams([stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<()> {
    dup2_stdin(stdin).and_then(|()| dup2_stdout(stdout)).and_then(|()| dup2_stderr(stderr))?;
    Ok(poll(&mut [PollFd::new(io::stdout().as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
        .map(drop)?)
}

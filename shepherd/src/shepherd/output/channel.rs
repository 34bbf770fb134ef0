//! The pipe or pseudo-terminal that carries one stream from a rank to the shepherd.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use mpictl_proto::v1 as pb;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::shepherd::pty;

/// The size to which a full pipe is grown. It is the most that Linux allows by default.
const GROWN_PIPE_BYTES: i32 = 1 << 20;
/// More than any version of Linux holds in a pseudo-terminal. It has no call that gives the number.
const TERMINAL_BYTES: usize = 1 << 20;

/// The shepherd's end of a stream. Reading it never blocks.
pub enum Channel {
    Pipe(File),
    Terminal(File),
}

impl Channel {
    /// Makes a pipe. Also returns the rank's end.
    pub fn pipe() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok((Self::Pipe(OwnedFd::from(reader).into()), writer.into()))
    }

    /// Makes a pseudo-terminal that changes no byte, and is nobody's controlling terminal. Also returns
    /// the rank's end.
    pub fn terminal(size: pb::TerminalSize) -> io::Result<(Self, OwnedFd)> {
        // It is not open for reading, since a program that waited for keys there would wait for ever.
        let (ours, theirs) = pty::open_ends(size, false)?;
        let mut settings = tcgetattr(&theirs)?;
        settings.make_raw();
        tcsetattr(&theirs, OptionalActions::Now, &settings)?;
        Ok((Self::Terminal(ours), theirs.into()))
    }

    /// Returns a bound on the bytes that wait to be read.
    pub fn capacity(&self) -> usize {
        match self {
            Self::Pipe(pipe) => fcntl(pipe, FcntlArg::F_GETPIPE_SZ).map_or(0, |it| it as usize),
            Self::Terminal(_) => TERMINAL_BYTES,
        }
    }

    /// Puts text behind what the rank has written to a pipe. A full pipe is grown once, and what does
    /// not fit then is dropped.
    pub fn append(&self, text: &[u8]) {
        let Self::Pipe(reader) = self else { return };
        let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
        if let Ok(mut pipe) = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)
            && let Some(rest @ [_, ..]) = text.get(pipe.write(text).unwrap_or(0)..)
        {
            let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(GROWN_PIPE_BYTES));
            let _ = pipe.write_all(rest);
        }
    }
}

impl Read for Channel {
    /// Reads all that is there and fits. At its end a pipe gives 0, and a pseudo-terminal an error.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Pipe(pipe) => pipe.read(buffer),
            // One call gives less than 4 KiB. An error after the first comes again at the next read.
            Self::Terminal(terminal) => {
                let mut filled = terminal.read(buffer)?;
                while let Ok(count @ 1..) = terminal.read(&mut buffer[filled..]) {
                    filled += count;
                }
                Ok(filled)
            }
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let (Self::Pipe(file) | Self::Terminal(file)) = self;
        file.as_fd()
    }
}

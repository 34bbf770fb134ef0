//! The terminal of a rank under `--pty`, or of a command of `mpictl exec`. It is what a login gets: it
//! echoes, edits lines, and turns keys into signals.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use mpictl_proto::v1 as pb;
use nix::fcntl::OFlag;
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

/// The size of a pseudo-terminal that stands for no real one.
const DEFAULT_COLUMNS: u16 = 80;
const DEFAULT_ROWS: u16 = 24;

/// The ends of a new pseudo-terminal.
pub struct Pty {
    /// What is written here is typed. It never blocks.
    pub keyboard: File,
    /// What the program shows is read here. It never blocks.
    pub screen: File,
    /// The program's end.
    pub device: OwnedFd,
}

impl Pty {
    pub fn open(size: pb::TerminalSize) -> io::Result<Self> {
        let (screen, device) = open_ends(size, true)?;
        let mut settings = tcgetattr(&device)?;
        // Without this, erasing a character of several bytes would leave some of them.
        settings.input_modes |= InputModes::IUTF8;
        tcsetattr(&device, OptionalActions::Now, &settings)?;
        Ok(Self { keyboard: screen.try_clone()?, screen, device: device.into() })
    }
}

/// Makes a pseudo-terminal, and returns our end and the program's. Ours never blocks.
pub fn open_ends(size: pb::TerminalSize, program_reads: bool) -> io::Result<(File, File)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    let ours = posix_openpt(flags)?;
    unlockpt(&ours)?;
    let mut options = File::options();
    options.read(program_reads).write(true).custom_flags(libc::O_NOCTTY);
    let theirs = options.open(ptsname_r(&ours)?)?;
    resize(&theirs, size)?;
    Ok((OwnedFd::from(ours).into(), theirs))
}

/// Sets a terminal's size through either end. If that changes it, the kernel sends SIGWINCH.
pub fn resize(terminal: impl AsFd, size: pb::TerminalSize) -> io::Result<()> {
    let known = |count: u32| u16::try_from(count).ok().filter(|count| *count > 0);
    let ws_col = known(size.columns).unwrap_or(DEFAULT_COLUMNS);
    let ws_row = known(size.rows).unwrap_or(DEFAULT_ROWS);
    Ok(tcsetwinsize(terminal, Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 })?)
}

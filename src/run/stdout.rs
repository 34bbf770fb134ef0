//! Tells the nodes what they need to choose between a pipe and a pseudo-terminal for a rank's stdout.

use clap::ValueEnum;
use mpictl_proto::v1 as pb;

/// The value of `--stdout`.
#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Stdout {
    Pipe,
    Pty,
}

/// Returns the value of `JobSpec.stdout` for what the user wrote, if anything.
pub fn choice(written: Option<Stdout>) -> pb::StdoutChoice {
    match written {
        None => pb::StdoutChoice::Automatic,
        Some(Stdout::Pipe) => pb::StdoutChoice::Pipe,
        Some(Stdout::Pty) => pb::StdoutChoice::Pty,
    }
}

/// Returns the size of our own stdout, or `None` if that is not a terminal.
pub fn own_terminal() -> Option<pb::TerminalSize> {
    let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok()?;
    Some(pb::TerminalSize { columns: size.ws_col.into(), rows: size.ws_row.into() })
}

//! What mpictl itself writes for the user. Text from jobs and peers cannot steer the terminal, and
//! a reader that has gone is no error.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub use self::prefixed as signed;
use crate::failure::Failure;

pub struct Screen {
    pub width: usize,
    pub height: usize,
    pub colour: bool,
}

/// The terminal that stdout is, if it is one.
pub fn screen() -> Option<Screen> {
    // The test harness takes a test's output without changing the descriptor.
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|_| !cfg!(test))?;
    let plain = std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty())
        || std::env::var_os("TERM").is_none_or(|it| it == "dumb");
    let known = |cells: u16| if cells == 0 { usize::MAX } else { cells.into() };
    Some(Screen { width: known(size.ws_col), height: known(size.ws_row), colour: !plain })
}

/// Our own stdout or stderr, if the path leads there. Opening it anew would write over what it holds.
pub fn own_stream(path: &Path) -> Option<File> {
    let identity = |found: Metadata| (found.dev(), found.ino());
    let wanted = identity(path.metadata().ok()?);
    let copies =
        [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    copies
        .into_iter()
        .flatten()
        .map(File::from)
        .find(|own| own.metadata().ok().map(identity) == Some(wanted))
}

/// Whether a terminal obeys it, or reorders text because of it.
pub fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line that shows its control characters instead of obeying them.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_terminal_control(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// A message as it appears on stderr, without the final newline.
pub fn prefixed(message: &str) -> String {
    format!("mpictl: {}", escape(message.trim_end()))
}

/// Writes a message to stderr. If that fails there is nowhere left to say so.
pub fn say(message: &str) {
    let _ = io::stderr().write_all((prefixed(message) + "\n").as_bytes());
}

/// Writes a text of several lines to stderr, unsigned.
pub fn say_lines(text: &str) {
    let escaped: String = text.lines().map(|line| escape(line) + "\n").collect();
    let _ = io::stderr().write_all(escaped.as_bytes());
}

/// Writes a command's answer, and a newline, to stdout.
pub fn print(text: &str) -> Result<(), Failure> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::launcher(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_other_text_is_kept() {
        assert_eq!(escape("é \"a\"\x1b[2J\r\n\u{202e}"), r#"é "a"\u{1b}[2J\r\n\u{202e}"#);
    }
}

//! Writes mpictl's own messages and answers for the user.
//!
//! Messages are escaped, so that text from jobs and peers cannot control the terminal. A reader
//! that has closed its end is not an error.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::failure::Failure;

/// The size of a terminal in characters, and whether to use colour on it.
pub struct Screen {
    pub width: usize,
    pub height: usize,
    pub colour: bool,
}

/// Describes the terminal on stdout, or returns `None` if stdout is not a terminal. A size that is
/// not known is `usize::MAX`.
pub fn screen() -> Option<Screen> {
    // Tests see no terminal, because the harness captures output without changing the descriptor.
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|_| !cfg!(test))?;
    let plain = std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty())
        || std::env::var_os("TERM").is_none_or(|it| it == "dumb");
    let known = |cells: u16| if cells == 0 { usize::MAX } else { cells.into() };
    Some(Screen { width: known(size.ws_col), height: known(size.ws_row), colour: !plain })
}

/// Returns a copy of this process's stdout or stderr, if `path` leads to one of them. Opening the
/// path again would write over what the stream already holds.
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

/// Returns whether a terminal treats this character as a command, or reorders text because of it.
pub fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Replaces control characters, including newlines, with visible escapes such as `\n`.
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

/// Formats a message for stderr: escaped, after `mpictl: `, and without a final newline.
pub fn prefixed(message: &str) -> String {
    format!("mpictl: {}", escape(message.trim_end()))
}

/// Writes a message to stderr. A failure is ignored, since there is nowhere left to report it.
pub fn say(message: &str) {
    let _ = io::stderr().write_all((prefixed(message) + "\n").as_bytes());
}

/// Writes a text of several lines to stderr, escaped and without the `mpictl: ` prefix.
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

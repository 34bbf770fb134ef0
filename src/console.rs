//! What mpictl itself writes for the user. Text from jobs and peers cannot steer the terminal, and
//! a reader that has gone is no error.

use std::io::{self, ErrorKind, Write};

use crate::failure::Failure;

pub struct Screen {
    pub width: usize,
    pub colour: bool,
}

/// The terminal that stdout is, if it is one.
pub fn screen() -> Option<Screen> {
    // The test harness takes a test's output without changing the descriptor.
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|_| !cfg!(test))?;
    let plain = std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty())
        || std::env::var_os("TERM").is_none_or(|it| it == "dumb");
    Some(Screen {
        width: if size.ws_col == 0 { usize::MAX } else { size.ws_col.into() },
        colour: !plain,
    })
}

/// One line that shows its control characters instead of obeying them.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// A message as it appears on stderr, without the final newline.
pub fn signed(message: &str) -> String {
    format!("mpictl: {}", escape(message.trim_end()))
}

/// Writes a message to stderr. If that fails there is nowhere left to say so.
pub fn say(message: &str) {
    let _ = io::stderr().write_all((signed(message) + "\n").as_bytes());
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

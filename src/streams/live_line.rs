//! Shows a line of progress that is redrawn in place on a terminal, and keeps it out of the way of
//! other output.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::console;

/// The least time before the first message, and between messages.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
const ERASE: &str = "\r\x1b[K";
/// The sequences that turn line wrapping off and on. A long line that does not wrap can be erased.
const NO_WRAP: [&str; 2] = ["\x1b[?7l", "\x1b[?7h"];

/// Tracks the line of progress, and makes the bytes that draw it. It does no I/O.
#[derive(Default)]
pub struct LiveLine {
    wanted: Option<String>,
    shown: Option<String>,
    /// The cursor is after a rank's unfinished line, which must not be drawn over.
    mid_line: bool,
}

impl LiveLine {
    /// Sets the text to show, or with `None` removes the line.
    pub fn set(&mut self, text: Option<String>) {
        self.wanted = text;
    }

    /// Returns `output` between the bytes that erase the old line and those that draw the new one.
    pub fn around(&mut self, mut output: Vec<Bytes>) -> Vec<Bytes> {
        if output.is_empty() && self.wanted == self.shown {
            return output;
        }
        if let Some(last) = output.iter().rev().find_map(|data| data.last()) {
            self.mid_line = *last != b'\n';
        }
        if self.shown.take().is_some() {
            output.insert(0, ERASE.into());
        }
        if let Some(text) = self.wanted.as_ref().filter(|_| !self.mid_line) {
            output.push(format!("{}{text}{}", NO_WRAP[0], NO_WRAP[1]).into());
            self.shown = Some(text.clone());
        }
        output
    }
}

/// Shows progress on stderr before the job exists, when there is no output of ranks to avoid.
/// Dropping it erases the line.
pub struct Waiting {
    line: LiveLine,
    shown: String,
    /// When the next change may be shown. Steps that end sooner are never shown.
    due: Instant,
}

impl Default for Waiting {
    fn default() -> Self {
        Self { line: LiveLine::default(), shown: String::new(), due: Instant::now() + QUIET_PERIOD }
    }
}

impl Waiting {
    /// Shows `text` if it is new and the quiet period has passed: in place on a terminal, and
    /// otherwise as a line of its own.
    pub fn show(&mut self, text: &str) {
        if text != self.shown && Instant::now() >= self.due {
            (self.shown, self.due) = (text.to_owned(), Instant::now() + QUIET_PERIOD);
            if is_possible() {
                self.draw(Some(console::prefixed(text)))
            } else {
                console::say(text)
            }
        }
    }

    fn draw(&mut self, text: Option<String>) {
        self.line.set(text);
        let _ = std::io::stderr().write_all(&self.line.around(Vec::new()).concat());
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.draw(None);
    }
}

/// Returns whether stderr is a terminal that can redraw a line.
pub fn is_possible() -> bool {
    std::io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}

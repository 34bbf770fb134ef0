//! Puts the user's terminal into raw mode while its keys belong to a terminal on a node, and restores it.
//!
//! The terminal is raw only while two things hold: the remote program takes input, and the command that
//! owns a [`RawPermit`] allows it. At any other time Ctrl-C acts on mpictl, so the user is never trapped.
//! The state is global, because a process has one terminal and a fatal error must restore it too.

use std::io::{self, IsTerminal};
use std::sync::{Mutex, PoisonError};

use mpictl_common::task;
use mpictl_proto::v1::TerminalSize;
use nix::unistd::{getpgrp, tcgetpgrp};
use rustix::io::Errno;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

struct Mode {
    is_allowed: bool,
    is_wanted: bool,
    /// The user's own settings, while the terminal is raw.
    saved: Option<Termios>,
}

static MODE: Mutex<Mode> = Mutex::new(Mode { is_allowed: false, is_wanted: false, saved: None });

/// A command's say in whether the terminal is raw. Dropping it restores the terminal.
pub struct RawPermit(());

impl RawPermit {
    /// Makes a permit that does not allow raw mode yet.
    pub fn new() -> Self {
        task::before_fatal(|| update(|mode| mode.is_allowed = false));
        Self(())
    }

    pub fn allow(&self, is_allowed: bool) {
        update(|mode| mode.is_allowed = is_allowed);
    }
}

impl Drop for RawPermit {
    fn drop(&mut self) {
        self.allow(false);
    }
}

/// Says whether the remote program takes input now.
pub(super) fn want_raw(is_wanted: bool) {
    update(|mode| mode.is_wanted = is_wanted);
}

/// Changes the conditions, and brings the terminal into line with them. A terminal that refuses has hung
/// up, and then its mode no longer matters.
fn update(change: impl FnOnce(&mut Mode)) {
    let mut mode = MODE.lock().unwrap_or_else(PoisonError::into_inner);
    change(&mut mode);
    // In the background, the terminal is the shell's to set, and a change would stop this process.
    if is_in_background() {
        mode.saved = None;
    } else if !(mode.is_allowed && mode.is_wanted) {
        if let Some(saved) = mode.saved.take() {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &saved);
        }
    } else if let Ok(mut settings) = tcgetattr(io::stdin()) {
        mode.saved.get_or_insert_with(|| settings.clone());
        settings.make_raw();
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &settings);
    }
}

fn is_in_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp())
}

/// Whether a user types at this process and sees its output.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && !is_in_background()
}

/// Whether standard input is a terminal that has hung up.
pub(super) fn has_hung_up() -> bool {
    tcgetattr(io::stdin()).err() == Some(Errno::IO)
}

/// Returns the size of the user's terminal, or zeros if there is none.
pub fn size() -> TerminalSize {
    let size = tcgetwinsize(io::stdin()).or_else(|_| tcgetwinsize(io::stdout()));
    size.map(|it| TerminalSize { columns: it.ws_col.into(), rows: it.ws_row.into() })
        .unwrap_or_default()
}

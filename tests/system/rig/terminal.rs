//! An interactive shell on a pseudo-terminal, for tests of job control and live output.

use std::fs::OpenOptions;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::{Client, wait_until};

/// The user's side of the terminal.
pub struct Terminal {
    master: PtyMaster,
    /// What has appeared since the last thing that was expected.
    unread: String,
}

impl Terminal {
    /// Starts a shell, in which `$MPICTL` is the binary, and waits for its prompt.
    pub fn open(client: &Client) -> Self {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let master = posix_openpt(flags).unwrap();
        grantpt(&master).unwrap();
        unlockpt(&master).unwrap();
        let mut options = OpenOptions::new();
        options.read(true).write(true).custom_flags(OFlag::O_NOCTTY.bits());
        let device = options.open(ptsname_r(&master).unwrap()).unwrap();
        client
            .command("setsid --ctty")
            .sh("stty -echo; exec bash --norc --noediting -i >&0 2>&0")
            .env("MPICTL", env!("CARGO_BIN_EXE_mpictl"))
            .env("PS1", "prompt> ")
            .stdin(device)
            .start_resident();
        let mut terminal = Self { master, unread: String::new() };
        terminal.expect("prompt> ");
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Changes the window's size, as a user does by dragging its corner.
    pub fn resize(&self, columns: u16, rows: u16) {
        let size = Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.master, size).unwrap();
    }

    /// Returns all of the terminal's settings, in a form that can be compared.
    pub fn settings(&self) -> String {
        format!("{:?}", tcgetattr(&self.master).unwrap())
    }

    /// Waits until keys are passed on as they are, and are not turned into lines and signals here.
    #[track_caller]
    pub fn wait_until_raw(&self) {
        wait_until("the terminal to be raw", || {
            !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ISIG)
        });
    }

    /// Waits until `text` appears, and forgets everything up to its end.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        wait_until(&format!("{text:?} on the terminal"), || {
            let mut buffer = [0; 4096];
            let count = self.master.read(&mut buffer).unwrap_or(0);
            let fresh = String::from_utf8_lossy(&buffer[..count]);
            // The test runner shows this only if the test fails.
            eprint!("{fresh}");
            self.unread.push_str(&fresh);
            self.unread.find(text).map(|at| self.unread.drain(..at + text.len())).is_some()
        });
    }
}

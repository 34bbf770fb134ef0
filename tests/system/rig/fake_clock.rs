//! A wall clock that a test can step while a program runs. libfaketime reads the offset from a file at each call.
//! The monotonic clocks and the machine's own clock are left alone.

use std::fs;
use std::path::PathBuf;

use super::{Invocation, Sandbox, skip};

/// The wall clock of the commands that are started through [`FakeClock::apply_to`].
pub struct FakeClock {
    library: PathBuf,
    offset_file: PathBuf,
}

impl FakeClock {
    /// Makes a clock that is right. Skips the test and returns `None` if libfaketime is missing.
    pub fn new(sandbox: &Sandbox, name: &str) -> Option<Self> {
        let dirs = fs::read_dir("/usr/lib").unwrap().map(|entry| entry.unwrap().path());
        let mut paths = dirs.map(|dir| dir.join("faketime/libfaketimeMT.so.1"));
        let Some(library) = paths.find(|path| path.exists()) else {
            skip("it needs libfaketime, which scripts/test installs");
            return None;
        };
        let clock = Self { library, offset_file: sandbox.root().join(format!("{name}.clock")) };
        clock.set("+0");
        Some(clock)
    }

    /// Sets how far the clock is from the right time, as in `+40d` or `-1h`.
    pub fn set(&self, offset: &str) {
        let draft = self.offset_file.with_extension("draft");
        fs::write(&draft, offset).unwrap();
        fs::rename(draft, &self.offset_file).unwrap();
    }

    /// Makes the command read this clock.
    pub fn apply_to<'a>(&self, command: Invocation<'a>) -> Invocation<'a> {
        command.under(&[
            "env",
            &format!("LD_PRELOAD={}", self.library.display()),
            &format!("FAKETIME_TIMESTAMP_FILE={}", self.offset_file.display()),
            "FAKETIME_NO_CACHE=1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
            "NO_FAKE_STAT=1",
        ])
    }
}

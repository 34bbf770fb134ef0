//! Reads the values of mpiexec's options. An error is a cause, to which the parser adds the option.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::local_path;
use mpictl_common::spec::MAX_RANKS;
use mpictl_common::units::parse_duration;

/// The values of one option, in order. The first may have been joined to it with `=`.
pub struct Values(pub VecDeque<OsString>);

impl Values {
    pub fn word(&mut self) -> Result<OsString, String> {
        self.0.pop_front().ok_or("a value is missing".into())
    }

    /// Reads a path, and refuses a URI.
    pub fn path(&mut self) -> Result<PathBuf, String> {
        local_path::parse(self.word()?)
    }

    pub fn text(&mut self) -> Result<String, String> {
        Ok(self.word()?.to_string_lossy().trim().to_owned())
    }

    pub fn count(&mut self) -> Result<u32, String> {
        count(&self.text()?)
    }

    /// Reads `NAME VALUE` or `NAME=VALUE`.
    pub fn assignment(&mut self) -> Result<(OsString, OsString), String> {
        let (name, joined) = split_at_equals(&self.word()?);
        if name.is_empty() {
            return Err("write NAME=VALUE".into());
        }
        Ok((name, joined.map_or_else(|| self.word(), Ok)?))
    }
}

/// Returns what comes before the first `=`, and what follows it if there is one.
pub fn split_at_equals(word: &std::ffi::OsStr) -> (OsString, Option<OsString>) {
    let parts = word.as_bytes().splitn(2, |byte| *byte == b'=');
    let mut parts = parts.map(|part| std::ffi::OsStr::from_bytes(part).to_owned());
    (parts.next().unwrap_or_default(), parts.next())
}

/// Parses a number from 1 to [`MAX_RANKS`].
pub fn count(text: &str) -> Result<u32, String> {
    let number = text.parse().ok().filter(|number| (1..=MAX_RANKS).contains(number));
    number.ok_or_else(|| format!("{text:?} is not a number from 1 to {MAX_RANKS}"))
}

/// Parses a time limit. As in both launchers, a number that is not positive means no limit.
pub fn time_limit(text: &str) -> Result<Option<Duration>, String> {
    if text.is_empty() || text.parse().is_ok_and(|seconds: i64| seconds <= 0) {
        return Ok(None);
    }
    parse_duration(text).map(Some).map_err(|error| error.to_string())
}

/// Stores a part of the mapping. That holds for all programs, so an earlier value must be the same.
pub fn set_for_all<T: PartialEq>(slot: &mut Option<T>, value: T) -> Result<(), String> {
    if slot.as_ref().is_some_and(|earlier| *earlier != value) {
        return Err(
            "an earlier option gives another mapping; for ranks that differ, write a rank file"
                .into(),
        );
    }
    set(slot, Some(value))
}

/// Stores an option's value, and fails if the option was already given.
pub fn set_once<T>(slot: &mut Option<T>, value: T) -> Result<(), String> {
    slot.replace(value).map_or(Ok(()), |_| Err("an earlier option has already set this".into()))
}

/// Stores an option's value, in place of any earlier one. It returns what a row's function must.
pub fn set<T>(slot: &mut T, value: T) -> Result<(), String> {
    *slot = value;
    Ok(())
}

/// Returns the value of the choice that `text` names, in any letter case.
pub fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

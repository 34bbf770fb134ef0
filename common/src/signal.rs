//! Unix signals by name and number. Every peer runs Linux, so the numbers are sent as they are.

use std::fmt;
use std::str::FromStr;

use nix::sys::signal::Signal as Named;

/// A signal that the kernel knows, real-time ones included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Signal(i32);

/// Text or a number that names no signal.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a signal: write a name such as USR1 or SIGUSR1, or a number from 1 to 64")]
pub struct SignalError(String);

impl Signal {
    pub const KILL: Self = Self(Named::SIGKILL as i32);
    pub const PIPE: Self = Self(Named::SIGPIPE as i32);
    pub const TERM: Self = Self(Named::SIGTERM as i32);

    pub fn number(self) -> i32 {
        self.0
    }

    /// Returns the code that a shell reports for a process that this signal killed.
    pub fn exit_code(self) -> u32 {
        128 + self.0.unsigned_abs()
    }
}

impl From<Named> for Signal {
    fn from(signal: Named) -> Self {
        Self(signal as i32)
    }
}

impl TryFrom<i32> for Signal {
    type Error = SignalError;

    fn try_from(number: i32) -> Result<Self, SignalError> {
        (1..=64)
            .contains(&number)
            .then_some(Self(number))
            .ok_or_else(|| SignalError(number.to_string()))
    }
}

impl FromStr for Signal {
    type Err = SignalError;

    fn from_str(text: &str) -> Result<Self, SignalError> {
        if let Ok(number) = text.parse::<i32>() {
            return number.try_into();
        }
        let name = text.to_ascii_uppercase();
        let named = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse::<Named>();
        named.map(Self::from).map_err(|_| SignalError(text.to_owned()))
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Named::try_from(self.0) {
            Ok(named) => formatter.write_str(named.as_str()),
            Err(_) => write!(formatter, "signal {}", self.0),
        }
    }
}

impl From<SignalError> for tonic::Status {
    fn from(error: SignalError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_signal() {
        for text in ["TERM", "term", "SIGTERM", "sigTerm", "15"] {
            assert_eq!(text.parse(), Ok(Signal::TERM), "{text}");
        }
        for text in ["0", "65", "-9", "SIG", "NOPE"] {
            assert!(text.parse::<Signal>().is_err(), "{text}");
        }
    }
}

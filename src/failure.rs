//! Defines how a command fails: with a message for the user, and an exit code for scripts.

use std::fmt::Display;

use mpictl_common::transport::DialError;
use mpictl_common::verdict::{EXIT_LAUNCHER, EXIT_USAGE};

/// The exit code of a request that was understood and refused.
pub const EXIT_REFUSED: u8 = 1;

/// The error of any command. `main` prints the message and exits with the code.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub code: u8,
    pub message: String,
}

impl Failure {
    /// Makes a failure for bad usage or input, with exit code 2.
    pub fn usage(message: impl Display) -> Self {
        Self { code: EXIT_USAGE, message: message.to_string() }
    }

    /// Makes a failure for a request that was understood and refused, with exit code 1.
    pub fn refused(message: impl Display) -> Self {
        Self { code: EXIT_REFUSED, message: message.to_string() }
    }

    /// Makes a failure for when mpictl itself fails or cannot reach its coordinator, with exit code
    /// 125.
    pub fn launcher(message: impl Display) -> Self {
        Self { code: EXIT_LAUNCHER, message: message.to_string() }
    }

    /// Gives a refusal the exit code 125, for a command that exits with a program's code. Programs use 1.
    pub fn apart_from_programs(self) -> Self {
        if self.code == EXIT_REFUSED { Self { code: EXIT_LAUNCHER, ..self } } else { self }
    }
}

impl From<DialError> for Failure {
    fn from(error: DialError) -> Self {
        match error {
            DialError::Unreachable { .. } => Self::launcher(error),
            DialError::Refused { .. } | DialError::NameTaken { .. } => Self::refused(error),
        }
    }
}

//! How a command fails: what the user reads, and the exit code that a script reads.

use std::fmt::Display;

use mpictl_common::transport::DialError;
use mpictl_common::verdict::{EXIT_LAUNCHER, EXIT_USAGE};

pub const EXIT_REFUSED: u8 = 1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub code: u8,
    pub message: String,
}

impl Failure {
    /// Bad usage or input.
    pub fn usage(message: impl Display) -> Self {
        Self { code: EXIT_USAGE, message: message.to_string() }
    }

    /// The request was understood, and the answer is no.
    pub fn refused(message: impl Display) -> Self {
        Self { code: EXIT_REFUSED, message: message.to_string() }
    }

    /// mpictl itself failed, or cannot reach its coordinator.
    pub fn launcher(message: impl Display) -> Self {
        Self { code: EXIT_LAUNCHER, message: message.to_string() }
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

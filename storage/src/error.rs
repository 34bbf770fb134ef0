//! The error that every storage returns.

use std::fmt::Display;
use std::io;

/// Says why a call failed. The message is only the cause, which the caller puts after the URI.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    kind: ErrorKind,
    cause: String,
}

/// The kinds of failure that callers tell apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    NotFound,
    AlreadyExists,
    /// The failure may pass, but the storage has retried for as long as it was allowed to.
    Temporary,
    Other,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self { kind, cause: cause.to_string() }
    }

    pub(crate) fn other(cause: impl Display) -> Self {
        Self::new(ErrorKind::Other, cause)
    }

    /// Makes the error for a result whose destination is taken.
    pub fn destination_exists() -> Self {
        let cause = "it already exists, and nothing is overwritten; remove it or choose another";
        Self::new(ErrorKind::AlreadyExists, cause)
    }

    pub(crate) fn result_changed() -> Self {
        let cause = "a job that did not finish made it, but it has changed since, so it stays";
        Self::new(ErrorKind::AlreadyExists, cause)
    }

    pub(crate) fn size_changed() -> Self {
        Self::other("it has changed since the job was submitted")
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::AlreadyExists => ErrorKind::AlreadyExists,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

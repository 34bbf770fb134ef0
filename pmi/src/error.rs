//! Why a rank's input, or a barrier's release, was refused. No message holds a stored value, since
//! MPI libraries publish stray heap contents.

use crate::limits::{MAX_STORE_BYTES, MAX_STORE_PAIRS};

/// What a rank did wrong on its PMI socket.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("the data is neither PMI-1 nor PMI-2; only an MPI library should write to PMI_FD")]
    NotPmi,
    #[error("the PMI command \"{0}\" is not supported")]
    Unsupported(String),
    #[error("the field \"{0}\" is missing from a PMI request")]
    MissingField(String),
    #[error("the field \"{0}\" of a PMI request is not a number in range")]
    BadNumber(&'static str),
    #[error("the commands of a PMI spawn request are miscounted or out of order")]
    SpawnOrder,
    #[error("{what} passed the limit of {limit} bytes")]
    TooLarge { what: &'static str, limit: usize },
}

impl ProtocolError {
    pub(crate) fn unsupported(command: &[u8]) -> Self {
        Self::Unsupported(command[..command.len().min(40)].escape_ascii().to_string())
    }
}

/// Refuses a `size` above `limit`.
pub(crate) fn within(what: &'static str, size: usize, limit: usize) -> Result<(), ProtocolError> {
    if size > limit { Err(ProtocolError::TooLarge { what, limit }) } else { Ok(()) }
}

/// Why a barrier's release was refused. A refused release changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReleaseError {
    #[error("a PMI barrier was released before every rank of this node had entered it")]
    NotInBarrier,
    #[error("the data of a PMI barrier is cut short")]
    Truncated,
    #[error(
        "the job's PMI keys and values passed the limit of {} MiB or {MAX_STORE_PAIRS} pairs",
        MAX_STORE_BYTES >> 20
    )]
    StoreFull,
}

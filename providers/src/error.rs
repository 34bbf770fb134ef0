//! How a provider's call fails.

use std::fmt::Display;

use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;

use crate::settings::SettingsError;

/// A message for the user. The variant decides the command's exit code.
#[derive(Debug, thiserror::Error)]
pub enum ProviderError {
    /// The user's options or settings are wrong, and nothing was started.
    #[error("{0}")]
    Usage(String),
    /// The request was understood, and the answer is no.
    #[error("{0}")]
    Refused(String),
    /// mpictl or the cluster failed. A run ends with this verdict.
    #[error("{}", .0.message)]
    Failed(Verdict),
}

impl ProviderError {
    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    /// Makes a failure whose verdict has the reason `internal`.
    pub fn internal(message: impl Display) -> Self {
        Self::Failed(verdict::internal(message.to_string()))
    }
}

impl From<Verdict> for ProviderError {
    fn from(verdict: Verdict) -> Self {
        Self::Failed(verdict)
    }
}

impl From<SettingsError> for ProviderError {
    fn from(error: SettingsError) -> Self {
        Self::usage(error)
    }
}

//! Jobs on Hadoop YARN. Each job is one application, whose master is this program.
//!
//! | Runs | Files |
//! |---|---|
//! | In `run`, on the edge node | `provider`, then `submission`, which uses `client` and `plan` |
//! | In later commands | `find`, with the `record` that `run` left |
//! | In the ApplicationMaster | `container::run_master` holds the coordinator. `master` asks for the containers that `gather` chooses. |
//! | In each other container | `container::run_worker` runs an agent |
//!
//! Hadoop's own classes make every call, through a Java `bridge` that makes no decisions.

mod agent_host;
mod bridge;
mod client;
mod config;
mod container;
mod exits;
mod find;
mod gather;
mod java;
mod master;
mod plan;
mod provider;
mod record;
mod report;
mod secret;
mod submission;

use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;

use self::config::Config;
pub use self::provider::YarnProvider;
use crate::ProviderError;

/// Why a call to YARN failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Something is wrong on this host or in the settings. The text gives the remedy.
    #[error("{0}")]
    Setup(String),
    #[error("the job can never fit: {0}")]
    NeverFits(String),
    /// Hadoop threw an exception. `class` is the simple name of its class.
    #[error("{message}")]
    Hadoop { class: String, message: String },
    #[error(
        "the Java bridge gave an answer that makes no sense; if yarn.bridge-jar is set, make it again"
    )]
    Garbled,
}

impl Error {
    pub fn is_unknown_application(&self) -> bool {
        self.is("ApplicationNotFoundException")
    }

    fn is(&self, exception: &str) -> bool {
        matches!(self, Self::Hadoop { class, .. } if class == exception)
    }
}

impl From<Error> for ProviderError {
    fn from(error: Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<Error> for Verdict {
    fn from(error: Error) -> Self {
        match error {
            Error::NeverFits(_) => verdict::unschedulable(error.to_string()),
            Error::Hadoop { message, .. } => verdict::internal(format!("YARN: {message}")),
            Error::Setup(_) | Error::Garbled => verdict::internal(error.to_string()),
        }
    }
}

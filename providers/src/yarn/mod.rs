//! Hadoop YARN. On the edge node, [`Yarn`] plans and submits an application whose master is this
//! program. There, [`Master`] gathers containers, and each of those runs an agent.
//!
//! Hadoop's own classes make every call, through a bridge that holds no policy.

pub(crate) mod agent_host;
mod bridge;
mod client;
mod config;
mod exits;
mod gather;
mod master;
mod plan;
mod report;
mod secret;
mod site;

use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;

pub use self::client::{Access, Application, Prepared, Yarn};
pub use self::config::{Config, KEYS};
pub use self::master::{Brief, Master, MasterSecret, WorkerSecret};
pub use self::plan::Plan;
pub use self::report::{ApplicationId, Report};
pub use self::secret::of_container;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setup(String),
    #[error("the job can never fit: {0}")]
    NeverFits(String),
    /// An exception, with the simple name of its class.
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

impl From<Error> for Verdict {
    fn from(error: Error) -> Self {
        match error {
            Error::NeverFits(_) => verdict::unschedulable(error.to_string()),
            Error::Hadoop { message, .. } => verdict::internal(format!("YARN: {message}")),
            Error::Setup(_) | Error::Garbled => verdict::internal(error.to_string()),
        }
    }
}

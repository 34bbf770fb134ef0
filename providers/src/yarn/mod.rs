//! Jobs on Hadoop YARN. Each job is one application, whose master is this program.
//!
//! | Runs | Files |
//! |---|---|
//! | In `run`, on the edge node | `provider`, then `submission`, which uses `client`, `application`, `plan` and `archives` |
//! | In later commands | `find` and `list`, with the `record` that `run` left |
//! | In the ApplicationMaster | `container::run_master` holds the coordinator. `allocator` asks for the containers that `gather` chooses, as long as `patience` allows. `succession` lets another master take over. |
//! | In each other container | `container::run_worker` runs an agent |
//!
//! Hadoop's own classes make every call, through a Java `bridge` that makes no decisions.

mod agent_host;
mod allocator;
mod application;
mod archives;
mod bridge;
mod client;
mod config;
mod container;
mod exits;
mod find;
mod gather;
mod java;
mod list;
mod master;
mod patience;
mod plan;
mod provider;
mod record;
mod report;
mod scheduler_page;
mod secret;
mod submission;
mod succession;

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
    /// The JVM has gone. The text says how.
    #[error("the Java bridge ended {0}; check yarn.classpath")]
    BridgeEnded(String),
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
    /// Turns an exception into an error. One whose remedy is known is an error of set-up.
    fn of_exception(class: String, text: &str) -> Self {
        let message = text.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or(&class);
        // Hadoop's XML parser ends its message with `[row,col,system-id]: [3,14,"file:PATH"]`.
        let place = || {
            let (_, place) = text.split_once("system-id]: [")?;
            Some((place.split(',').next()?, place.split('"').nth(1)?.trim_start_matches("file:")))
        };
        if let Some((line, file)) = place() {
            let cause = message.rsplit_once("Exception: ").map_or(message, |(_, cause)| cause);
            Self::Setup(format!(
                "{file}:{line}: {}; mend this file of Hadoop's settings",
                cause.trim_end_matches('.')
            ))
        } else if text.contains("getSubject is") {
            Self::Setup(format!(
                "this Hadoop cannot run on Java 23 or later ({message}); set JAVA_HOME to Java 8, 11, 17 or 21"
            ))
        } else if class == "NoTicket" {
            Self::Setup(format!(
                "the cluster uses Kerberos, and Java finds no valid ticket of {message}'s; run kinit, with \
                 KRB5CCNAME=FILE:... if `klist` shows another kind of cache"
            ))
        } else {
            Self::Hadoop { message: message.to_owned(), class }
        }
    }

    pub fn is_unknown_application(&self) -> bool {
        self.is("ApplicationNotFoundException")
    }

    /// Tells whether YARN has ended the master's attempt, as `yarn application -kill` does.
    fn is_dismissal(&self) -> bool {
        self.is("ApplicationAttemptNotFoundException")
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
            Error::Setup(_) | Error::BridgeEnded(_) | Error::Garbled => {
                verdict::internal(error.to_string())
            }
        }
    }
}

//! The ApplicationMaster's side: what it is told, and how it registers and finishes.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use mpictl_common::verdict;
use mpictl_proto::v1::{JobState, JobStatus, Verdict};
use serde::{Deserialize, Serialize};

use super::bridge::{Bridge, Raw};
use super::gather::{Granted, numbers_of};
use super::java::{Java, variable};
use super::plan::Plan;
use super::report::ApplicationId;
use super::{Error, report};
use crate::hosting::Hosting;

/// These three are the files in a container's directory.
pub(super) const BINARY: &str = "mpictl";
pub(super) const JAR: &str = "bridge.jar";
pub(super) const BRIEF: &str = "brief.json";

/// What a client stages for its master. It holds no secret.
#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub(super) plan: Plan,
    pub hosting: Hosting,
    pub detached: bool,
    pub(super) binary: String,
    pub(super) staging: String,
    pub(super) result: String,
    /// The scheduler knows a NodeManager as `HOST:PORT`.
    pub(super) ports_in_names: bool,
    pub application: ApplicationId,
    pub(super) gather_timeout: Duration,
    /// The URIs of the archives that NodeManagers unpack, by the index of each input.
    pub(super) archives: BTreeMap<u32, String>,
    /// Whether another master may take the job over. An older client does not say.
    #[serde(default)]
    pub(super) has_successors: bool,
}

/// A single-use join token, and what the agent is to offer.
#[derive(Serialize, Deserialize)]
pub struct WorkerSecret {
    pub token: String,
    pub node: String,
    pub host: String,
    pub cores: u32,
    pub memory_bytes: u64,
    pub gpus: u32,
    pub attributes: BTreeMap<String, String>,
    /// The inputs that the NodeManager has unpacked, each under its [`archive_link`].
    pub archives: Vec<u32>,
    /// The URI of the file in which another master will give its address.
    pub address_file: Option<String>,
}

/// The ApplicationMaster's connection to YARN.
pub struct Master {
    pub(super) bridge: Bridge,
    pub brief: Brief,
    /// The name by which YARN knows this host.
    pub host: String,
    /// YARN's count of the application's masters, from 1.
    pub attempt: u32,
}

/// Returns a container's command. It holds no text of the user's, since YARN passes it through two
/// shells. glibc's arenas are limited, since they count as virtual memory.
pub(super) fn command(role: &str) -> String {
    format!(
        "MALLOC_ARENA_MAX=2 TMPDIR=$PWD exec ./{BINARY} {role} 1><LOG_DIR>/stdout 2><LOG_DIR>/stderr"
    )
}

/// Returns the name by which a container reaches an unpacked input. `Storage.java` knows its start.
pub(super) fn archive_link(index: u32) -> String {
    format!("archive-{index}")
}

pub(super) fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

impl Master {
    /// Reads the brief, and starts the bridge.
    pub fn start() -> Result<Self, Error> {
        let unread =
            |cause: &dyn std::fmt::Display| Error::Setup(format!("cannot read {BRIEF}: {cause}"));
        let brief = std::fs::read(BRIEF).map_err(|error| unread(&error))?;
        let brief = serde_json::from_slice(&brief).map_err(|error| unread(&error))?;
        let bridge = Bridge::start(&Java::of_container(), Path::new(JAR), true)?;
        let attempt = numbers_of(&variable("CONTAINER_ID").unwrap_or_default())
            .map_or(1, |(attempt, _)| attempt);
        Ok(Self { bridge, brief, host: variable("NM_HOST").unwrap_or_default(), attempt })
    }

    /// Registers with the ResourceManager, and returns the containers that earlier masters have left. Fails if the
    /// job must not run. `has_state` says that an earlier master has left its state. Call [`Self::finish`] in either case.
    pub async fn register(
        &self,
        port: u16,
        tracking_url: &str,
        has_state: bool,
    ) -> Result<Vec<Granted>, Verdict> {
        let rows = self.bridge.call("master.register", &[&self.host, &port, &tracking_url]).await?;
        let mut rows = rows.into_iter();
        let mut largest = rows.next().ok_or(Error::Garbled)?;
        if self.attempt == 1 {
            // A queue's own maximum is known only now.
            self.brief.plan.check_size(largest.parse()?, largest.parse()?)?;
        } else if has_state {
            self.leave_address(port).await?;
        } else {
            // YARN starts a master again after some losses, whatever the limit on attempts.
            let lost = verdict::internal(
                "the ApplicationMaster was lost, and had saved nothing for another; run the job again",
            );
            return Err(Verdict { reason: mpictl_proto::v1::Reason::NodeLost.into(), ..lost });
        }
        Ok(rows.map(|mut row| Granted::read(row.text(), row)).collect::<Result<_, _>>()?)
    }

    /// Saves `result` for `status` and `logs`, removes the staged files, and ends the application.
    /// The files go first, since tokens end with the application.
    pub async fn finish(&self, status: &JobStatus, result: Option<&[u8]>) -> Result<(), Error> {
        if let Some(result) = result {
            let written = self.bridge.call("fs.write", &[&self.brief.result, &Raw(result)]).await;
            if let Err(error) = written {
                tracing::warn!(%error, "cannot keep the job's result");
            }
        }
        if let Err(error) = self.bridge.call("fs.delete", &[&self.brief.staging]).await {
            tracing::warn!(%error, "cannot remove the staging directory");
        }
        let state = match status.state() {
            JobState::Finished => "SUCCEEDED",
            JobState::Killed => "KILLED",
            _ => "FAILED",
        };
        self.bridge.call("master.finish", &[&state, &report::diagnostics(status)]).await.map(drop)
    }
}

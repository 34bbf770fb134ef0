//! What the user's later commands need to know of a job on YARN. Each job has a private directory,
//! `APPLICATION.JOB`, under `~/.local/state/mpictl/yarn`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::state_dir::write_private;
use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use mpictl_proto::v1::Remains;
use mpictl_providers::yarn::{Access, ApplicationId};
use prost::Message;

use crate::failure::Failure;
use crate::profile::{self, user_directory};

/// The certificate is of no use after this long.
const KEPT: Duration = Duration::from_secs(30 * 86_400);

const PROFILE: &str = "profile.toml";
const ACCESS: &str = "hadoop.json";
/// A `Remains`. Once it is there, the profile is not.
const ENDED: &str = "ended";

#[derive(Clone)]
pub struct Record {
    pub application: ApplicationId,
    pub job: JobId,
    dir: PathBuf,
}

impl Record {
    pub fn create(
        application: ApplicationId,
        job: JobId,
        credentials: &Credentials,
        access: &Access,
    ) -> Result<Self, Failure> {
        let dir = root()
            .ok_or_else(|| Failure::launcher("HOME is not set"))?
            .join(format!("{application}.{job}"));
        credentials.save(&dir.join(PROFILE)).map_err(Failure::launcher)?;
        let access = serde_json::to_vec(access).map_err(Failure::launcher)?;
        write_private(&dir.join(ACCESS), &access)
            .map_err(|error| Failure::launcher(format!("cannot write in {dir:?}: {error}")))?;
        Ok(Self { application, job, dir })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let entries =
            root().and_then(|root| fs::read_dir(root).ok()).into_iter().flatten().flatten();
        entries.filter_map(|entry| {
            let name = entry.file_name();
            let (application, job) = name.to_str()?.split_once('.')?;
            Some(Self {
                application: application.parse().ok()?,
                job: job.parse().ok()?,
                dir: entry.path(),
            })
        })
    }

    pub fn expire_old() {
        let is_old = |record: &Self| {
            let modified = record.dir.metadata().and_then(|found| found.modified());
            modified.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > KEPT))
        };
        Self::all().filter(is_old).for_each(|record| drop(fs::remove_dir_all(record.dir)));
    }

    /// The way to its master, unless the job is known to have ended.
    pub fn route(&self) -> Option<Route> {
        profile::route(&self.dir.join(PROFILE)).ok()
    }

    pub fn access(&self) -> Option<Access> {
        serde_json::from_slice(&fs::read(self.dir.join(ACCESS)).ok()?)
            .ok()
            .filter(Access::is_usable)
    }

    pub fn remains(&self) -> Option<Remains> {
        Remains::decode(&fs::read(self.dir.join(ENDED)).ok()?[..]).ok()
    }

    /// This only saves asking YARN again, so it may fail.
    pub fn keep(&self, remains: &Remains) {
        if write_private(&self.dir.join(ENDED), &remains.encode_to_vec()).is_ok() {
            let _ = fs::remove_file(self.dir.join(PROFILE));
        }
    }
}

fn root() -> Option<PathBuf> {
    Some(user_directory("XDG_STATE_HOME", ".local/state")?.join("yarn"))
}

//! What the user's later commands need to know of a job on YARN. Each job has a private directory,
//! `APPLICATION.JOB`, under `~/.local/state/mpictl/yarn`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mpictl_common::ids::JobId;
use mpictl_common::state_dir::write_private;
use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use mpictl_proto::v1::{JobStatus, Remains};
use prost::Message;

use super::application::Application;
use super::client::BridgeSetup;
use super::report::ApplicationId;
use crate::{ProviderError, Runtime};

/// A record is removed after this long, when its certificate has expired.
pub const RECORD_LIFE: Duration = Duration::from_secs(30 * 86_400);

/// Holds the certificate for the job's master.
const PROFILE_FILE: &str = "profile.toml";
/// Holds a [`BridgeSetup`].
const SETUP_FILE: &str = "hadoop.json";
/// Holds a [`JobStatus`] that says what the job is.
const DESCRIPTION_FILE: &str = "description";
/// Exists once YARN has been found not to know the job.
const UNLISTED_FILE: &str = "unlisted";
/// Holds the [`Remains`] of an ended job. The profile is removed once this is written.
const ENDED_FILE: &str = "ended";

/// One job's directory.
#[derive(Clone)]
pub struct JobRecord {
    pub application: ApplicationId,
    pub job: JobId,
    dir: PathBuf,
}

impl JobRecord {
    pub fn create(
        application: &Application,
        job: JobId,
        description: &JobStatus,
        credentials: &Credentials,
        runtime: &dyn Runtime,
    ) -> Result<Self, ProviderError> {
        let root = root(runtime).ok_or_else(|| ProviderError::internal("HOME is not set"))?;
        let dir = root.join(format!("{}.{job}", application.id));
        credentials.save(&dir.join(PROFILE_FILE)).map_err(ProviderError::internal)?;
        let setup = serde_json::to_vec(application.bridge_setup());
        write_private(&dir.join(SETUP_FILE), &setup.map_err(ProviderError::internal)?)
            .and_then(|()| write_private(&dir.join(DESCRIPTION_FILE), &description.encode_to_vec()))
            .map_err(|error| {
                ProviderError::internal(format!("cannot write in {dir:?}: {error}"))
            })?;
        Ok(Self { application: application.id.clone(), job, dir })
    }

    /// Lists the user's records.
    pub fn all(runtime: &dyn Runtime) -> impl Iterator<Item = Self> + use<> {
        let entries = root(runtime).and_then(|root| fs::read_dir(root).ok());
        entries.into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name();
            let (application, job) = name.to_str()?.split_once('.')?;
            Some(Self {
                application: application.parse().ok()?,
                job: job.parse().ok()?,
                dir: entry.path(),
            })
        })
    }

    /// Removes the records that are older than [`RECORD_LIFE`] at the time `now`.
    pub fn expire_old(runtime: &dyn Runtime, now: SystemTime) {
        for record in Self::all(runtime) {
            let modified = record.dir.metadata().and_then(|found| found.modified());
            if modified.is_ok_and(|at| now.duration_since(at).is_ok_and(|age| age > RECORD_LIFE)) {
                let _ = fs::remove_dir_all(record.dir);
            }
        }
    }

    /// Returns the route to the job's master, unless the job is known to have ended.
    pub fn route(&self) -> Option<Route> {
        Some(Route::Tls(Arc::new(Credentials::load(&self.dir.join(PROFILE_FILE)).ok()?)))
    }

    /// Returns how to reach the Hadoop that the job was submitted to.
    pub fn bridge_setup(&self) -> Option<BridgeSetup> {
        let saved = fs::read(self.dir.join(SETUP_FILE)).ok()?;
        serde_json::from_slice(&saved).ok()
    }

    pub fn description(&self) -> Option<JobStatus> {
        JobStatus::decode(&fs::read(self.dir.join(DESCRIPTION_FILE)).ok()?[..]).ok()
    }

    /// Tells whether YARN may have news of the job for a listing.
    pub fn may_be_live(&self) -> bool {
        !self.has_ended() && !self.dir.join(UNLISTED_FILE).exists()
    }

    pub fn has_ended(&self) -> bool {
        self.dir.join(ENDED_FILE).exists()
            || self.description().is_some_and(|it| it.verdict.is_some())
    }

    /// Records the end that a listing has shown. What the job left is fetched only when it is asked for.
    pub fn note_end(&self, status: &JobStatus) {
        let _ = write_private(&self.dir.join(DESCRIPTION_FILE), &status.encode_to_vec());
    }

    /// Records that YARN's listing lacks the job. The certificate stays, in case YARN is wrong.
    pub fn note_unlisted(&self) {
        let _ = write_private(&self.dir.join(UNLISTED_FILE), &[]);
    }

    /// Returns what [`Self::save_remains`] saved.
    pub fn remains(&self) -> Option<Remains> {
        Remains::decode(&fs::read(self.dir.join(ENDED_FILE)).ok()?[..]).ok()
    }

    /// Records the job's end. A failure is ignored, since YARN can be asked again.
    pub fn save_remains(&self, remains: &Remains) {
        if write_private(&self.dir.join(ENDED_FILE), &remains.encode_to_vec()).is_ok() {
            let _ = fs::remove_file(self.dir.join(PROFILE_FILE));
        }
    }
}

fn root(runtime: &dyn Runtime) -> Option<PathBuf> {
    Some(runtime.state_dir()?.join("yarn"))
}

//! What the user's later commands need to know of a job on Kubernetes. Each job has a private directory
//! under `~/.local/state/mpictl/kubernetes`, which has the Job's name.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::state_dir::write_private;
use mpictl_proto::v1::{JobStatus, Remains};
use prost::Message;

use super::cluster::Cluster;
use super::manifests::JobName;
use crate::{ProviderError, Runtime};

/// The record of an ended job is removed after this long.
const RECORD_LIFE: Duration = Duration::from_secs(30 * 86_400);

/// Holds a [`Cluster`].
const CLUSTER_FILE: &str = "cluster.json";
/// Holds a [`JobStatus`] that says what the job is.
const DESCRIPTION_FILE: &str = "description";
/// Holds the [`Remains`] of an ended job.
const ENDED_FILE: &str = "ended";

/// One job's directory.
#[derive(Clone)]
pub struct JobRecord {
    pub name: JobName,
    dir: PathBuf,
}

impl JobRecord {
    /// Writes a new record, and removes those that have expired.
    pub fn create(
        name: JobName,
        cluster: &Cluster,
        description: &JobStatus,
        runtime: &dyn Runtime,
    ) -> Result<Self, ProviderError> {
        for old in Self::all(runtime) {
            let ended_at = old.dir.join(ENDED_FILE).metadata().and_then(|file| file.modified());
            if ended_at.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > RECORD_LIFE)) {
                let _ = fs::remove_dir_all(old.dir);
            }
        }
        let root = root(runtime).ok_or_else(|| ProviderError::internal("HOME is not set"))?;
        let dir = root.join(name.to_string());
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            write_private(&dir.join(DESCRIPTION_FILE), &description.encode_to_vec())?;
            write_private(&dir.join(CLUSTER_FILE), &serde_json::to_vec(cluster)?)
        };
        write().map_err(|error| {
            ProviderError::internal(format!("cannot write in {dir:?}: {error}"))
        })?;
        Ok(Self { name, dir })
    }

    pub fn find(name: JobName, runtime: &dyn Runtime) -> Option<Self> {
        let dir = root(runtime)?.join(name.to_string());
        dir.join(CLUSTER_FILE).exists().then_some(Self { name, dir })
    }

    /// Lists the user's records.
    pub fn all(runtime: &dyn Runtime) -> Vec<Self> {
        let entries = root(runtime).and_then(|root| fs::read_dir(root).ok());
        let names = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|it| JobName::parse(it.file_name().to_str()?));
        names.filter_map(|name| Self::find(name, runtime)).collect()
    }

    pub fn cluster(&self) -> Option<Cluster> {
        serde_json::from_slice(&fs::read(self.dir.join(CLUSTER_FILE)).ok()?).ok()
    }

    pub fn description(&self) -> Option<JobStatus> {
        JobStatus::decode(&fs::read(self.dir.join(DESCRIPTION_FILE)).ok()?[..]).ok()
    }

    /// Returns what [`Self::save_remains`] saved.
    pub fn remains(&self) -> Option<Remains> {
        Remains::decode(&fs::read(self.dir.join(ENDED_FILE)).ok()?[..]).ok()
    }

    /// Records the job's end, and makes its last status the description, which a list reads. A failure is
    /// ignored, since the cluster can be asked again.
    pub fn save_remains(&self, remains: &Remains) {
        let summary =
            JobStatus { shares: Vec::new(), ..remains.status.clone().unwrap_or_default() };
        let _ =
            write_private(&self.dir.join(ENDED_FILE), &remains.encode_to_vec()).and_then(|()| {
                write_private(&self.dir.join(DESCRIPTION_FILE), &summary.encode_to_vec())
            });
    }
}

fn root(runtime: &dyn Runtime) -> Option<PathBuf> {
    Some(runtime.state_dir()?.join("kubernetes"))
}

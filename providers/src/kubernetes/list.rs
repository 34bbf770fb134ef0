//! Lists the user's jobs on Kubernetes, from this account's records and from the user's namespace.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use mpictl_common::ids::JobId;
use tokio::sync::{Mutex, OnceCell};

use super::api::{Api, Kind};
use super::cluster::Cluster;
use super::find::{Job, KubernetesJob, has_finished, note};
use super::manifests::{ALL_JOBS, JobName, USER_NOTE};
use super::record::JobRecord;
use crate::remote::in_time;
use crate::{ProviderError, RemoteJob, RemoteJobs, Runtime};

/// How the error starts when the time is over.
const SILENCE: &str = "Kubernetes gave no answer";
/// How long the cluster has to answer for all jobs. The user may have wanted only their other jobs.
const LIST_TIMEOUT: Duration = Duration::from_secs(20);
/// How many jobs are asked about at once.
const MAX_CALLS: usize = 16;

type Known = BTreeMap<JobId, Arc<KubernetesJob>>;

pub struct KubernetesJobs {
    /// The cluster of the settings, if the user is known to run jobs there.
    cluster: Option<Cluster>,
    connection: OnceCell<(Api, Cluster)>,
    /// The jobs stay from one listing of `status --watch` to the next, so that each is enrolled with once.
    known: Mutex<Known>,
    has_failed: AtomicBool,
    runtime: Arc<dyn Runtime>,
}

impl KubernetesJobs {
    pub fn new(cluster: Option<Cluster>, runtime: &Arc<dyn Runtime>) -> Self {
        let (connection, known, has_failed) = Default::default();
        Self { cluster, connection, known, has_failed, runtime: runtime.clone() }
    }

    async fn connected(&self) -> Result<Option<&(Api, Cluster)>, ProviderError> {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        self.connection.get_or_try_init(|| cluster.open()).await.map(Some)
    }

    /// Adds the user's live Jobs in the namespace, and the newest `ended_limit` of the others.
    async fn add_listed(&self, known: &mut Known, ended_limit: usize) -> Result<(), ProviderError> {
        let Some(connection) = self.connected().await? else { return Ok(()) };
        let (mut jobs, user) =
            (connection.0.list::<Job>(Kind::Job, ALL_JOBS).await?.items, self.runtime.user()?);
        jobs.retain(|job| note(job, USER_NOTE) == user.as_str());
        jobs.sort_by_key(|job| Reverse(job.metadata.creation_timestamp.clone()));
        let (ended, live): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| has_finished(job));
        let listed = live.into_iter().chain(ended.into_iter().take(ended_limit));
        for name in listed.filter_map(|job| JobName::parse(job.metadata.name.as_deref()?)) {
            self.job(known, name).connect_by(connection);
        }
        Ok(())
    }

    fn job<'a>(&self, known: &'a mut Known, name: JobName) -> &'a Arc<KubernetesJob> {
        known.entry(name.0).or_insert_with(|| Arc::new(KubernetesJob::new(name, &self.runtime)))
    }
}

#[async_trait]
impl RemoteJobs for KubernetesJobs {
    async fn list(
        &self,
        ended_limit: usize,
        is_wanted: bool,
    ) -> (Vec<Arc<dyn RemoteJob>>, Option<ProviderError>) {
        let mut known = self.known.lock().await;
        for record in JobRecord::all(&*self.runtime) {
            self.job(&mut known, record.name);
        }
        let ask = async {
            let listed =
                if is_wanted { self.add_listed(&mut known, ended_limit).await } else { Ok(()) };
            let refreshes: Vec<_> = known.values().map(|job| job.refresh()).collect();
            let refreshed: Vec<_> =
                stream::iter(refreshes).buffer_unordered(MAX_CALLS).collect().await;
            refreshed.into_iter().fold(listed, Result::and)
        };
        let failure = in_time(SILENCE, LIST_TIMEOUT, ask)
            .await
            .err()
            .filter(|_| !self.has_failed.swap(true, Ordering::Relaxed));
        let (mut ended, live): (Vec<_>, Vec<_>) =
            known.values().cloned().partition(|job| job.has_ended());
        ended.sort_by_cached_key(|job| {
            Reverse(job.summary().map(|it| it.ended_at_ms.unwrap_or(it.submitted_at_ms)))
        });
        let listed = live.into_iter().chain(ended.into_iter().take(ended_limit));
        (listed.map(|job| job as Arc<dyn RemoteJob>).collect(), failure)
    }

    async fn search(&self, job: JobId) -> Result<Option<Arc<dyn RemoteJob>>, ProviderError> {
        let Some(connection) = self.connected().await? else { return Ok(None) };
        let name = JobName(job);
        let ask = async { Ok(connection.0.get::<Job>(Kind::Job, &name.to_string()).await?) };
        Ok(in_time(SILENCE, LIST_TIMEOUT, ask).await?.map(|_| {
            let found = KubernetesJob::new(name, &self.runtime);
            found.connect_by(connection);
            Arc::new(found) as Arc<dyn RemoteJob>
        }))
    }
}

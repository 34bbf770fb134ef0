//! Lists the user's jobs on YARN, from this account's records and from the ResourceManager.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::ids::JobId;
use tokio::sync::OnceCell;

use super::client::YarnClient;
use super::find::YarnJob;
use super::provider::reconnect;
use super::record::JobRecord;
use super::report::Report;
use crate::remote::in_time;
use crate::{ProviderError, RemoteJob, RemoteJobs, Runtime};

/// How the error starts when the time is over.
const SILENCE: &str = "YARN gave no list of jobs";
/// How long YARN has to list the applications. The user may have wanted only their other jobs.
const LIST_TIMEOUT: Duration = Duration::from_secs(20);
/// The same when the user has named a job that only YARN can know. A busy host is slow to start Java.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(120);

pub struct YarnJobs {
    /// This host has a Hadoop of its own, besides any that a record names.
    is_installed: bool,
    /// One JVM serves every listing of `status --watch`. It is `None` if none could be started.
    yarn: OnceCell<Option<YarnClient>>,
    has_failed: AtomicBool,
    runtime: Arc<dyn Runtime>,
}

impl YarnJobs {
    pub fn new(is_installed: bool, runtime: &Arc<dyn Runtime>) -> Self {
        Self {
            is_installed,
            yarn: OnceCell::new(),
            has_failed: false.into(),
            runtime: runtime.clone(),
        }
    }

    /// Connects to the Hadoop that `record`'s job was submitted to, or else to the one of the settings.
    async fn connect(&self, record: Option<&JobRecord>) -> Result<&YarnClient, ProviderError> {
        let mut failure = ProviderError::internal("YARN cannot be asked");
        let open =
            async || reconnect(record, &*self.runtime).await.map_err(|error| failure = error).ok();
        self.yarn.get_or_init(open).await.as_ref().ok_or(failure)
    }

    /// Moves each job that YARN reports, and whose record does not hold its end, from `records` to `jobs`.
    async fn add_reported(
        &self,
        records: &mut HashMap<String, JobRecord>,
        jobs: &mut Vec<YarnJob>,
        ended_limit: usize,
    ) -> Result<(), ProviderError> {
        let newest = records
            .values()
            .filter(|it| it.may_be_live())
            .max_by_key(|it| it.application.to_string());
        let yarn = self.connect(newest).await?;
        let mut reports = yarn.reports().await?;
        reports.sort_by_key(|report| Reverse(report.ended_at_ms().unwrap_or(u64::MAX)));
        let live = reports.iter().filter(|report| !report.has_ended()).count();
        for (index, report) in reports.iter().enumerate() {
            let id = report.id.to_string();
            let record = records.get(&id);
            if record.map_or(index < live + ended_limit, |record| !record.has_ended()) {
                let job = YarnJob::new(report.id.clone(), record.cloned(), &self.runtime);
                job.hear(yarn.application(report.id.clone()), report).await;
                records.remove(&id);
                jobs.push(job);
            }
        }
        let unlisted = records.values().filter(|it| it.may_be_live() && yarn.is_cluster_of(it));
        unlisted.for_each(JobRecord::note_unlisted);
        Ok(())
    }
}

#[async_trait]
impl RemoteJobs for YarnJobs {
    async fn list(
        &self,
        ended_limit: usize,
        is_wanted: bool,
    ) -> (Vec<Arc<dyn RemoteJob>>, Option<ProviderError>) {
        let records = JobRecord::all(&*self.runtime).map(|it| (it.application.to_string(), it));
        let (mut records, mut jobs, mut failure): (HashMap<_, _>, _, _) =
            (records.collect(), Vec::new(), None);
        if (is_wanted && self.is_installed) || records.values().any(JobRecord::may_be_live) {
            let asked = in_time(
                SILENCE,
                LIST_TIMEOUT,
                self.add_reported(&mut records, &mut jobs, ended_limit),
            )
            .await;
            failure = asked.err().filter(|_| !self.has_failed.swap(true, Ordering::Relaxed));
        }
        jobs.extend(
            records
                .into_values()
                .map(|it| YarnJob::new(it.application.clone(), Some(it), &self.runtime)),
        );
        let ended_at = |job: &YarnJob| {
            let status = job.summary().filter(|it| it.verdict.is_some())?;
            Some(status.ended_at_ms.unwrap_or(status.submitted_at_ms))
        };
        let (mut ended, live): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| ended_at(job).is_some());
        ended.sort_by_cached_key(|job| Reverse(ended_at(job)));
        let listed = live.into_iter().chain(ended.into_iter().take(ended_limit));
        (listed.map(|job| Arc::new(job) as Arc<dyn RemoteJob>).collect(), failure)
    }

    async fn search(&self, job: JobId) -> Result<Option<Arc<dyn RemoteJob>>, ProviderError> {
        if !self.is_installed {
            return Ok(None);
        }
        let ask = async {
            let yarn = self.connect(None).await?;
            Ok((yarn, yarn.reports().await?))
        };
        let (yarn, reports) = in_time(SILENCE, SEARCH_TIMEOUT, ask).await?;
        let is_it = |report: &&Report| {
            report.id.job_id() == job || report.status(None).id == job.to_string()
        };
        let Some(report) = reports.iter().find(is_it) else { return Ok(None) };
        let found = YarnJob::new(report.id.clone(), None, &self.runtime);
        found.connect_by(yarn.application(report.id.clone()));
        Ok(Some(Arc::new(found)))
    }
}

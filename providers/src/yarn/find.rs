//! Finds a job on YARN by its own id or its application's. The job's master answers for it while
//! that lives. Afterwards, answers come from what the master left with YARN.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_proto::v1::{JobStatus, Remains};
use prost::Message;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::Error;
use super::client::{Application, YarnClient};
use super::provider::YarnDeployer;
use super::record::JobRecord;
use super::report::{ApplicationId, Report};
use crate::{ProviderError, RemoteJob, Runtime};

const POLL: Duration = Duration::from_millis(250);
/// How long YARN is given to learn that a master has ended. A NodeManager reports that at its next
/// heartbeat.
const END_REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// A job that was submitted to YARN by an earlier command.
pub struct YarnJob {
    id: ApplicationId,
    /// There is none if the job was submitted under another home directory.
    record: Option<JobRecord>,
    /// This starts a JVM, so it is filled only when YARN must be asked.
    application: OnceCell<Application>,
    runtime: Arc<dyn Runtime>,
}

impl YarnJob {
    /// Looks `text` up in the user's records. An application id needs no record.
    pub fn find(text: &str, runtime: &Arc<dyn Runtime>) -> Option<Self> {
        let (application, job) = (text.parse::<ApplicationId>().ok(), text.parse::<JobId>().ok());
        let record = JobRecord::all(&**runtime).find(|record| {
            Some(record.job) == job || Some(&record.application) == application.as_ref()
        });
        let id = record.as_ref().map(|record| record.application.clone()).or(application)?;
        Some(Self { id, record, application: OnceCell::new(), runtime: runtime.clone() })
    }

    /// Gets what the ended job left from YARN, and saves it in the record. Returns `None` if the
    /// application is still live.
    async fn fetch_remains(&self) -> Result<Option<Remains>, ProviderError> {
        let application = self.application().await?;
        let wait = if self.record.is_some() { END_REPORT_TIMEOUT } else { Duration::ZERO };
        let deadline = Instant::now() + wait;
        let status: JobStatus = loop {
            match self.report().await? {
                Report::Ended(status) => break *status,
                _ if Instant::now() >= deadline => return Ok(None),
                _ => sleep(POLL).await,
            }
        };
        let left = application.result().await?.and_then(|bytes| Remains::decode(&bytes[..]).ok());
        let remains = left.unwrap_or(Remains { status: Some(status), logs: Vec::new() });
        // A master that was killed has left its files.
        let _ = application.unstage().await;
        if let Some(record) = &self.record {
            record.save_remains(&remains);
        }
        Ok(Some(remains))
    }

    async fn report(&self) -> Result<Report, ProviderError> {
        let explain = |error: Error| match error.is_unknown_application() {
            true => ProviderError::Refused(format!("YARN knows no {}", self.id)),
            false => error.into(),
        };
        self.application().await?.first_report().await.map_err(explain)
    }

    /// Connects to the Hadoop that the job was submitted to, or else to the one of the settings.
    async fn application(&self) -> Result<&Application, ProviderError> {
        let open = async || {
            let yarn = match self.record.as_ref().and_then(JobRecord::bridge_setup) {
                Some(setup) => YarnClient::open(setup).await?,
                None => {
                    YarnDeployer::read(&self.runtime.settings()?)?.connect(&*self.runtime).await?
                }
            };
            Ok(yarn.application(self.id.clone()))
        };
        self.application.get_or_try_init(open).await
    }
}

#[async_trait]
impl RemoteJob for YarnJob {
    fn live_route(&self) -> Result<(Route, JobId), ProviderError> {
        let route = self.record.as_ref().and_then(|record| Some((record.route()?, record.job)));
        route.ok_or_else(|| {
            ProviderError::Refused(format!(
                "{} is live, and this account holds no certificate for it: only `wait` and `kill` work from here",
                self.id
            ))
        })
    }

    async fn ended_route(&self) -> Result<Option<(Route, JobId)>, ProviderError> {
        let remains = match self.record.as_ref().and_then(JobRecord::remains) {
            Some(saved) => Some(saved),
            None => self.fetch_remains().await?,
        };
        let Some(remains) = remains else { return Ok(None) };
        let reported = remains.status.as_ref().and_then(|status| status.id.parse().ok());
        let recorded = self.record.as_ref().map(|record| record.job);
        let job = recorded.or(reported).unwrap_or(JobId::from_bits(0));
        Ok(Some((self.runtime.recall_job(job, remains).await?, job)))
    }

    fn is_foreign(&self) -> bool {
        self.record.is_none()
    }

    async fn wait_for_end(&self) -> Result<(), ProviderError> {
        while !matches!(self.report().await?, Report::Ended(_)) {
            sleep(POLL * 4).await;
        }
        Ok(())
    }

    async fn kill(&self) -> Result<(), ProviderError> {
        // This refuses an application that is unknown or is not mpictl's.
        self.report().await?;
        let application = self.application().await?;
        application.kill("`mpictl kill` could not reach the ApplicationMaster").await?;
        self.ended_route().await.map(drop)
    }

    fn lacks_logs(&self) -> bool {
        let remains = self.record.as_ref().and_then(JobRecord::remains);
        remains.is_some_and(|remains| remains.logs.is_empty())
    }

    fn log_hint(&self) -> String {
        format!("`yarn logs -applicationId {}` has what YARN kept", self.id)
    }

    fn coordinator_title(&self) -> &'static str {
        "ApplicationMaster"
    }
}

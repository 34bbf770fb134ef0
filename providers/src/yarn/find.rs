//! Finds a job on YARN by its own id or its application's. The job's master answers for it while
//! that lives. Afterwards, answers come from what the master left with YARN.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_common::trust::{JoinToken, Key, enrol};
use mpictl_proto::v1::jobs_client::JobsClient;
use mpictl_proto::v1::{self as pb, JobStatus, Remains};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

use super::Error;
use super::application::Application;
use super::provider::reconnect;
use super::record::JobRecord;
use super::report::{ApplicationId, Report};
use crate::{ProviderError, RemoteJob, Runtime};

const POLL: Duration = Duration::from_millis(250);
/// How long YARN is given to learn that a master has ended. A NodeManager reports that at its next
/// heartbeat.
const END_REPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it may take to get a certificate for a job of another home directory.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(30);

/// A job that was submitted to YARN by an earlier command.
pub struct YarnJob {
    id: ApplicationId,
    /// There is none if the job was submitted under another home directory.
    record: Option<JobRecord>,
    /// The route to the master of such a job, once it has been adopted.
    adopted: OnceLock<Route>,
    /// The route that the record gave. All callers share it, so that all follow the job to a new master.
    recorded: OnceLock<Route>,
    /// This starts a JVM, so it is filled only when YARN must be asked.
    application: OnceCell<Application>,
    /// The latest that is known of the job, other than from its master.
    known: Mutex<JobStatus>,
    /// YARN has reported the job's state.
    is_reported: AtomicBool,
    /// Whether the ended job has left output, once that is known.
    has_logs: OnceLock<bool>,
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
        Some(Self::new(id, record, runtime))
    }

    pub fn new(id: ApplicationId, record: Option<JobRecord>, runtime: &Arc<dyn Runtime>) -> Self {
        let described = record.as_ref().and_then(JobRecord::description);
        let application = described.as_ref().and_then(|it| it.application.clone());
        let application =
            application.or(Some(pb::Application { id: id.to_string(), ..Default::default() }));
        let ended = record.as_ref().and_then(|record| record.remains()?.status);
        let job = record.as_ref().map_or(id.job_id(), |record| record.job);
        let known = JobStatus {
            id: job.to_string(),
            application,
            ..ended.or(described).unwrap_or_default()
        };
        let (adopted, recorded, application, is_reported, has_logs) = Default::default();
        Self {
            id,
            record,
            adopted,
            recorded,
            application,
            known: known.into(),
            is_reported,
            has_logs,
            runtime: runtime.clone(),
        }
    }

    /// Has the job use a connection that is open already.
    pub fn connect_by(&self, application: Application) {
        let _ = self.application.set(application);
    }

    /// Takes in a report that a listing has brought, and the connection that it came by.
    pub async fn hear(&self, application: Application, report: &Report) {
        self.connect_by(application.clone());
        let status = self.update(&application, report).await;
        if let Some(record) = self.record.as_ref().filter(|_| report.has_ended()) {
            record.note_end(&status);
        }
    }

    /// Makes the job's status from YARN's report and the job's description, and remembers it.
    async fn update(&self, application: &Application, report: &Report) -> JobStatus {
        let described = match self.record.as_ref().and_then(JobRecord::description) {
            Some(own) => Some(own),
            // The report alone says less, but nothing that is wrong.
            None => application.description().await.unwrap_or_default(),
        };
        let mut status = report.status(described);
        if let Some(record) = &self.record {
            status.id = record.job.to_string();
        }
        self.known().clone_from(&status);
        self.is_reported.store(true, Ordering::Relaxed);
        status
    }

    /// Enrols with the master by the token in the staging directory, once the master has its job.
    async fn enrol(&self) -> Option<Route> {
        let (application, report) = (self.connected().await.ok()?, self.report().await.ok()?);
        let status = self.update(application, &report).await;
        // The token has the first master's address.
        let (address, token) = (report.master_address()?, application.token().await.ok()??);
        let token = JoinToken::new(address, token.pin(), *token.secret());
        let credentials = enrol(&token, &Key::generate().ok()?, None).await.ok()?;
        let route = Route::Tls(Arc::new(credentials.clone()));
        let mut jobs = JobsClient::new(route.connect().await.ok()?.transport);
        jobs.watch(pb::WatchRequest { job: status.id.clone() }).await.ok()?;
        // Without a record, the next command enrols again.
        let _ =
            JobRecord::create(application, self.job_id(), &status, &credentials, &*self.runtime);
        Some(route)
    }

    /// Gets what the ended job left from YARN, and saves it in the record. Returns `None` if the
    /// application is still live.
    async fn fetch_remains(&self) -> Result<Option<Remains>, ProviderError> {
        let application = self.connected().await?;
        let wait = if self.is_foreign() { Duration::ZERO } else { END_REPORT_TIMEOUT };
        let deadline = Instant::now() + wait;
        let status = loop {
            match self.report().await? {
                report if report.has_ended() => break self.update(application, &report).await,
                report if self.follow_master(&report) => return Ok(None),
                _ if Instant::now() >= deadline => return Ok(None),
                _ => sleep(POLL).await,
            }
        };
        let remains = application
            .result()
            .await?
            .unwrap_or(Remains { status: Some(status), logs: Vec::new() });
        // A master that was killed has left its files.
        let _ = application.unstage().await;
        if let Some(record) = &self.record {
            record.save_remains(&remains);
        }
        Ok(Some(remains))
    }

    /// Points the route at the master in this report. Returns whether that is another than it led to.
    fn follow_master(&self, report: &Report) -> bool {
        let route = self.adopted.get().or(self.recorded.get());
        let (Some(Route::Tls(credentials)), Some(address)) = (route, report.master_address())
        else {
            return false;
        };
        let has_moved = credentials.current_address() != address;
        credentials.move_to(address);
        has_moved
    }

    async fn report(&self) -> Result<Report, ProviderError> {
        self.report_by(self.connected().await?).await
    }

    async fn report_by(&self, application: &Application) -> Result<Report, ProviderError> {
        let explain = |error: Error| match error.is_unknown_application() {
            true => ProviderError::Refused(format!("YARN knows no {}", self.id)),
            false => error.into(),
        };
        application.first_report().await.map_err(explain)
    }

    async fn connected(&self) -> Result<&Application, ProviderError> {
        let open = async || {
            Ok(reconnect(self.record.as_ref(), &*self.runtime).await?.application(self.id.clone()))
        };
        self.application.get_or_try_init(open).await
    }

    fn known(&self) -> MutexGuard<'_, JobStatus> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn job_id(&self) -> JobId {
        self.known().id.parse().unwrap_or(self.id.job_id())
    }
}

#[async_trait]
impl RemoteJob for YarnJob {
    fn application(&self) -> pb::Application {
        self.known().application.clone().unwrap_or_default()
    }

    fn summary(&self) -> Option<JobStatus> {
        let known = JobStatus { shares: Vec::new(), ..self.known().clone() };
        (known.verdict.is_some() || self.is_reported.load(Ordering::Relaxed)).then_some(known)
    }

    async fn adopt(&self) {
        if self.is_foreign()
            && let Ok(Some(route)) = timeout(ADOPTION_TIMEOUT, self.enrol()).await
        {
            let _ = self.adopted.set(route);
        }
    }

    fn live_route(&self) -> Result<(Route, JobId), ProviderError> {
        let recorded =
            || self.record.as_ref()?.route().map(|route| self.recorded.get_or_init(|| route));
        let route = self.adopted.get().or_else(recorded).cloned();
        let cause = match self.known().progress.as_str() {
            "" => "it is another user's, or its ApplicationMaster cannot be reached".to_owned(),
            phase => phase.to_owned(),
        };
        route.map(|route| (route, self.job_id())).ok_or_else(|| {
            ProviderError::Refused(format!(
                "only `wait` and `kill` work on {} from here: {cause}",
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
        let _ = self.has_logs.set(!remains.logs.is_empty());
        Ok(Some((self.runtime.recall_job(self.job_id(), remains).await?, self.job_id())))
    }

    fn is_foreign(&self) -> bool {
        self.record.is_none() && self.adopted.get().is_none()
    }

    async fn wait_for_end(&self) -> Result<(), ProviderError> {
        while !self.report().await?.has_ended() {
            sleep(POLL * 4).await;
        }
        Ok(())
    }

    async fn kill(&self) -> Result<(), ProviderError> {
        // A call to a file system that is away may still be blocking the first connection.
        let application =
            reconnect(self.record.as_ref(), &*self.runtime).await?.application(self.id.clone());
        // This refuses an application that is unknown or is not mpictl's.
        self.report_by(&application).await?;
        application.kill("`mpictl kill` could not reach the ApplicationMaster").await?;
        self.ended_route().await.map(drop)
    }

    fn lacks_logs(&self) -> bool {
        self.has_logs.get() == Some(&false)
    }

    fn log_hint(&self) -> String {
        format!(
            "`yarn logs -applicationId {} -log_files_pattern '[0-9].*std(out|err)'` has what YARN kept",
            self.id
        )
    }

    fn coordinator_title(&self) -> &'static str {
        "ApplicationMaster"
    }
}

//! A job on YARN, by its own id or its application's: from its master while that lives, and
//! afterwards from what the master left with YARN.

use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_coordinator::Coordinator;
use mpictl_proto::v1::{JobStatus, Remains};
use mpictl_providers::yarn::{Application, ApplicationId, Error, Report};
use prost::Message;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::Request;
use super::record::Record;
use crate::failure::Failure;
use crate::{profile, settings};

const POLL: Duration = Duration::from_millis(250);
/// A NodeManager reports a dead master at its next heartbeat.
const NEWS_PATIENCE: Duration = Duration::from_secs(10);

pub struct Found {
    pub id: ApplicationId,
    record: Option<Record>,
    application: OnceCell<Application>,
}

/// The masters of the user's jobs that are not known to have ended.
pub fn live_routes() -> impl Iterator<Item = (JobId, Route)> {
    Record::all().filter_map(|record| Some((record.job, record.route()?)))
}

impl Found {
    pub fn by(text: &str) -> Option<Self> {
        let (application, job) = (text.parse::<ApplicationId>().ok(), text.parse::<JobId>().ok());
        let record = Record::all().find(|record| {
            Some(record.job) == job || Some(&record.application) == application.as_ref()
        });
        let id = record.as_ref().map(|record| record.application.clone()).or(application)?;
        Some(Self { id, record, application: OnceCell::new() })
    }

    /// It was submitted under another home directory.
    pub fn is_foreign(&self) -> bool {
        self.record.is_none()
    }

    /// Its master's, if the job may still be live and we have a certificate for it.
    pub fn route(&self) -> Option<(Route, JobId)> {
        self.record.as_ref().and_then(|record| Some((record.route()?, record.job)))
    }

    /// Whether the job has ended and left no output here.
    pub fn lacks_logs(&self) -> bool {
        self.record
            .as_ref()
            .and_then(Record::remains)
            .is_some_and(|remains| remains.logs.is_empty())
    }

    /// A coordinator that answers for the ended job. Nothing if YARN still shows the application
    /// as live, once it has had time to learn otherwise.
    pub async fn recall(&self) -> Result<Option<(Route, JobId)>, Failure> {
        let known = self.record.as_ref().and_then(Record::remains);
        let Some(mut remains) = (if known.is_some() { known } else { self.fetch().await? }) else {
            return Ok(None);
        };
        let status = remains.status.get_or_insert_default();
        let job = self
            .record
            .as_ref()
            .map(|record| record.job)
            .or(status.id.parse().ok())
            .unwrap_or(JobId::from_bits(0));
        let user = Identity::Admin(profile::unix_user()?);
        let coordinator = Coordinator::recalling(job, remains).await.map_err(Failure::launcher)?;
        Ok(Some((Route::InProcess(coordinator.transport(user)), job)))
    }

    /// Returns when YARN shows the application as ended.
    pub async fn ended(&self) -> Result<(), Failure> {
        while !matches!(
            self.application().await?.first_report().await.map_err(|error| self.explain(error))?,
            Report::Ended(_)
        ) {
            sleep(POLL * 4).await;
        }
        Ok(())
    }

    /// For a master that cannot be reached. The ranks get no grace.
    pub async fn kill(&self) -> Result<(), Failure> {
        let application = self.application().await?;
        application.first_report().await.map_err(|error| self.explain(error))?;
        application.kill("`mpictl kill` could not reach the ApplicationMaster").await?;
        self.recall().await.map(drop)
    }

    async fn fetch(&self) -> Result<Option<Remains>, Failure> {
        let application = self.application().await?;
        let deadline =
            Instant::now() + if self.record.is_some() { NEWS_PATIENCE } else { Duration::ZERO };
        let status: JobStatus = loop {
            match application.first_report().await {
                Ok(Report::Ended(status)) => break *status,
                Ok(_) if Instant::now() >= deadline => return Ok(None),
                Ok(_) => sleep(POLL).await,
                Err(error) => return Err(self.explain(error)),
            }
        };
        let left = application.result().await.and_then(|bytes| Remains::decode(&bytes[..]).ok());
        let remains = left.unwrap_or(Remains { status: Some(status), logs: Vec::new() });
        // A master that was killed has left its files.
        let _ = application.unstage().await;
        self.record.iter().for_each(|record| record.keep(&remains));
        Ok(Some(remains))
    }

    fn explain(&self, error: Error) -> Failure {
        if error.is_unknown_application() {
            Failure::refused(format!("YARN knows no {}", self.id))
        } else {
            error.into()
        }
    }

    async fn application(&self) -> Result<&Application, Failure> {
        let open = async || {
            let yarn = match self.record.as_ref().and_then(Record::access) {
                Some(access) => super::open(access).await?,
                None => Request::read(&settings::load(&[])?)?.open().await?,
            };
            Ok(yarn.application(self.id.clone()))
        };
        self.application.get_or_try_init(open).await
    }
}

//! One run's application, from its submission until YARN shows it as ended and its files are gone.

use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Address, Credentials, JoinToken, Key, Secret, enrol};
use mpictl_common::units::show_duration;
use mpictl_common::verdict;
use mpictl_proto::v1::{JobStatus, Remains, Verdict};
use mpictl_providers::yarn::{Application, MasterSecret, Report};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Request;
use super::record::Record;
use crate::failure::Failure;
use crate::run::Unstarted;
use crate::streams::live_line::Waiting;
use crate::{console, profile};

/// YARN tells only when asked: this often while we wait for it, and that often while the job runs.
const EAGER: Duration = Duration::from_millis(50);
const STEADY: Duration = Duration::from_secs(1);
/// For a master to finish by itself, and then for each step of ending it.
const PATIENCE: Duration = Duration::from_secs(20);
/// Hadoop's default for the longest life of a delegation token.
const TOKEN_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// Empty until an application has an id.
#[derive(Default)]
pub struct Submission {
    application: Option<Application>,
    credentials: Option<Arc<Credentials>>,
    record: Option<Record>,
}

impl Submission {
    /// The way to the master's coordinator. Whatever comes of it, [`Self::close`] is due.
    pub async fn open(&mut self, request: &Request, spec: &Spec) -> Result<Route, Unstarted> {
        super::check(spec)?;
        let yarn = request.open().await?;
        let prepared = yarn.prepare(spec, &request.config).await.map_err(Verdict::from)?;
        if yarn.secure && spec.timeout().is_some_and(|limit| limit > TOKEN_LIFE) {
            console::say("Hadoop's tokens usually last 7 days; after that the job cannot use HDFS");
        }
        let (ca, mut enrolment) = (Key::generate().map_err(Failure::launcher)?, Secret::default());
        getrandom::fill(&mut enrolment).map_err(Failure::launcher)?;
        let secret = MasterSecret {
            ca_key_pem: ca.expose_pem(),
            user: profile::unix_user()?.to_string(),
            enrolment,
        };
        let application = self.application.insert(prepared.application.clone());
        prepared
            .submit(spec, &request.config, request.hosting.clone(), &secret)
            .await
            .map_err(Verdict::from)?;
        // The master takes seconds to start, so this costs no time.
        Record::expire_old();
        let _ = yarn.sweep(&application.id).await;

        let address = await_master(application, spec).await?;
        let key = Key::generate().map_err(Failure::launcher)?;
        let credentials = match enrol(&JoinToken::new(address, ca.hash(), enrolment), &key, None)
            .await
        {
            Ok(credentials) => credentials,
            Err(error) => {
                let unreached = verdict::internal(format!(
                    "{error}; if a firewall is in the way, set coordinator.ports"
                ));
                return Err(timeout(STEADY * 3, self.failure()).await.unwrap_or(unreached).into());
            }
        };
        Ok(Route::Tls(self.credentials.insert(Arc::new(credentials)).clone()))
    }

    /// Lets the user's other commands find the job.
    pub fn publish(&mut self, job: JobId) -> Result<(), Failure> {
        if let (Some(application), Some(credentials)) = (&self.application, &self.credentials) {
            self.record = Some(Record::create(
                application.id.clone(),
                job,
                credentials,
                application.yarn().access(),
            )?);
        }
        Ok(())
    }

    /// Resolves if the application ends while its client still needs it.
    pub fn failure(&self) -> impl Future<Output = Verdict> + use<> {
        let application = self.application.clone();
        async move {
            let Some(application) = application else { return std::future::pending().await };
            let verdict =
                end_of(&application, STEADY).await.verdict.filter(|verdict| verdict.exit_code != 0);
            verdict.unwrap_or_else(|| {
                verdict::internal(format!(
                    "{} ended before all of the job's output was read",
                    application.id
                ))
            })
        }
    }

    /// Leaves the application running.
    pub fn detach(&mut self) {
        *self = Self::default();
    }

    /// Call this once every connection to the master is closed: it waits for that in order to finish.
    pub async fn close(self, status: JobStatus) {
        let Some(application) = self.application else { return };
        let finishes = status.ended_at_ms.is_some();
        if !finishes || timeout(PATIENCE, end_of(&application, EAGER)).await.is_err() {
            let why = status.verdict.as_ref().map_or("", |verdict| &verdict.message);
            match timeout(PATIENCE, application.kill(why)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if error.is_unknown_application() => {}
                _ => console::say(&format!(
                    "{0} may still be running; end it with `mpictl kill {0}`",
                    application.id
                )),
            }
        }
        let _ = timeout(PATIENCE, application.unstage()).await;
        if let Some(record) = self.record {
            record.keep(&Remains { status: Some(status), logs: Vec::new() });
        }
    }
}

async fn await_master(application: &Application, spec: &Spec) -> Result<Address, Verdict> {
    let (option, limit) = spec
        .queue_timeout()
        .map_or(("--start-timeout", spec.start_timeout()), |limit| ("--queue-timeout", limit));
    let (start, mut waiting, mut phase) = (Instant::now(), Waiting::default(), String::new());
    let poll = async {
        loop {
            match application.report().await? {
                Report::Running(host, port) => {
                    return Address::with_default_port(&host, port)
                        .map_err(|error| verdict::internal(error.to_string()));
                }
                Report::Ended(status) => return Err(status.verdict.unwrap_or_default()),
                Report::Waiting(now) => phase = now,
            }
            waiting.show(&phase);
            sleep((start.elapsed() / 50).clamp(EAGER, STEADY)).await;
        }
    };
    let found = timeout_at(start + limit, poll).await;
    found.unwrap_or_else(|_| {
        Err(verdict::unschedulable(format!(
            "the job passed its {option} of {} while {phase}",
            show_duration(limit)
        )))
    })
}

/// Goes on asking through a ResourceManager's absence.
async fn end_of(application: &Application, interval: Duration) -> JobStatus {
    loop {
        if let Ok(Report::Ended(status)) = application.report().await {
            return *status;
        }
        sleep(interval).await;
    }
}

//! One run's application, from its submission until YARN shows it as ended and its files are gone.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Address, Credentials, Key, enrol};
use mpictl_common::units::show_duration;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, JobStatus, Remains, Verdict};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::application::Application;
use super::archives::{self, SharedArchives};
use super::provider::YarnDeployer;
use super::record::JobRecord;
use super::report::{Report, State};
use crate::cluster_coordinator::{CoordinatorSecret, describe, wait_limit};
use crate::{Deployment, ProviderError, RemoteCoordinator, Runtime};

/// How often YARN is asked for the application's state while `run` waits for a change.
const FAST_POLL: Duration = Duration::from_millis(50);
/// How often it is asked while the job runs.
const SLOW_POLL: Duration = Duration::from_secs(1);
/// How long a master has to finish by itself, and then how long each step of ending it may take.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);
/// Hadoop's default for the longest life of a delegation token.
const TOKEN_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// Submits an application, waits for its master, and returns the route to the coordinator there.
pub(super) async fn submit(
    deployer: &YarnDeployer,
    spec: &Spec,
    runtime: &dyn Runtime,
    deployment: &mut Deployment,
) -> Result<Route, ProviderError> {
    let yarn = deployer.connect(runtime).await?;
    let prepared = yarn.prepare(spec, &deployer.config).await?;
    if yarn.secure && spec.timeout().is_some_and(|limit| limit > TOKEN_LIFE) {
        runtime.say("Hadoop's tokens usually last 7 days; after that the job cannot use HDFS");
    }
    let secret = CoordinatorSecret::generate(runtime)?;
    let application = prepared.application.clone();
    let description = describe(application.id.job_id(), &secret.user, spec);

    let SharedArchives { uris, copies } = archives::share(spec, &application, runtime).await;
    deployment.input_copies = copies;
    let submission = |description, credentials| Submission {
        application: application.clone(),
        description,
        record: None,
        credentials,
    };
    deployment.set_remote(submission(description.clone(), None));
    let plan = prepared.plan.clone();
    prepared.submit(spec, &deployer.config, deployer.hosting.clone(), &secret, uris).await?;
    // The master takes seconds to start, so this work costs no time.
    if deployer.config.queue.is_none() {
        yarn.check_user_limit(spec, &plan, &application.report().await?.queue).await?;
    }
    let described = application.save_description(&description).await;
    if let Ok(Some(now)) = yarn.agreed_time(&application.id).await {
        JobRecord::expire_old(runtime, now);
        let _ = yarn.sweep(&application.id, now).await;
    }

    let (address, report) = await_master(&application, spec, runtime).await?;
    let description = report.status(Some(description));
    deployment.set_remote(submission(description.clone(), None));
    let key = Key::generate().map_err(ProviderError::internal)?;
    let token = secret.token(address)?;
    let (enrolled, saved) = tokio::join!(enrol(&token, &key, None), application.save_token(&token));
    if let Err(error) = described.and(saved) {
        runtime.say(&format!("other home directories will know less of this job: {error}"));
    }
    match enrolled {
        Ok(credentials) => {
            let credentials = Arc::new(credentials);
            deployment.set_remote(submission(description, Some(Arc::clone(&credentials))));
            Ok(Route::Tls(credentials))
        }
        Err(error) => {
            // If the master has just died, YARN soon gives a better cause.
            let died = timeout(SLOW_POLL * 3, deployment.coordinator_died()).await;
            let unreached = format!("{error}; if a firewall is in the way, set coordinator.ports");
            Err(died.unwrap_or(verdict::internal(unreached)).into())
        }
    }
}

/// An application that may have been submitted.
struct Submission {
    application: Application,
    /// What the job is, for when its master can no longer say.
    description: JobStatus,
    /// It is written once the job has an id.
    record: Option<JobRecord>,
    /// Those of `run`, which must follow the job to each new master.
    credentials: Option<Arc<Credentials>>,
}

#[async_trait(?Send)]
impl RemoteCoordinator for Submission {
    fn application(&self) -> pb::Application {
        let unstarted =
            || pb::Application { id: self.application.id.to_string(), ..Default::default() };
        self.description.application.clone().unwrap_or_else(unstarted)
    }

    fn publish(
        &mut self,
        job: JobId,
        route: &Route,
        runtime: &dyn Runtime,
    ) -> Result<(), ProviderError> {
        if let Route::Tls(credentials) = route {
            self.record = Some(JobRecord::create(
                &self.application,
                job,
                &self.description,
                credentials,
                runtime,
            )?);
        }
        Ok(())
    }

    async fn died(&self) -> Verdict {
        let verdict =
            await_end(&self.application, SLOW_POLL, self.credentials.as_deref()).await.verdict;
        verdict.filter(|verdict| verdict::exit_code(verdict) != 0).unwrap_or_else(|| {
            let id = &self.application.id;
            verdict::internal(format!("{id} ended before all of the job's output was read"))
        })
    }

    /// Waits for a master whose job has ended to finish, and kills any other application.
    async fn close(self: Box<Self>, status: JobStatus, runtime: &dyn Runtime) {
        let Self { application, record, credentials, .. } = *self;
        let finishes = status.ended_at_ms.is_some();
        if !finishes || timeout(CLOSE_TIMEOUT, let_finish(&application, credentials)).await.is_err()
        {
            let why = status.verdict.as_ref().map_or("", |verdict| &verdict.message);
            match timeout(CLOSE_TIMEOUT, application.kill(why)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if error.is_unknown_application() => {}
                _ => runtime.say(&format!(
                    "{0} may still be running; end it with `mpictl kill {0}`",
                    application.id
                )),
            }
        }
        let _ = timeout(CLOSE_TIMEOUT, application.unstage()).await;
        if let Some(record) = record {
            record.save_remains(&Remains { status: Some(status), logs: Vec::new() });
        }
    }
}

/// Waits until the master has registered, and returns its address with YARN's report. Meanwhile it shows YARN's state.
async fn await_master(
    application: &Application,
    spec: &Spec,
    runtime: &dyn Runtime,
) -> Result<(Address, Report), Verdict> {
    let (option, limit) = wait_limit(spec);
    let (start, mut show, mut phase) = (Instant::now(), runtime.progress_line(), String::new());
    let poll = async {
        loop {
            let report = application.report().await?;
            match report.state.clone() {
                State::Running(host, port) => {
                    return Address::with_default_port(&host, port)
                        .map(|address| (address, report))
                        .map_err(|error| verdict::internal(error.to_string()));
                }
                State::Ended(status) => return Err(status.verdict.unwrap_or_default()),
                State::Waiting(now) => phase = now,
            }
            show(&phase);
            sleep((start.elapsed() / 50).clamp(FAST_POLL, SLOW_POLL)).await;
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

/// Waits for the master of an ended job to finish. A successor first waits for its user, so it is shown one.
async fn let_finish(application: &Application, credentials: Option<Arc<Credentials>>) {
    while timeout(SLOW_POLL * 2, await_end(application, FAST_POLL, credentials.as_deref()))
        .await
        .is_err()
    {
        if let Some(credentials) = credentials.clone() {
            let _ = timeout(SLOW_POLL, Route::Tls(credentials).connect()).await;
        }
    }
}

/// Waits until YARN shows the application as ended, and meanwhile points `credentials` at each new master. It keeps
/// asking while the ResourceManager is away.
async fn await_end(
    application: &Application,
    interval: Duration,
    credentials: Option<&Credentials>,
) -> JobStatus {
    loop {
        let report = application.report().await.ok();
        if let Some((credentials, address)) =
            credentials.zip(report.as_ref().and_then(Report::master_address))
        {
            credentials.move_to(address);
        }
        if let Some(Report { state: State::Ended(status), .. }) = report {
            return *status;
        }
        sleep(interval).await;
    }
}

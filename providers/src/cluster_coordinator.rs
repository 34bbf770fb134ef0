//! The life of a coordinator that a provider keeps in its cluster, from its start until its users
//! have gone.

use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::trust::{Address, JoinToken, Key, Secret};
use mpictl_common::units::MAX_DURATION;
use mpictl_common::verdict;
use mpictl_proto::v1::{ClientState, JobStatus, Reason, Verdict};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::hosting::Hosting;
use crate::link::{self, ProviderLink};
use crate::runtime::{HostedCoordinator, LastingState};
use crate::{ProviderError, Runtime};

/// How long the coordinator waits for `run` to learn its address and dial.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(120);
/// How long it stays after the job's end while users are connected. An attached `run` takes the rest
/// of its output in this time, and other commands get their last answers.
const ATTACHED_LINGER: Duration = Duration::from_secs(300);
const DETACHED_LINGER: Duration = Duration::from_secs(5);
/// How often the job's owner may enrol: once in `run`, and once in each later command that has no
/// certificate.
const MAX_ENROLMENTS: u32 = 1_000_000;

/// The job's CA, and the secret with which its owner enrols. `run` makes it.
#[derive(Serialize, Deserialize)]
pub struct CoordinatorSecret {
    ca_key_pem: String,
    pub user: String,
    enrolment: Secret,
}

impl CoordinatorSecret {
    pub fn generate(runtime: &dyn Runtime) -> Result<Self, ProviderError> {
        let ca_key_pem = Key::generate().map_err(ProviderError::internal)?.expose_pem();
        let mut enrolment = Secret::default();
        getrandom::fill(&mut enrolment).map_err(ProviderError::internal)?;
        Ok(Self { ca_key_pem, user: runtime.user()?.to_string(), enrolment })
    }

    /// Returns the token with which the owner enrols at this address.
    pub fn token(&self, address: Address) -> Result<JoinToken, ProviderError> {
        Ok(JoinToken::new(address, self.ca()?.hash(), self.enrolment))
    }

    /// Starts the coordinator of `job` in this process, and lets the owner enrol.
    pub async fn start_coordinator(
        &self,
        job: JobId,
        hosting: &Hosting,
        lasting: Option<LastingState>,
        runtime: &dyn Runtime,
    ) -> Result<Arc<dyn HostedCoordinator>, ProviderError> {
        let coordinator = runtime.host_coordinator(hosting, self.ca()?, lasting).await?;
        let user = self.user.parse().map_err(ProviderError::internal)?;
        coordinator.admit_user(user, MAX_ENROLMENTS, self.enrolment, MAX_DURATION).await?;
        coordinator.name_job(job);
        Ok(coordinator)
    }

    fn ca(&self) -> Result<Key, ProviderError> {
        Key::from_pem(&self.ca_key_pem).map_err(ProviderError::internal)
    }
}

/// Waits for the job, runs `provide` until it ends, and returns its last status. `title` names this
/// process in the verdict, if no job comes.
pub async fn serve_job<F>(
    coordinator: &dyn HostedCoordinator,
    title: &str,
    provide: impl FnOnce(ProviderLink) -> F,
) -> Result<JobStatus, Verdict>
where
    F: Future<Output = Result<(), Verdict>>,
{
    // A client that is connected may be uploading files.
    let deserted = async {
        sleep(CLIENT_TIMEOUT).await;
        coordinator.users_gone().await;
    };
    tokio::select! {
        biased;
        () = link::submitted(coordinator) => {}
        () = deserted => return Err(verdict::internal(format!("no `mpictl run` gave {title} its job"))),
    }
    let ended = async { drop(coordinator.end_of_job().await) };
    link::connect(coordinator, ended, provide).await;
    coordinator.end_of_job().await.map_err(verdict::internal)
}

/// Makes the status of a job of which only the verdict is known.
pub fn ended_with(verdict: Verdict) -> JobStatus {
    let state = verdict::final_state(&verdict).into();
    JobStatus { state, verdict: Some(verdict), ..JobStatus::default() }
}

/// Says whether no client is taking the output of this ended job. `was_detached` is how it was submitted.
pub fn is_unwatched(status: &JobStatus, was_detached: bool) -> bool {
    status.client.map_or(was_detached, |client| client.state() != ClientState::Attached)
        || status.verdict.as_ref().is_some_and(|it| it.reason() == Reason::ClientLost)
}

/// Says whether the output of this ended job must be kept, since its `run` may not have taken all of it.
pub fn keeps_output(status: &JobStatus, was_detached: bool) -> bool {
    is_unwatched(status, was_detached)
        || status.client.is_some_and(|client| client.number > 0 || client.detach_on_disconnect)
}

/// Waits for the users of an ended job to leave.
pub async fn linger(coordinator: &dyn HostedCoordinator, is_unwatched: bool) {
    let limit = if is_unwatched { DETACHED_LINGER } else { ATTACHED_LINGER };
    let _ = timeout(limit, coordinator.users_gone()).await;
}

/// Returns the option that limits the wait for a coordinator and its agents, and its value.
pub fn wait_limit(spec: &Spec) -> (&'static str, Duration) {
    let queued = spec.queue_timeout().map(|limit| ("--queue-timeout", limit));
    queued.unwrap_or(("--start-timeout", spec.start_timeout()))
}

/// Says what a job is, for when its coordinator can no longer do so.
pub fn describe(job: JobId, user: &str, spec: &Spec) -> JobStatus {
    JobStatus {
        id: job.to_string(),
        user: user.to_owned(),
        size: spec.size(),
        name: spec.message().name.clone(),
        command: spec.message().apps.first().map(|app| app.argv.clone()).unwrap_or_default(),
        ..JobStatus::default()
    }
}

//! Runs one job from start to end: reaches a coordinator, submits, attends, and cleans up.
//!
//! A front end turns its own arguments into a [`Launch`]; [`options`] is that of `mpictl run`.

mod attachment;
mod attend;
mod dry_run;
pub mod environment;
pub mod files;
pub mod leaving;
pub mod named_hosts;
pub mod options;
mod outcome;
pub mod place;
mod progress;
mod result_file;
mod run_environment;
pub mod stdout;

use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_common::transport::{Acceptance, DialError};
use mpictl_common::verdict;
use mpictl_proto::v1::{JobStatus, SubmitRequest, Verdict};
use mpictl_providers::{Deployer, ProviderError};
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep, timeout};

use self::attend::AttachedRun;
pub use self::attend::TakenJob;
use self::files::Shipment;
use self::outcome::Outcome;
use self::place::Place;
use self::result_file::ResultFile;
use self::run_environment::RunEnvironment;
use crate::client::{Client, answer, explain, is_broken};
use crate::console;
use crate::failure::Failure;
use crate::report::json;
use crate::runtime::find_remote_job;
use crate::signals::Signals;
use crate::streams::Style;

/// How long a submission is offered again after its connection breaks.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the result file may still take after a signal.
const RESULT_FILE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a provider's cluster has to say what became of a job whose coordinator is lost.
const PARTING_TIMEOUT: Duration = Duration::from_secs(20);

/// A checked job, with where it runs and how its output is shown.
pub struct Launch {
    pub place: Place,
    pub spec: Spec,
    /// The names of the split inputs that are cut at line ends.
    pub cut_inputs: Vec<String>,
    pub style: Style,
    /// Say at the end how each rank exited.
    pub list_exit_codes: bool,
    pub result_file: Option<PathBuf>,
}

/// How a run has ended.
#[derive(Debug, Clone, Copy)]
pub struct Exit {
    pub code: u8,
    pub job_goes_on: bool,
}

impl Launch {
    /// Runs the job, and returns its exit code. If mpictl refuses the job, the code is 125, since
    /// programs use 1.
    pub async fn run(self) -> Result<u8, Failure> {
        self.run_or_leave().await.map(|exit| exit.code)
    }

    /// Does the same, and also says whether the job was left running.
    pub async fn run_or_leave(self) -> Result<Exit, Failure> {
        self.carry_out().await.map_err(Failure::apart_from_programs)
    }

    async fn carry_out(&self) -> Result<Exit, Failure> {
        if self.spec.message().detached {
            self.place.require_detaching("--detach")?;
        }
        if self.spec.message().detach_on_disconnect {
            self.place.require_detaching("--on-disconnect detach")?;
        }
        let result_file = self.result_file.as_deref().map(ResultFile::check).transpose()?;
        let mut signals = Signals::listen(&attend::SIGNALS)?;
        let mut environment = RunEnvironment::default();
        let outcome = match self.start(&mut environment, &mut signals).await {
            Ok((_, job, _, None)) if self.spec.message().detached => {
                // The environment is not closed, which leaves the job running.
                return console::print(&job.to_string())
                    .map(|()| Exit { code: 0, job_goes_on: true });
            }
            Ok((client, job, sent, signal)) => {
                let mut attached = AttachedRun::new(client, job, sent, self.style.clone())?;
                if let Some(signal) = signal {
                    attached.on_signal(signal);
                }
                let in_full = result_file.is_some() || self.list_exit_codes;
                let mut outcome =
                    attached.attend(&mut signals, in_full, environment.coordinator_died()).await;
                if outcome.is_unheard && environment.application().is_some() {
                    tokio::select! {
                        () = learn_of_parting(job, &mut outcome) => {}
                        _ = signals.next_of(attend::ends_job) => {}
                    }
                }
                outcome
            }
            Err(Unstarted::Judged(verdict)) => Outcome::without_job(verdict),
            Err(Unstarted::Failed(failure)) if failure.code == verdict::EXIT_USAGE => {
                environment.stop_agents().await;
                environment.close(JobStatus::default()).await;
                return Err(failure);
            }
            Err(Unstarted::Failed(failure)) => {
                Outcome::without_job(verdict::internal(failure.message))
            }
        };
        if self.list_exit_codes {
            outcome.list_exit_codes();
        }
        environment.stop_agents().await;
        let status = JobStatus { application: environment.application(), ..outcome.status.clone() };
        let write_failure = match result_file {
            Some(file) => record(file, &status, &mut signals).await.err(),
            None => None,
        };
        let goes_on = outcome.parting.is_some();
        let code = outcome.conclude(write_failure, &mut signals).await;
        if !goes_on {
            environment.close(status).await;
        }
        Ok(Exit { code, job_goes_on: goes_on })
    }

    /// Sets up the environment, sends the job's files, and submits the job. Also returns any signal
    /// that arrived too late to prevent that.
    async fn start(
        &self,
        environment: &mut RunEnvironment,
        signals: &mut Signals,
    ) -> Result<(Client, JobId, Shipment, Option<Signal>), Unstarted> {
        // Where the submission is the first call, it follows the handshake at once.
        let acceptance = match (&self.place, &self.spec.message().files) {
            (Place::Cluster(_), None) => Acceptance::Presumed,
            _ => Acceptance::Awaited,
        };
        let prepare = async {
            let unstaged = |message| Unstarted::Judged(verdict::staging(message));
            let mut shipment =
                Shipment::survey(&self.spec, &self.cut_inputs).await.map_err(unstaged)?;
            let mut client = environment.open(&self.place, &shipment.spec, acceptance).await?;
            if self.place.deployer().is_some_and(Deployer::tests_attributes) {
                shipment.spec = shipment.spec.without_attribute_tests();
            }
            shipment.use_copies(environment.take_input_copies()).map_err(unstaged)?;
            tokio::select! {
                sent = shipment.send(&mut client, environment) => sent.map_err(unstaged)?,
                verdict = environment.coordinator_died() => return Err(Unstarted::Judged(verdict)),
            }
            Ok::<_, Unstarted>((client, shipment))
        };
        let (mut client, sent) = tokio::select! {
            prepared = prepare => prepared?,
            signal = signals.next_of(attend::ends_job) => return Err(Unstarted::by(signal)),
        };
        let (job, signal) = {
            let mut submitted = std::pin::pin!(submit(&mut client, &sent.spec, acceptance));
            tokio::select! {
                job = &mut submitted => (job?, None),
                verdict = environment.coordinator_died() => return Err(Unstarted::Judged(verdict)),
                // The job may exist already, and only its id lets us end it.
                signal = signals.next_of(attend::ends_job) => {
                    match timeout(attend::LAST_ANSWER_TIMEOUT, submitted).await {
                        Ok(Ok(job)) => (job, Some(signal)),
                        _ => return Err(Unstarted::by(signal)),
                    }
                }
            }
        };
        match environment.publish(job, &client.route) {
            Err(failure) if self.spec.message().detached => Err(failure.into()),
            _ => Ok((client, job, sent, signal)),
        }
    }
}

/// Follows a job that `mpictl attach` has taken over, and returns its exit code.
pub async fn take_up(client: Client, job: JobId, taken: TakenJob) -> Result<u8, Failure> {
    let mut signals = Signals::listen(&attend::SIGNALS)?;
    let attached = AttachedRun::taking_up(client, job, taken);
    let outcome = attached.attend(&mut signals, false, std::future::pending()).await;
    Ok(outcome.conclude(None, &mut signals).await)
}

/// Finds out from a provider's cluster whether the job was detached, and ended, while we were out of touch.
/// Its result then belongs to later commands, and this run must not remove it.
async fn learn_of_parting(job: JobId, outcome: &mut Outcome) {
    let ask = async {
        let (route, job) = find_remote_job(&job.to_string())?.ended_route().await.ok()??;
        Client::connect(route).await.ok()?.get(job).await.ok()
    };
    if let Ok(Some(status)) = timeout(PARTING_TIMEOUT, ask).await
        && let Some(parting) = leaving::if_replaced(job, &status, 0)
    {
        (outcome.status, outcome.parting) = (status, Some(parting));
    }
}

/// Why a run ended before it had a job.
pub enum Unstarted {
    /// The command failed. Unless that was bad usage, it is reported as an `internal` verdict.
    Failed(Failure),
    /// The run ends with this verdict.
    Judged(Verdict),
}

impl Unstarted {
    fn by(signal: Signal) -> Self {
        Self::Judged(verdict::killed(signal.into(), "its user before it started"))
    }
}

impl From<ProviderError> for Unstarted {
    fn from(error: ProviderError) -> Self {
        match error {
            ProviderError::Failed(verdict) => Self::Judged(verdict),
            other => Self::Failed(other.into()),
        }
    }
}

impl From<Unstarted> for Failure {
    fn from(unstarted: Unstarted) -> Self {
        match unstarted {
            Unstarted::Failed(failure) => failure,
            Unstarted::Judged(verdict) => Self::launcher(verdict.message),
        }
    }
}

impl From<Failure> for Unstarted {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Makes the id that tells a repeat of a request from a new one.
fn new_request_id() -> Result<String, Failure> {
    let mut random = [0; 16];
    getrandom::fill(&mut random).map_err(Failure::launcher)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(random)))
}

/// Submits the job, and tries again if the connection breaks. Every try carries the same request
/// id, so at most one job is made.
async fn submit(
    client: &mut Client,
    spec: &Spec,
    mut acceptance: Acceptance,
) -> Result<JobId, Failure> {
    let request_id = new_request_id()?;
    let deadline = Instant::now() + SUBMIT_TIMEOUT;
    loop {
        let request = SubmitRequest {
            request_id: request_id.clone(),
            spec: Some(spec.message().clone()),
            protocol_version: spec.protocol_version(),
        };
        match answer(client.jobs().submit(request)).await {
            Ok(response) => return response.job.parse().map_err(Failure::launcher),
            Err(status) if acceptance == Acceptance::Presumed && is_broken(&status) => {
                acceptance = Acceptance::Awaited;
                match client.route.connect().await {
                    Ok(connection) => client.transport = connection.transport,
                    // It may have stored the job before it went away.
                    Err(DialError::Unreachable { .. }) => {
                        client.recover(&status, SUBMIT_TIMEOUT).await?
                    }
                    Err(refusal) => return Err(refusal.into()),
                }
            }
            Err(status) if Instant::now() < deadline => {
                client.recover(&status, SUBMIT_TIMEOUT).await?
            }
            Err(status) => return Err(explain(&client.route, &status)),
        }
    }
}

/// Writes the `--result-file`. A signal ends the wait for a write that blocks.
async fn record(
    file: ResultFile,
    status: &JobStatus,
    signals: &mut Signals,
) -> Result<(), Failure> {
    let json = json::render(&json::job(status))?;
    let interrupted = async {
        let signal = signals.next_of(attend::ends_job).await;
        // A file that can be written still is.
        sleep(RESULT_FILE_TIMEOUT).await;
        signal
    };
    tokio::select! {
        written = task::blocking_or_inline(move || file.write(&json)) => written.map_err(Failure::launcher)?,
        signal = interrupted => Err(Failure::launcher(format!("{signal} came before the --result-file could be written"))),
    }
}

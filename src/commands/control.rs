//! Implements `mpictl wait`, `mpictl kill`, `mpictl priority` and `mpictl signal`.

use std::time::Duration;

use clap::Args;
use futures_util::{StreamExt, stream};
use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_common::transport::Route;
use mpictl_common::units::count;
use mpictl_common::verdict::exit_code;
use mpictl_common::wording::{self, has_ended};
use mpictl_proto::v1::{
    JobFilter, KillRequest, ListRequest, SetPriorityRequest, SignalRequest, Verdict, WatchRequest,
};
use tokio::sync::OnceCell;
use tonic::Status;

use super::selection::Selection;
use crate::client::{Client, answer, explain_newer_call};
use crate::console;
use crate::failure::Failure;
use crate::job_holder::JobHolder;
use crate::job_list::JobList;
use crate::profile::Profiles;
use crate::runtime::remote_job_lists;

/// How long a command tries to reach a coordinator that has gone. This is the default orphan
/// timeout.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);

/// How many jobs one command deals with at a time.
const JOBS_AT_ONCE: usize = 256;

#[derive(Args)]
pub struct Wait {
    /// The jobs' ids
    #[arg(value_name = "JOB", required = true)]
    jobs: Vec<String>,
}

#[derive(Args)]
pub struct Kill {
    /// The jobs' ids
    #[arg(value_name = "JOB", required_unless_present = "Selection", conflicts_with = "Selection")]
    jobs: Vec<String>,
    #[command(flatten)]
    selection: Selection,
    /// Skip the grace, or what is left of it
    #[arg(long)]
    now: bool,
}

#[derive(Args)]
pub struct Priority {
    /// The job's id
    job: String,
    /// From -1000 to 1000; only an admin may raise it above 0
    #[arg(value_name = "N", allow_negative_numbers = true)]
    priority: i32,
}

#[derive(Args)]
pub struct Deliver {
    /// The job's id
    job: String,
    /// A name such as USR1, or a number
    #[arg(value_name = "SIG")]
    signal: Signal,
}

impl Wait {
    /// Returns the code of the first job, in the order given, that has not finished well.
    pub async fn execute(self, profiles: &Profiles) -> Result<u8, Failure> {
        let cluster = OnceCell::new();
        let wait = async |text: &String| {
            let holder = JobHolder::find_or_await(text, profiles, true).await?;
            if let Some(found) = holder.remote().filter(|found| found.is_foreign()) {
                found.wait_for_end().await?;
            }
            let remote = holder.remote();
            let verdict_of = async |holder| {
                let (client, job) = connect(holder, &cluster).await?;
                await_verdict(client, job).await
            };
            match (verdict_of(holder).await, remote) {
                // The job may be between two coordinators.
                (Err(_), Some(found)) => {
                    found.wait_for_end().await?;
                    verdict_of(JobHolder::Provider(found)).await
                }
                (verdict, _) => verdict,
            }
        };
        let mut ends =
            stream::iter(&self.jobs).map(wait).buffered(JOBS_AT_ONCE).zip(stream::iter(&self.jobs));
        let mut first_failure = None;
        while let Some((end, job)) = ends.next().await {
            let (code, message) = match end {
                Ok(verdict) => (exit_code(&verdict), verdict.message),
                Err(failure) => (failure.code, failure.message),
            };
            match self.jobs.len() {
                _ if message.is_empty() => {}
                1 => console::say(&message),
                _ => console::say(&format!("job {job}: {message}")),
            }
            first_failure = first_failure.or((code != 0).then_some(code));
        }
        Ok(first_failure.unwrap_or(0))
    }
}

impl Kill {
    /// Kills every job that it can, and then waits for them all to end.
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let (mut names, mut reached) = (self.jobs.clone(), Vec::new());
        if let Some(filter) = self.selection.filter() {
            (names, reached) = chosen_by(filter, profiles).await?;
        }
        let (cluster, mut failures) = (OnceCell::new(), Vec::new());
        for name in &names {
            match reach_or_kill(name, profiles, &cluster).await {
                Ok(job) => reached.extend(job),
                Err(failure) => failures.push(failure),
            }
        }
        let kill = async |(client, job): (Client, JobId)| {
            let (signal, now) = (Signal::TERM.number(), self.now);
            let request = KillRequest { job: job.to_string(), signal, now, ..Default::default() };
            client.ask(client.jobs().kill(request)).await.map(|_| (client, job))
        };
        let killed: Vec<_> = stream::iter(reached).map(kill).buffered(JOBS_AT_ONCE).collect().await;
        let ended = stream::iter(killed).map(async |killed| await_end(killed?).await);
        let ended: Vec<_> = ended.buffered(JOBS_AT_ONCE).collect().await;
        failures.extend(ended.into_iter().filter_map(Result::err));
        let last = failures.pop();
        failures.iter().for_each(|failure| console::say(&failure.message));
        last.map_or(Ok(()), Err)
    }
}

/// Finds the live jobs that pass a filter, and that the user may end: the ids of those with a coordinator of
/// their own, and the cluster's. Waiting ones come first, or they would start on the cores of the others.
async fn chosen_by(
    filter: JobFilter,
    profiles: &Profiles,
) -> Result<(Vec<String>, Vec<(Client, JobId)>), Failure> {
    let request =
        ListRequest { filter: Some(JobFilter { readable: true, ..filter }), ..Default::default() };
    let JobList { mut own, cluster, of_cluster } =
        JobList::gather(profiles, &remote_job_lists(), &request).await?;
    let mut jobs = of_cluster.jobs;
    [&mut own, &mut jobs].into_iter().for_each(|jobs| jobs.retain(|job| !has_ended(job)));
    console::say(&format!("killing {}", count(own.len() + jobs.len(), "job")));
    jobs.sort_by_key(|job| job.state);
    let reached = jobs.iter().filter_map(|job| Some((cluster.clone()?, job.id.parse().ok()?)));
    Ok((own.iter().map(wording::job_name).collect(), reached.collect()))
}

/// Connects to a job's coordinator. If a provider holds the job and that fails, has the provider kill it.
async fn reach_or_kill(
    name: &str,
    profiles: &Profiles,
    cluster: &OnceCell<Client>,
) -> Result<Option<(Client, JobId)>, Failure> {
    let holder = JobHolder::find(name, profiles).await?;
    let found = holder.remote();
    match connect(holder, cluster).await {
        Ok(reached) => Ok(Some(reached)),
        Err(failure) => Ok(found.ok_or(failure)?.kill().await.map(|()| None)?),
    }
}

/// Connects to whatever holds a job. All jobs of the standing cluster share one connection.
async fn connect(
    holder: JobHolder,
    cluster: &OnceCell<Client>,
) -> Result<(Client, JobId), Failure> {
    let JobHolder::Coordinator(route @ Route::Tls(_), job) = holder else {
        return Client::of_holder(holder).await;
    };
    Ok((cluster.get_or_try_init(|| Client::connect(route)).await?.clone(), job))
}

/// Waits for a killed job to end.
async fn await_end((client, job): (Client, JobId)) -> Result<(), Failure> {
    let remote = client.remote.clone().filter(|found| found.live_route().is_ok());
    await_verdict(client, job).await?;
    // Wait for the provider too, since its containers are held until the cluster knows of the end.
    match remote {
        Some(found) => Ok(found.ended_route().await.map(drop)?),
        None => Ok(()),
    }
}

impl Priority {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let (client, job) = Client::of_job(&self.job, profiles).await?;
        let request = SetPriorityRequest { job: job.to_string(), priority: self.priority };
        let answered = answer(client.jobs().set_priority(request)).await;
        answered.map(drop).map_err(|status| explain_newer_call(&client.route, &status, "priority"))
    }
}

impl Deliver {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let (client, job) = Client::of_job(&self.job, profiles).await?;
        let request =
            SignalRequest { job: job.to_string(), signal: self.signal.number(), client: None };
        client.ask(client.jobs().signal(request)).await.map(drop)
    }
}

/// Waits for a job to end and returns its verdict. It reconnects if the connection breaks.
pub async fn await_verdict(mut client: Client, job: JobId) -> Result<Verdict, Failure> {
    loop {
        match watch(&client, job).await {
            Ok(verdict) => return Ok(verdict),
            Err(status) => client.recover(&status, RECONNECT_TIMEOUT).await?,
        }
    }
}

/// Waits for the verdict on one connection.
async fn watch(client: &Client, job: JobId) -> Result<Verdict, Status> {
    let mut statuses = answer(client.jobs().watch(WatchRequest { job: job.to_string() })).await?;
    while let Some(status) = statuses.message().await? {
        if let Some(verdict) = status.verdict {
            return Ok(verdict);
        }
    }
    Err(Status::unavailable("it closed the stream before the job ended"))
}

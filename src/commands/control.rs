//! Implements `mpictl wait`, `mpictl kill` and `mpictl signal`.

use std::time::Duration;

use clap::Args;
use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_common::verdict::exit_code;
use mpictl_proto::v1::{KillRequest, SignalRequest, Verdict, WatchRequest};
use tonic::Status;

use crate::client::{Client, answer};
use crate::console;
use crate::failure::Failure;
use crate::job_holder::JobHolder;
use crate::profile::Profiles;

/// How long a command tries to reach a coordinator that has gone. This is the default orphan
/// timeout.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Wait {
    /// The job's id
    job: String,
}

#[derive(Args)]
pub struct Kill {
    /// The job's id
    job: String,
    /// Skip the grace, or what is left of it
    #[arg(long)]
    now: bool,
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
    pub async fn execute(self, profiles: &Profiles) -> Result<u8, Failure> {
        let holder = JobHolder::find(&self.job, profiles).await?;
        if let Some(found) = holder.remote().filter(|found| found.is_foreign()) {
            found.wait_for_end().await?;
        }
        let (client, job) = Client::of_holder(holder).await?;
        let verdict = await_verdict(client, job).await?;
        if !verdict.message.is_empty() {
            console::say(&verdict.message);
        }
        Ok(exit_code(&verdict))
    }
}

impl Kill {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let holder = JobHolder::find(&self.job, profiles).await?;
        let found = holder.remote();
        let (client, job) = match Client::of_holder(holder).await {
            Ok(reached) => reached,
            Err(failure) => return Ok(found.ok_or(failure)?.kill().await?),
        };
        let request = KillRequest {
            job: job.to_string(),
            signal: Signal::TERM.number(),
            now: self.now,
            ..Default::default()
        };
        client.ask(client.jobs().kill(request)).await?;
        let remote = client.remote.clone().filter(|found| found.live_route().is_ok());
        await_verdict(client, job).await?;
        // Wait for the provider too, since its containers are held until the cluster knows of the end.
        match remote {
            Some(found) => Ok(found.ended_route().await.map(drop)?),
            None => Ok(()),
        }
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

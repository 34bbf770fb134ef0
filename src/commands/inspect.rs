//! Implements `mpictl stacks` and `mpictl web`.

use std::time::Duration;

use clap::Args;
use mpictl_common::stacks;
use mpictl_common::units::{millis, parse_duration};
use mpictl_proto::v1::pages_client::PagesClient;
use mpictl_proto::v1::{LinkRequest, StacksRequest};
use tokio::time::timeout;
use tonic::Status;

use crate::client::{Client, explain};
use crate::console::{self, escape};
use crate::failure::Failure;
use crate::job_name::JobName;
use crate::profile::Profiles;

/// How long to wait for stacks. It is longer than the 30 s that the coordinator gives the nodes.
const STACKS_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Args)]
pub struct Stacks {
    /// The job's id
    job: String,
}

#[derive(Args)]
pub struct Web {
    /// Open the page at this job
    job: Option<String>,
    /// How long the link lasts, up to 12h
    #[arg(long, value_name = "DUR", default_value = "15m", value_parser = parse_duration)]
    ttl: Duration,
}

impl Stacks {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let (client, job) = Client::of_job(&self.job, profiles).await?;
        let answer =
            timeout(STACKS_TIMEOUT, client.jobs().stacks(StacksRequest { job: job.to_string() }))
                .await;
        let answer = answer.unwrap_or_else(|_| Err(Status::unavailable("no answer in time")));
        let stacks = answer.map_err(|status| explain(&client.route, &status))?.into_inner().stacks;
        if stacks.is_empty() {
            return Err(Failure::refused(format!("job {job} has no running rank")));
        }
        let summary = stacks::summary(&stacks);
        let traced: Vec<_> = stacks
            .iter()
            .filter(|stack| !stack.frames.is_empty())
            .map(stacks::line)
            .map(|line| escape(&line))
            .collect();
        if traced.is_empty() {
            return Err(Failure::refused(summary));
        }
        console::print(&format!("{}\n\n{}", escape(&summary), traced.join("\n")))
    }
}

impl Web {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let client = Client::of_cluster(profiles).await?;
        let mut fragment = String::new();
        if let Some(job) = &self.job {
            let job = JobName::resolve(job, profiles).await?.id();
            client.get(job).await?;
            fragment = format!("&job={job}");
        }
        let link = client
            .ask(
                PagesClient::new(client.transport.clone())
                    .link(LinkRequest { ttl_ms: millis(self.ttl) }),
            )
            .await?;
        console::print(&(escape(&link.url) + &fragment))
    }
}

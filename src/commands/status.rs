//! Implements `mpictl status` and `mpictl nodes`.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, value_parser};
use futures_util::future::join_all;
use mpictl_common::transport::Route;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::JobStatus;
use mpictl_providers::{RemoteJob, RemoteJobs, variable};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::watch;
use crate::client::{Client, explain, is_broken};
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::report::states::has_ended;
use crate::report::{self, json, lists};
use crate::runtime::remote_job_lists;
use crate::{console, live_jobs};

/// How long to wait for each job's own coordinator. A `run` that Ctrl-Z has stopped never answers, and
/// must not hold up the list.
const OWN_COORDINATOR_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Status {
    /// A job's id; without one, jobs are listed
    job: Option<String>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    /// Show it again as it changes, until the job ends
    #[arg(long)]
    watch: bool,
    /// Give every rank a row, however many there are
    #[arg(long, requires = "job")]
    ranks: bool,
    /// How many ended jobs to list beside the live ones [default: 20, or 10000 with --json]
    #[arg(long, value_name = "N", conflicts_with = "job", value_parser = value_parser!(u32).range(..=10_000))]
    ended: Option<u32>,
}

#[derive(Args)]
pub struct Nodes {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let remote = if self.job.is_none() { remote_job_lists() } else { Vec::new() };
        match (&self.job, self.watch) {
            (Some(job), watch) => {
                let (client, job) = Client::of_job(job, profiles).await?;
                match watch {
                    true => watch::job(client, job, |status| self.render(status)).await,
                    false => console::print(&self.render(&client.get(job).await?)?),
                }
            }
            (None, true) => {
                let mut printer = watch::ReportPrinter::default();
                let mut report = self.list(profiles, &remote).await?;
                while printer.show(report) {
                    tokio::time::sleep(watch::INTERVAL).await;
                    report = loop {
                        match self.list(profiles, &remote).await {
                            Ok(report) => break report,
                            Err(failure) if failure.code != EXIT_LAUNCHER => return Err(failure),
                            // With --json the failure is not shown, since the output must hold only
                            // JSON.
                            Err(_) if self.json => tokio::time::sleep(watch::INTERVAL).await,
                            Err(failure) => break console::prefixed(&failure.message),
                        }
                    };
                }
                Ok(())
            }
            (None, false) => console::print(&self.list(profiles, &remote).await?),
        }
    }

    fn render(&self, status: &JobStatus) -> Result<String, Failure> {
        match self.json {
            true => json::render(&json::job(status)),
            false => Ok(report::job::render(status, self.ranks, report::now_ms())),
        }
    }

    /// Renders the user's own runs and jobs with providers, and then the cluster's if a profile is chosen.
    async fn list(
        &self,
        profiles: &Profiles,
        remote: &[(&str, Box<dyn RemoteJobs>)],
    ) -> Result<String, Failure> {
        let ended_limit = self.ended.unwrap_or(if self.json { 10_000 } else { 20 });
        let mut jobs = local_runs().await;
        for (name, provider) in remote {
            // Asking takes seconds, and a user with a profile is taken to work on that cluster.
            let is_named =
                variable("MPICTL_ON").is_some_and(|on| on.trim().eq_ignore_ascii_case(name));
            let is_wanted = profiles.chosen().is_none() || (is_named && profiles.option.is_none());
            jobs.extend(remote_jobs(&**provider, ended_limit, is_wanted).await);
        }
        jobs.sort_by_key(|job| Reverse(job.submitted_at_ms));
        if profiles.chosen().is_some() {
            let client = Client::of_cluster(profiles).await?;
            let listed = client.list_jobs(ended_limit).await;
            jobs.extend(listed.map_err(|status| explain(&client.route, &status))?);
        }
        Ok(match self.json {
            true => json::render(&jobs.iter().map(json::summary).collect::<Vec<_>>())?,
            false => lists::jobs(&jobs, report::now_ms()),
        })
    }
}

/// Returns the user's jobs with one provider. A live one is described by its coordinator, if that answers.
async fn remote_jobs(
    provider: &dyn RemoteJobs,
    ended_limit: u32,
    is_wanted: bool,
) -> Vec<JobStatus> {
    let (jobs, failure) = provider.list(ended_limit as usize, is_wanted).await;
    if let Some(error) = failure {
        console::say(&format!("the list may be out of date: {}", Failure::from(error).message));
    }
    let describe = async |job: Arc<dyn RemoteJob>| {
        let ask = async {
            job.adopt().await;
            Client::connect(job.live_route().ok()?.0).await.ok()?.list_jobs(1).await.ok()?.pop()
        };
        let summary = job.summary();
        let told = match summary.as_ref().is_some_and(has_ended) {
            true => None,
            false => timeout(OWN_COORDINATOR_TIMEOUT, ask).await.ok().flatten(),
        };
        Some(JobStatus { application: Some(job.application()), ..told.or(summary)? })
    };
    join_all(jobs.into_iter().map(describe)).await.into_iter().flatten().collect()
}

/// Returns the jobs of the user's own live runs.
async fn local_runs() -> Vec<JobStatus> {
    let sockets = match live_jobs::Directory::open() {
        Ok(directory) => directory.sweep().await,
        Err(_) => Vec::new(),
    };
    let ask = |(job, route)| async move {
        let list = async {
            let client = Client::connect(route).await.ok()?;
            match client.list_jobs(1).await {
                Err(status) if !is_broken(&status) => {
                    console::say(&format!("job {job} is left out: {}", status.message()));
                    None
                }
                listed => listed.ok(),
            }
        };
        let listed = timeout(OWN_COORDINATOR_TIMEOUT, list).await.inspect_err(|_| {
            console::say(&format!("job {job} does not answer; its `mpictl run` may be stopped"));
        });
        // A connection that fails means that the run has just ended.
        listed.ok().flatten().unwrap_or_default()
    };
    let runs = sockets.into_iter().map(|(job, socket)| (job, Route::Unix(socket)));
    runs.map(ask).collect::<JoinSet<_>>().join_all().await.concat()
}

impl Nodes {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let client = Client::of_cluster(profiles).await?;
        let nodes = client.list_nodes().await?.nodes;
        console::print(&match self.json {
            true => json::render(&nodes.iter().map(json::node).collect::<Vec<_>>())?,
            false => lists::nodes(&nodes),
        })
    }
}

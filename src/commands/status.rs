//! Implements `mpictl status` and `mpictl nodes`.

use clap::{Args, value_parser};
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::{JobStatus, ListRequest};
use mpictl_providers::RemoteJobs;

use super::selection::Selection;
use super::watch;
use crate::client::Client;
use crate::console;
use crate::failure::Failure;
use crate::job_list::JobList;
use crate::profile::Profiles;
use crate::report::{self, json, lists};
use crate::runtime::remote_job_lists;

#[derive(Args)]
pub struct Status {
    /// A job's id; without one, jobs are listed
    #[arg(conflicts_with = "Selection")]
    job: Option<String>,
    #[command(flatten)]
    selection: Selection,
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
    /// How many waiting jobs to list, from the front of the queue [default: 1000, or all with --json]
    #[arg(long, value_name = "N", conflicts_with = "job")]
    waiting: Option<u32>,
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
                let mut report = self.watched_list(profiles, &remote).await?;
                while printer.show(report) {
                    tokio::time::sleep(watch::INTERVAL).await;
                    report = loop {
                        match self.watched_list(profiles, &remote).await {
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
            (None, false) => {
                let (report, left_out) = self.list(profiles, &remote).await?;
                console::print(&report)?;
                left_out.iter().for_each(|line| console::say(line));
                Ok(())
            }
        }
    }

    fn render(&self, status: &JobStatus) -> Result<String, Failure> {
        match self.json {
            true => json::render(&json::job(status)),
            false => Ok(report::job::render(status, self.ranks, report::now_ms())),
        }
    }

    /// Renders the list, and a line on the jobs that it leaves out if there are any.
    async fn list(
        &self,
        profiles: &Profiles,
        remote: &[(&str, Box<dyn RemoteJobs>)],
    ) -> Result<(String, Option<String>), Failure> {
        let request = ListRequest {
            ended_limit: self.ended.unwrap_or(if self.json { 10_000 } else { 20 }),
            waiting_limit: self.waiting.or((!self.json).then_some(1000)),
            filter: self.selection.filter(),
        };
        let list = JobList::gather(profiles, remote, &request).await?;
        let left_out = list.of_cluster.left_out.and_then(lists::left_out);
        let jobs = list.into_jobs();
        let report = match self.json {
            true => json::render(&jobs.iter().map(json::summary).collect::<Vec<_>>())?,
            false => lists::jobs(&jobs, report::now_ms()),
        };
        Ok((report, left_out))
    }

    /// Renders the list for `--watch`, where that line must be part of a table to stay on the screen.
    async fn watched_list(
        &self,
        profiles: &Profiles,
        remote: &[(&str, Box<dyn RemoteJobs>)],
    ) -> Result<String, Failure> {
        let (report, left_out) = self.list(profiles, remote).await?;
        Ok(left_out.filter(|_| !self.json).into_iter().fold(report, |all, line| all + "\n" + &line))
    }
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

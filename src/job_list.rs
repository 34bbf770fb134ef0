//! Gathers a user's jobs from wherever they are: live runs on this machine, providers, and a standing cluster.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use mpictl_common::ids::JobId;
use mpictl_common::job_filter;
use mpictl_common::transport::Route;
use mpictl_common::wording::has_ended;
use mpictl_proto::v1::{JobStatus, ListRequest, ListResponse};
use mpictl_providers::{RemoteJob, RemoteJobs, variable};
use tokio::time::timeout;

use crate::client::{Client, explain, is_broken};
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::{console, live_jobs};

/// How long to wait for each job's own coordinator. A `run` that Ctrl-Z has stopped never answers, and
/// must not hold up the list.
const OWN_COORDINATOR_TIMEOUT: Duration = Duration::from_secs(2);

/// The jobs that a request asks for.
pub struct JobList {
    /// The jobs that each have a coordinator of their own, newest first.
    pub own: Vec<JobStatus>,
    /// The standing cluster, if a profile is chosen.
    pub cluster: Option<Client>,
    pub of_cluster: ListResponse,
}

impl JobList {
    /// `remote` has the ways to ask providers, each with its provider's name.
    pub async fn gather(
        profiles: &Profiles,
        remote: &[(&str, Box<dyn RemoteJobs>)],
        request: &ListRequest,
    ) -> Result<Self, Failure> {
        let mut own = local_runs(&ListRequest { ended_limit: 1, ..request.clone() }).await;
        let filter = request.filter.clone().unwrap_or_default();
        for (name, provider) in remote {
            // Asking takes seconds, and a user with a profile is taken to work on that cluster.
            let is_named =
                variable("MPICTL_ON").is_some_and(|on| on.trim().eq_ignore_ascii_case(name));
            let is_wanted = profiles.chosen().is_none() || (is_named && profiles.option.is_none());
            let jobs = remote_jobs(&**provider, request.ended_limit, is_wanted).await;
            own.extend(jobs.into_iter().filter(|job| job_filter::passes_whole(&filter, job, true)));
        }
        own.sort_by_key(|job| Reverse(job.submitted_at_ms));
        if profiles.chosen().is_none() {
            return Ok(Self { own, cluster: None, of_cluster: ListResponse::default() });
        }
        let client = Client::of_cluster(profiles).await?;
        let listed = client.list_jobs(request).await;
        let of_cluster = listed.map_err(|status| explain(&client.route, &status))?;
        Ok(Self { own, cluster: Some(client), of_cluster })
    }

    pub fn into_jobs(self) -> Vec<JobStatus> {
        self.own.into_iter().chain(self.of_cluster.jobs).collect()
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
            Client::connect(job.live_route().ok()?.0)
                .await
                .ok()?
                .list_jobs(&ListRequest { ended_limit: 1, ..Default::default() })
                .await
                .ok()?
                .jobs
                .pop()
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
async fn local_runs(request: &ListRequest) -> Vec<JobStatus> {
    let sockets = match live_jobs::Directory::open() {
        Ok(directory) => directory.sweep().await,
        Err(_) => Vec::new(),
    };
    let ask = |(job, route): (JobId, Route)| async move {
        let list = async {
            let client = Client::connect(route).await.ok()?;
            match client.list_jobs(request).await {
                Err(status) if !is_broken(&status) => {
                    console::say(&format!("job {job} is left out: {}", status.message()));
                    None
                }
                listed => listed.ok().map(|listed| listed.jobs),
            }
        };
        let listed = timeout(OWN_COORDINATOR_TIMEOUT, list).await.inspect_err(|_| {
            console::say(&format!("job {job} does not answer; its `mpictl run` may be stopped"));
        });
        // A connection that fails means that the run has just ended.
        listed.ok().flatten().unwrap_or_default()
    };
    let runs = sockets.into_iter().map(|(job, socket)| (job, Route::Unix(socket)));
    join_all(runs.map(ask)).await.concat()
}

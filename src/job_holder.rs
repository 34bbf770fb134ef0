//! Finds what holds a job, from the id that a user has typed.

use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_common::wording::has_ended;
use mpictl_providers::RemoteJob;
use tonic::Code;

use crate::client::{Client, explain};
use crate::commands::RECONNECT_TIMEOUT;
use crate::failure::Failure;
use crate::job_name::JobName;
use crate::live_jobs;
use crate::profile::{self, Profiles};
use crate::runtime::{find_remote_job, remote_job_lists};

/// How often `wait` asks whether an array has made a member.
const MEMBER_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub enum JobHolder {
    /// A provider keeps the job's coordinator in its cluster, or did until the job ended.
    Provider(Arc<dyn RemoteJob>),
    Coordinator(Route, JobId),
}

impl JobHolder {
    /// Looks in this account's records of providers' jobs, among the user's live runs, on the user's
    /// standing cluster, and at last in providers' clusters.
    pub async fn find(text: &str, profiles: &Profiles) -> Result<Self, Failure> {
        Self::find_or_await(text, profiles, false).await
    }

    /// Does the same. With `awaits_member`, it waits for an array to put the named member in the queue.
    pub async fn find_or_await(
        text: &str,
        profiles: &Profiles,
        awaits_member: bool,
    ) -> Result<Self, Failure> {
        if let Some(found) = find_remote_job(text) {
            return Ok(Self::adopted(found).await);
        }
        let JobName { submitted, index } = JobName::resolve(text, profiles).await?;
        match (Self::of_id(submitted, profiles).await?, index) {
            (holder, None) => Ok(holder),
            (Self::Provider(_), Some(_)) => {
                Err(Failure::refused(format!("job {submitted} is no array")))
            }
            (Self::Coordinator(route, array), Some(index)) => {
                check_member(Client::connect(route.clone()).await?, array, index, awaits_member)
                    .await?;
                Ok(Self::Coordinator(route, array.member(index)))
            }
        }
    }

    async fn of_id(job: JobId, profiles: &Profiles) -> Result<Self, Failure> {
        if let Some(found) = find_remote_job(&job.to_string()) {
            return Ok(Self::adopted(found).await);
        }
        if let Ok(directory) = live_jobs::Directory::open()
            && let Some(socket) = directory.find(job).await
        {
            return Ok(Self::Coordinator(Route::Unix(socket), job));
        }
        let cluster = profiles.chosen().map(profile::route).transpose()?;
        let lists = if profiles.option.is_none() { remote_job_lists() } else { Vec::new() };
        if let Some(route) = &cluster
            && (lists.is_empty() || has_job(route, job).await)
        {
            return Ok(Self::Coordinator(route.clone(), job));
        }
        let mut unasked = String::new();
        for (_, jobs) in lists {
            match jobs.search(job).await {
                Ok(Some(found)) => return Ok(Self::adopted(found).await),
                Ok(None) => {}
                Err(error) => unasked += &format!("; {}", Failure::from(error).message),
            }
        }
        match cluster {
            // The command then says what that cluster answers.
            Some(route) => Ok(Self::Coordinator(route, job)),
            None => Err(Failure::refused(format!(
                "no job {job} is running on this machine; for a cluster's job, give --profile{unasked}"
            ))),
        }
    }

    /// Returns the job as its provider knows it, if a provider holds it.
    pub fn remote(&self) -> Option<Arc<dyn RemoteJob>> {
        if let Self::Provider(found) = self { Some(found.clone()) } else { None }
    }

    async fn adopted(found: Arc<dyn RemoteJob>) -> Self {
        found.adopt().await;
        Self::Provider(found)
    }
}

/// Checks that a member of an array exists. With `awaits`, it waits for that while the array is live.
async fn check_member(
    mut client: Client,
    array: JobId,
    index: u32,
    awaits: bool,
) -> Result<(), Failure> {
    loop {
        // The array is asked for first, so that it has made all of its members if it has ended.
        let asked = match client.try_get(array).await {
            Ok(status) => {
                client.try_get(array.member(index)).await.map(|_| None).or_else(|error| {
                    if error.code() == Code::NotFound { Ok(Some(status)) } else { Err(error) }
                })
            }
            Err(error) => Err(error),
        };
        match asked {
            Ok(None) => return Ok(()),
            Ok(Some(status)) if status.array.is_none() || has_ended(&status) => {
                return Err(Failure::refused(format!(
                    "job {array} has no member {index} on record"
                )));
            }
            Ok(Some(_)) if awaits => tokio::time::sleep(MEMBER_POLL_INTERVAL).await,
            Ok(Some(_)) => {
                return Err(Failure::refused(format!(
                    "array {array} has not put a member {index} in the queue yet"
                )));
            }
            Err(error) if awaits => client.recover(&error, RECONNECT_TIMEOUT).await?,
            Err(error) => return Err(explain(&client.route, &error)),
        }
    }
}

async fn has_job(route: &Route, job: JobId) -> bool {
    let Ok(client) = Client::connect(route.clone()).await else { return false };
    client.try_get(job).await.is_ok()
}

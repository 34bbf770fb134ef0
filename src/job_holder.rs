//! Finds what holds a job, from the id that a user has typed.

use std::sync::Arc;

use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_providers::RemoteJob;

use crate::client::Client;
use crate::failure::Failure;
use crate::live_jobs;
use crate::profile::{self, Profiles};
use crate::runtime::{find_remote_job, remote_job_lists};

pub enum JobHolder {
    /// A provider keeps the job's coordinator in its cluster, or did until the job ended.
    Provider(Arc<dyn RemoteJob>),
    Coordinator(Route, JobId),
}

impl JobHolder {
    /// Looks in this account's records of providers' jobs, among the user's live runs, on the user's
    /// standing cluster, and at last in providers' clusters.
    ///
    /// Ids are opaque to users, so text that cannot be one is an unknown job like any other.
    pub async fn find(text: &str, profiles: &Profiles) -> Result<Self, Failure> {
        if let Some(found) = find_remote_job(text) {
            return Ok(Self::adopted(found).await);
        }
        let job = text.parse().map_err(Failure::refused)?;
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

async fn has_job(route: &Route, job: JobId) -> bool {
    let Ok(client) = Client::connect(route.clone()).await else { return false };
    client.try_get(job).await.is_ok()
}

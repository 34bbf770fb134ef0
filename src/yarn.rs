//! Temporary: the names by which some commands still reach a provider's jobs.

use std::sync::Arc;

use mpictl_common::ids::JobId;
use mpictl_common::transport::Route;
use mpictl_providers::RemoteJob;
use mpictl_providers::settings::Settings;

use crate::failure::Failure;
pub use crate::runtime::live_remote_jobs as live_routes;
use crate::runtime::{ThisProcess, find_remote_job};

#[derive(Clone)]
pub struct Found {
    pub id: String,
    pub job: Arc<dyn RemoteJob>,
}

impl Found {
    pub fn by(text: &str) -> Option<Self> {
        find_remote_job(text).map(Self::new)
    }

    pub fn new(job: Arc<dyn RemoteJob>) -> Self {
        Self { id: job.id(), job }
    }

    pub fn is_foreign(&self) -> bool {
        self.job.is_foreign()
    }

    pub fn route(&self) -> Option<(Route, JobId)> {
        self.job.live_route().ok()
    }

    pub fn lacks_logs(&self) -> bool {
        self.job.lacks_logs()
    }

    pub async fn recall(&self) -> Result<Option<(Route, JobId)>, Failure> {
        Ok(self.job.ended_route().await?)
    }

    pub async fn ended(&self) -> Result<(), Failure> {
        Ok(self.job.wait_for_end().await?)
    }

    pub async fn kill(&self) -> Result<(), Failure> {
        Ok(self.job.kill().await?)
    }
}

pub struct Request;

impl Request {
    pub fn read(_settings: &Settings) -> Result<Self, Failure> {
        Ok(Self)
    }

    pub async fn probe(&self) -> Result<String, Failure> {
        let Some(yarn) = mpictl_providers::named("yarn") else { return Ok(String::new()) };
        let found = yarn.diagnose(&ThisProcess::default()).await.map_or(Ok(None), |it| it.found);
        Ok(found?.unwrap_or_else(|| "not installed here".to_owned()))
    }
}

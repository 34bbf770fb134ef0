//! Keeps the result of a cluster for one job after that cluster is gone.
//!
//! The coordinator exports its ended job and the job's output. Later, a client loads them into a
//! new coordinator in its own process, which answers `status` and `logs` as the first one would
//! have.

use futures_util::TryStreamExt;
use mpictl_common::ids::JobId;
use mpictl_common::states::State;
use mpictl_proto::v1 as pb;
use tonic::Status;

use crate::Coordinator;
use crate::cluster::JobQuery;
use crate::store::Store;

impl Coordinator {
    /// Returns the cluster's one job, if it has been submitted.
    pub async fn only_job(&self) -> Result<Option<JobId>, Status> {
        let request = pb::ListRequest { ended_limit: 1, ..Default::default() };
        let summary = self.list_jobs(JobQuery { request, ..Default::default() }).await?.jobs.pop();
        Ok(summary.map(|summary| summary.id.parse()).transpose()?)
    }

    /// Waits for the cluster's one job to end, and returns its status. It must have been submitted.
    pub async fn end_of_job(&self) -> Result<pb::JobStatus, Status> {
        let job =
            self.only_job().await?.ok_or_else(|| Status::not_found("no job was submitted"))?;
        let _ = self.watch_job(job).await?.wait_for(|summary| summary.state().is_final()).await;
        self.find_job(job, true).await
    }

    /// Exports an ended job together with its stored output.
    pub async fn export_job(&self, status: pb::JobStatus) -> Result<pb::Remains, Status> {
        let logs = self
            .streams
            .logs(status.id.parse()?, pb::LogsRequest { timestamps: true, ..Default::default() })?;
        Ok(pb::Remains { status: Some(status), logs: logs.try_collect().await? })
    }

    /// Makes a coordinator that holds only an exported job, under the id `job`.
    pub async fn from_exported_job(job: JobId, remains: pb::Remains) -> Result<Self, Status> {
        let status = pb::JobStatus { id: job.to_string(), ..remains.status.unwrap_or_default() };
        let coordinator = Self { store: Store::with_ended_job(status), ..Self::in_memory() };
        coordinator.streams.restore_all(job, remains.logs).await?;
        coordinator.streams.job_over(job);
        Ok(coordinator)
    }
}

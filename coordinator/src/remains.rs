//! What is left of a cluster for one job: how its job ended, and a coordinator that answers for it
//! afterwards.

use futures_util::TryStreamExt;
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_common::states::State;
use mpictl_proto::v1 as pb;
use tonic::Status;

use crate::Coordinator;
use crate::store::Store;

impl Coordinator {
    /// Waits for the end of the one job, which must have been submitted.
    pub async fn end_of_job(&self) -> Result<pb::JobStatus, Status> {
        let live = self.engine.live_jobs().await?;
        let summary = live.into_iter().chain(self.store.latest(1).await?).next();
        let job = summary.ok_or_else(|| Status::not_found("no job was submitted"))?.id.parse()?;
        let _ = self.summaries(job).await?.wait_for(|summary| summary.state().is_final()).await;
        self.find(job, true).await
    }

    /// The ended job with the output that is stored.
    pub async fn remains(&self, status: pb::JobStatus) -> Result<pb::Remains, Status> {
        let logs = self
            .streams
            .logs(status.id.parse()?, pb::LogsRequest { timestamps: true, ..Default::default() })?;
        Ok(pb::Remains { status: Some(status), logs: logs.try_collect().await? })
    }

    /// Holds nothing but this ended job, under the id `job`.
    pub async fn recalling(job: JobId, remains: pb::Remains) -> Result<Self, Status> {
        let status = pb::JobStatus { id: job.to_string(), ..remains.status.unwrap_or_default() };
        let coordinator = Self { store: Store::holding(status), ..Self::in_memory() };
        coordinator.streams.job_live(job, false);
        for pb::LogsResponse { attempt, piece, received_at_ms, .. } in remains.logs {
            coordinator
                .streams
                .restore(
                    AttemptId { job, attempt },
                    piece.into_iter().collect(),
                    received_at_ms.unwrap_or_default(),
                )
                .await?;
        }
        coordinator.streams.job_over(job);
        Ok(coordinator)
    }
}

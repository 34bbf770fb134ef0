//! The `Jobs.Detach` and `Jobs.TakeOver` calls, which change a job's client.

use mpictl_common::identity::Caller;
use mpictl_common::ids::JobId;
use mpictl_proto::v1 as pb;
use tonic::Status;

use super::jobs::require_no_member;
use super::wait_until_saved;
use crate::Coordinator;
use crate::cluster::ClientChange;
use crate::engine::{ClientChanged, NeedsSubmitter, ONLOOKER};

const CHANGE: &str = "the change of the job's client";

/// Says whether a call comes from a client that the job has moved on from.
pub(super) fn is_former_client(summary: &pb::JobStatus, client: Option<u32>) -> bool {
    summary.client.zip(client).is_some_and(|(present, client)| present.number > client)
}

impl Coordinator {
    pub(super) async fn serve_detach(
        &self,
        caller: &Caller,
        request: pb::DetachRequest,
    ) -> Result<pb::DetachResponse, Status> {
        let job = request.job.parse()?;
        let summary = self.authorize(caller, job).await?;
        if summary.verdict.is_some() {
            return Err(Status::failed_precondition(format!("job {job} has ended")));
        }
        require_no_member(&summary)?;
        let changed =
            self.change_client(job, ClientChange::Detach { client: request.client }).await?;
        self.audit(caller, "detach", job);
        wait_until_saved(changed.receipt, CHANGE).await?;
        Ok(pb::DetachResponse {})
    }

    pub(super) async fn serve_take_over(
        &self,
        caller: &Caller,
        pb::TakeOverRequest { job, detach_on_disconnect }: pb::TakeOverRequest,
    ) -> Result<pb::TakeOverResponse, Status> {
        let job = job.parse()?;
        let summary = self.authorize(caller, job).await?;
        // An ended job is only read, so an admin may have it too.
        let has_verdict = summary.verdict.is_some();
        if !has_verdict {
            self.authorize_owner(caller, job).await?;
            require_no_member(&summary)?;
        }
        // A job that has its verdict may still have output that waits for a client.
        if caller.name.as_str() == summary.user && summary.membership.is_none() {
            match self.change_client(job, ClientChange::TakeOver { detach_on_disconnect }).await {
                Ok(ClientChanged { number: Some(client), pty_rank, receipt }) => {
                    self.audit(caller, "attach", job);
                    wait_until_saved(receipt, CHANGE).await?;
                    return Ok(pb::TakeOverResponse { client, has_ended: false, pty_rank });
                }
                Err(refusal) if !has_verdict => return Err(refusal),
                Ok(_) | Err(_) => {}
            }
        }
        Ok(pb::TakeOverResponse { client: ONLOOKER, has_ended: true, pty_rank: None })
    }

    async fn change_client(
        &self,
        job: JobId,
        change: ClientChange,
    ) -> Result<ClientChanged, Status> {
        self.engine.change_client(job, change).await?.map_err(|NeedsSubmitter(path)| {
            Status::failed_precondition(format!(
                "job {job} must stay with its `mpictl run`, which delivers its result to {path}; \
                 only a job that stages out to HDFS or S3 can leave it"
            ))
        })
    }
}

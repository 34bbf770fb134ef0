//! The gRPC services. Each call first checks its caller's role, then parses its message, and only
//! then reaches the engine.

mod attach;
mod control;
mod detach;
mod exec;
mod files;
mod jobs;
mod nodes;
mod streams;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::HashSet;
use std::fmt::Display;

use mpictl_common::identity::Caller;
use mpictl_common::ids::JobId;
use mpictl_common::transport::MAX_MESSAGE_BYTES;
use mpictl_proto::v1::control_server::ControlServer;
use mpictl_proto::v1::exec_server::ExecServer;
use mpictl_proto::v1::files_server::FilesServer;
use mpictl_proto::v1::jobs_server::JobsServer;
use mpictl_proto::v1::nodes_server::NodesServer;
use mpictl_proto::v1::streams_server::StreamsServer;
use mpictl_proto::{PROTOCOL_VERSION, v1 as pb};
use tonic::service::Routes;
use tonic::{Status, Streaming};

pub use self::control::UnopenedLanes;
pub use self::exec::AwaitedNodes;
use crate::Coordinator;
use crate::cluster::JobQuery;
use crate::engine::SaveReceipt;

/// How long a streaming call may take to send its first message, which says what the call is about.
const FIRST_MESSAGE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// The largest submission. It is above the limits on arguments, environment and list of files
/// together.
const MAX_SUBMISSION_BYTES: usize = 7 << 20;

impl Coordinator {
    /// Returns the services for jobs, nodes, files, streams and commands. `Trust` adds those for enrolment
    /// and tokens. Whoever serves the routes must attach the peer's `Identity` to each request.
    pub fn routes(&self) -> Routes {
        Routes::new(JobsServer::new(self.clone()).max_decoding_message_size(MAX_SUBMISSION_BYTES))
            .add_service(FilesServer::new(self.clone()))
            .add_service(ExecServer::new(self.clone()))
            .add_service(NodesServer::new(self.clone()))
            .add_service(
                ControlServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
            )
            .add_service(StreamsServer::new(self.clone()))
    }

    /// Returns the status of a live or ended job. A job leaves the engine only after its end is
    /// stored, so asking the engine first and the store second misses none.
    pub(crate) async fn find_job(
        &self,
        job: JobId,
        with_shares: bool,
    ) -> Result<pb::JobStatus, Status> {
        let live = if with_shares {
            self.engine.job_status(job).await?
        } else {
            self.engine.job_summary(job).await?
        };
        match live {
            Some(status) => Ok(status),
            None => self.store.ended(job, with_shares).await?.ok_or_else(|| {
                Status::not_found(format!(
                    "there is no job {job}; `mpictl status` lists the jobs that are kept"
                ))
            }),
        }
    }

    /// Returns the summaries of the live and the ended jobs that a query asks for, newest first.
    pub(crate) async fn list_jobs(&self, query: JobQuery) -> Result<pb::ListResponse, Status> {
        let (mut jobs, waiting) = self.engine.live_jobs(query.clone()).await?;
        let live: HashSet<String> = jobs.iter().map(|job| job.id.clone()).collect();
        let (latest, ended) = self.store.latest_ended(query).await?;
        jobs.extend(latest.into_iter().filter(|job| !live.contains(&job.id)));
        jobs.sort_by_key(|job| std::cmp::Reverse(job.submitted_at_ms));
        Ok(pb::ListResponse { jobs, left_out: Some(pb::LeftOut { waiting, ended }) })
    }

    /// Writes an entry to the audit log, if this coordinator has one.
    fn audit(&self, who: impl Display, action: &str, object: impl Display) {
        if let Some(trust) = &self.trust {
            trust.audit.record(who, action, object);
        }
    }

    /// Checks that the caller may read and signal a job, and returns the job's summary.
    pub(crate) async fn authorize(
        &self,
        caller: &Caller,
        job: JobId,
    ) -> Result<pb::JobStatus, Status> {
        let summary = self.find_job(job, false).await?;
        if !caller.may_touch(&summary.user) {
            let owner = summary.user;
            return Err(Status::permission_denied(format!(
                "job {job} belongs to {owner}; only they or an admin may do this"
            )));
        }
        Ok(summary)
    }

    /// Checks that the caller is the job's owner, and returns the job's summary. It guards what acts with
    /// the owner's Unix account, which an admin has no right to.
    async fn authorize_owner(&self, caller: &Caller, job: JobId) -> Result<pb::JobStatus, Status> {
        let summary = self.find_job(job, false).await?;
        if caller.name.as_str() != summary.user {
            let owner = summary.user;
            return Err(Status::permission_denied(format!(
                "job {job} belongs to {owner}; only they may do this"
            )));
        }
        Ok(summary)
    }
}

/// Waits until a change is stored, and turns a failure into an error for the client that names `what`.
async fn wait_until_saved(receipt: SaveReceipt, what: &str) -> Result<(), Status> {
    let outcome =
        receipt.await.map_err(|_| Status::unavailable("the coordinator is shutting down"))?;
    outcome.map_err(|cause| {
        Status::resource_exhausted(format!(
            "the coordinator cannot store {what} ({cause}); free space in its state directory, or in etcd if it uses that"
        ))
    })
}

/// Waits for the message that opens a streaming call.
async fn first_message<T>(stream: &mut Streaming<T>) -> Result<T, Status> {
    let first = tokio::time::timeout(FIRST_MESSAGE_TIMEOUT, stream.message()).await;
    first
        .map_err(|_| Status::deadline_exceeded("the call said nothing"))??
        .ok_or_else(wrong_first_message)
}

fn wrong_first_message() -> Status {
    Status::invalid_argument("the call did not start with its opening message")
}

/// Refuses a peer with a newer protocol, which may need something that we lack. Older peers are
/// served, since fields are only added.
pub fn check_version(peer: u32) -> Result<(), Status> {
    if peer > PROTOCOL_VERSION {
        return Err(Status::failed_precondition(format!(
            "this mpictl speaks protocol {peer} and the coordinator only {PROTOCOL_VERSION}; upgrade the coordinator first"
        )));
    }
    Ok(())
}

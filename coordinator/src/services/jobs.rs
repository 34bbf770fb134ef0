//! The `Jobs` service: submitting, reading, watching and signalling jobs.

use mpictl_common::identity::{Caller, Identity};
use mpictl_common::signal::Signal;
use mpictl_common::spec::{PRIORITIES, Spec};
use mpictl_common::states::State;
use mpictl_proto::v1::jobs_server::Jobs;
use mpictl_proto::v1::{self as pb, JobState};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::detach::is_former_client;
use super::{check_version, wait_until_saved};
use crate::cluster::{JobQuery, Refusal};
use crate::engine::{Kill, Submission};
use crate::{Coordinator, pages};

const MAX_LISTED_JOBS: u32 = 10_000;
const MAX_REQUEST_ID_BYTES: usize = 128;

/// Removes from a status whatever the caller may not see.
fn visible_to(caller: &Caller, status: pb::JobStatus) -> pb::JobStatus {
    if caller.may_touch(&status.user) {
        return status;
    }
    pb::JobStatus {
        id: status.id,
        user: status.user,
        state: status.state,
        size: status.size,
        ..Default::default()
    }
}

impl Coordinator {
    /// Lists the jobs as the caller may see them.
    async fn visible_jobs(
        &self,
        request: Request<pb::ListRequest>,
    ) -> Result<pb::ListResponse, Status> {
        let (caller, mut request) = (Identity::user(&request)?, request.into_inner());
        request.ended_limit = request.ended_limit.min(MAX_LISTED_JOBS);
        let query = JobQuery { request, caller: Some(caller.clone()), ..Default::default() };
        let listed = self.list_jobs(query).await?;
        let jobs = listed.jobs.into_iter().map(|job| visible_to(&caller, job)).collect();
        Ok(pb::ListResponse { jobs, left_out: listed.left_out })
    }

    /// Checks that the caller may give a job its priority, and that its predecessors exist.
    async fn check_queueing(&self, caller: &Caller, spec: &Spec) -> Result<(), Status> {
        let queueing = spec.queueing();
        check_priority(caller, queueing.priority, 0)?;
        // Its provider would size the cluster for one member, and end it with the first.
        if queueing.array.is_some() && self.settings.policy.has_provider {
            return Err(Status::invalid_argument(
                "--array needs a standing cluster or this machine",
            ));
        }
        for predecessor in &queueing.after {
            self.find_job(predecessor.job.parse()?, false).await?;
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Jobs for Coordinator {
    type GetPagesStream = BoxStream<pb::JobStatus>;
    type ListPagesStream = BoxStream<pb::ListResponse>;
    type WatchStream = BoxStream<pb::JobStatus>;
    type AttachStream = BoxStream<pb::AttachResponse>;

    async fn submit(
        &self,
        request: Request<pb::SubmitRequest>,
    ) -> Result<Response<pb::SubmitResponse>, Status> {
        let caller = Identity::user(&request)?;
        let user = caller.name.clone();
        let pb::SubmitRequest { request_id, spec, protocol_version } = request.into_inner();
        check_version(protocol_version)?;
        check_request_id(&request_id, 1)?;
        let spec = Spec::try_from(spec.unwrap_or_default())?;
        self.check_queueing(&caller, &spec).await?;
        let _submitting = self.inputs.submitting(&user, &spec);
        self.copy_inputs(&user, &spec).await;
        let job = self.new_job_id().map_err(|error| Status::internal(error.to_string()))?;
        let submission =
            Submission { job, owner: user.clone(), request_id: request_id.clone(), spec };
        let outcome = match self.engine.submit(submission).await? {
            Ok((made, receipt)) => wait_until_saved(receipt, "the job").await.map(|()| made),
            Err(refusal) => Err(refusal.into()),
        };
        // The store refuses a repeat of an ended job's request, before any node has heard of the second
        // job. The caller then gets the id of the first.
        let made = match outcome {
            Ok(made) => made,
            Err(refusal) => self.store.job_of_request(&user, &request_id).await?.ok_or(refusal)?,
        };
        if made == job {
            self.audit(caller, "run", job);
        }
        Ok(Response::new(pb::SubmitResponse { job: made.to_string() }))
    }

    async fn plan(
        &self,
        request: Request<pb::PlanRequest>,
    ) -> Result<Response<pb::PlanResponse>, Status> {
        let user = Identity::user(&request)?.name;
        let spec = Spec::try_from(request.into_inner().spec.unwrap_or_default())?;
        Ok(Response::new(self.engine.plan(spec, user).await??))
    }

    async fn get(
        &self,
        request: Request<pb::GetRequest>,
    ) -> Result<Response<pb::JobStatus>, Status> {
        let caller = Identity::user(&request)?;
        Ok(Response::new(visible_to(
            &caller,
            self.find_job(request.get_ref().job.parse()?, true).await?,
        )))
    }

    async fn get_pages(
        &self,
        request: Request<pb::GetRequest>,
    ) -> Result<Response<Self::GetPagesStream>, Status> {
        let mut status = self.get(request).await?.into_inner();
        let shares = std::mem::take(&mut status.shares);
        let page = move |shares| pb::JobStatus { shares, ..std::mem::take(&mut status) };
        Ok(Response::new(pages::stream(shares, page)))
    }

    async fn list(
        &self,
        request: Request<pb::ListRequest>,
    ) -> Result<Response<pb::ListResponse>, Status> {
        let pb::ListResponse { jobs, left_out } = self.visible_jobs(request).await?;
        Ok(Response::new(pb::ListResponse { jobs: pages::as_many_as_fit(jobs), left_out }))
    }

    async fn list_pages(
        &self,
        request: Request<pb::ListRequest>,
    ) -> Result<Response<Self::ListPagesStream>, Status> {
        let pb::ListResponse { jobs, mut left_out } = self.visible_jobs(request).await?;
        let page = move |jobs| pb::ListResponse { jobs, left_out: left_out.take() };
        Ok(Response::new(pages::stream(jobs, page)))
    }

    async fn watch(
        &self,
        request: Request<pb::WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let caller = Identity::user(&request)?;
        let summaries = WatchStream::new(self.watch_job(request.get_ref().job.parse()?).await?);
        // `None` follows the final summary and ends the stream. The channel itself closes only when
        // the job's output is delivered, which a slow reader can delay.
        let marked = futures_util::StreamExt::flat_map(summaries, |summary| {
            let end = summary.state().is_final().then_some(None);
            tokio_stream::iter([Some(summary)].into_iter().chain(end))
        });
        Ok(Response::new(Box::pin(
            marked.map_while(move |summary| Some(Ok(visible_to(&caller, summary?)))),
        )))
    }

    async fn attach(
        &self,
        request: Request<Streaming<pb::AttachRequest>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let caller = Identity::user(&request)?;
        self.serve_attach(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn kill(
        &self,
        request: Request<pb::KillRequest>,
    ) -> Result<Response<pb::KillResponse>, Status> {
        let caller = Identity::user(&request)?;
        let pb::KillRequest { job, signal, now, request_id, client } = request.into_inner();
        check_request_id(&request_id, 0)?;
        let (job, signal) = (job.parse()?, Signal::try_from(signal)?);
        if is_former_client(&self.authorize(&caller, job).await?, client) {
            return Ok(Response::new(pb::KillResponse {}));
        }
        self.audit(&caller, "kill", job);
        let kill = Kill { job, signal, now, by: caller.name, request_id };
        let what = "the job's end, so its ranks are stopped but it may run again after a restart";
        wait_until_saved(self.engine.kill(kill).await?, what).await?;
        Ok(Response::new(pb::KillResponse {}))
    }

    async fn signal(
        &self,
        request: Request<pb::SignalRequest>,
    ) -> Result<Response<pb::SignalResponse>, Status> {
        let caller = Identity::user(&request)?;
        let (job, signal) =
            (request.get_ref().job.parse()?, Signal::try_from(request.get_ref().signal)?);
        let summary = self.authorize(&caller, job).await?;
        if is_former_client(&summary, request.get_ref().client) {
            return Ok(Response::new(pb::SignalResponse {}));
        }
        require_ranks(&summary, "signal")?;
        self.audit(&caller, "signal", format!("{job} with {signal}"));
        self.engine.signal(job, signal).await;
        Ok(Response::new(pb::SignalResponse {}))
    }

    async fn stacks(
        &self,
        request: Request<pb::StacksRequest>,
    ) -> Result<Response<pb::StacksResponse>, Status> {
        let caller = Identity::user(&request)?;
        let job = request.get_ref().job.parse()?;
        let summary = self.authorize(&caller, job).await?;
        require_no_array(&summary)?;
        require_ranks(&summary, "trace")?;
        self.audit(&caller, "stacks", job);
        let stacks = self.engine.stacks(job).await?;
        Ok(Response::new(pb::StacksResponse { stacks }))
    }

    async fn detach(
        &self,
        request: Request<pb::DetachRequest>,
    ) -> Result<Response<pb::DetachResponse>, Status> {
        let caller = Identity::user(&request)?;
        self.serve_detach(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn take_over(
        &self,
        request: Request<pb::TakeOverRequest>,
    ) -> Result<Response<pb::TakeOverResponse>, Status> {
        let caller = Identity::user(&request)?;
        self.serve_take_over(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn set_priority(
        &self,
        request: Request<pb::SetPriorityRequest>,
    ) -> Result<Response<pb::SetPriorityResponse>, Status> {
        let caller = Identity::user(&request)?;
        let (job, priority) = (request.get_ref().job.parse()?, request.get_ref().priority);
        let summary = self.authorize(&caller, job).await?;
        check_priority(&caller, priority, summary.priority.max(0))?;
        if summary.verdict.is_some() {
            return Err(Status::failed_precondition(format!("job {job} has ended")));
        }
        require_no_member(&summary)?;
        self.audit(&caller, "priority", format!("{job} to {priority}"));
        wait_until_saved(self.engine.set_priority(job, priority).await?, "the priority").await?;
        Ok(Response::new(pb::SetPriorityResponse {}))
    }

    async fn usage(
        &self,
        request: Request<pb::UsageRequest>,
    ) -> Result<Response<pb::UsageResponse>, Status> {
        let caller = Identity::user(&request)?;
        self.serve_usage(&caller, request.into_inner()).await.map(Response::new)
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Full(_) | Refusal::Queued(_) => Self::resource_exhausted(refusal.to_string()),
            _ => Self::failed_precondition(refusal.to_string()),
        }
    }
}

/// Checks a priority. Only an admin may go above `most_for_user`.
fn check_priority(caller: &Caller, priority: i32, most_for_user: i32) -> Result<(), Status> {
    if !PRIORITIES.contains(&priority) {
        return Err(Status::invalid_argument("a priority is from -1000 to 1000"));
    }
    if priority > most_for_user && !caller.admin {
        let message = format!("only an admin may raise a job's priority above {most_for_user}");
        return Err(Status::permission_denied(message));
    }
    Ok(())
}

/// Refuses a member of an array, which has the array's client and priority.
pub(super) fn require_no_member(job: &pb::JobStatus) -> Result<(), Status> {
    job.membership.as_ref().map_or(Ok(()), |pb::Membership { array, index }| {
        Err(Status::failed_precondition(format!(
            "job {array}_{index} is a member of an array; do this to all of {array}"
        )))
    })
}

fn check_request_id(id: &str, least_bytes: usize) -> Result<(), Status> {
    if (least_bytes..=MAX_REQUEST_ID_BYTES).contains(&id.len()) {
        return Ok(());
    }
    let message = format!("a request id has {least_bytes} to {MAX_REQUEST_ID_BYTES} bytes");
    Err(Status::invalid_argument(message))
}

/// Refuses a job that has no ranks now. `purpose` is a verb for the error message.
pub(super) fn require_ranks(job: &pb::JobStatus, purpose: &str) -> Result<(), Status> {
    match job.state() {
        JobState::Starting | JobState::Running => Ok(()),
        state => Err(Status::failed_precondition(format!(
            "job {} is {}, so it has no ranks to {purpose}",
            job.id,
            state.name()
        ))),
    }
}

/// Refuses an array, which has no ranks of its own.
pub(super) fn require_no_array(job: &pb::JobStatus) -> Result<(), Status> {
    let Some(_) = job.array else { return Ok(()) };
    Err(Status::failed_precondition(format!(
        "job {0} is an array; name one of its members, as {0}_INDEX",
        job.id
    )))
}

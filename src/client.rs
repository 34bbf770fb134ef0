//! A user's connection to a coordinator: finding the right one, bounding each call, and dialling
//! again when the connection breaks.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::ids::JobId;
use mpictl_common::transport::{Acceptance, DialError, MAX_MESSAGE_BYTES, Route, Transport};
use mpictl_common::trust::Credentials;
use mpictl_common::units::show_duration;
use mpictl_common::{job_filter, task};
use mpictl_proto::v1::jobs_client::JobsClient;
use mpictl_proto::v1::nodes_client::NodesClient;
use mpictl_proto::v1::{
    GetRequest, JobStatus, ListNodesRequest, ListNodesResponse, ListRequest, ListResponse,
};
use mpictl_providers::RemoteJob;
use tokio::time::timeout;
use tonic::{Code, Response, Status, Streaming};

use crate::failure::Failure;
use crate::job_holder::JobHolder;
use crate::profile::{self, Profiles};

/// A coordinator that takes longer over one call counts as unreachable.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// A connection to one coordinator. Clones share the connection.
#[derive(Clone)]
pub struct Client {
    pub route: Route,
    pub transport: Transport,
    /// The job as its provider knows it, if the provider keeps the coordinator in its cluster. It
    /// is asked once the coordinator has ended.
    pub remote: Option<Arc<dyn RemoteJob>>,
}

impl Client {
    /// Dials the coordinator. Over TLS, it also keeps the user's certificate renewed.
    pub async fn connect(route: Route) -> Result<Self, DialError> {
        Self::connect_with(route, Acceptance::Awaited).await
    }

    /// Does the same, and may return before the coordinator has accepted us.
    pub async fn connect_with(route: Route, acceptance: Acceptance) -> Result<Self, DialError> {
        let transport = route.connect_with(acceptance).await?.transport;
        if let Route::Tls(credentials) = &route {
            // A certificate that cannot be renewed now is still good, and this is tried again.
            let _ = credentials.renew_if_due(transport.clone()).await;
            task::spawn(Credentials::clone(credentials).keep_fresh());
        }
        Ok(Self { route, transport, remote: None })
    }

    /// Connects to the standing cluster that the user has chosen.
    pub async fn of_cluster(profiles: &Profiles) -> Result<Self, Failure> {
        Ok(Self::connect(profile::route(profiles.required()?)?).await?)
    }

    /// Connects to whatever holds the job.
    pub async fn of_job(job: &str, profiles: &Profiles) -> Result<(Self, JobId), Failure> {
        Self::of_holder(JobHolder::find(job, profiles).await?).await
    }

    pub async fn of_holder(holder: JobHolder) -> Result<(Self, JobId), Failure> {
        match holder {
            JobHolder::Provider(found) => Self::of_remote_job(found).await,
            JobHolder::Coordinator(route, job) => Ok((Self::connect(route).await?, job)),
        }
    }

    /// Connects to the job's coordinator, or else to one that answers for the ended job.
    async fn of_remote_job(found: Arc<dyn RemoteJob>) -> Result<(Self, JobId), Failure> {
        let connect_live = async || {
            let (route, job) = found.live_route()?;
            Ok::<_, Failure>((Self::connect(route).await.map_err(Failure::launcher)?, job))
        };
        let shown = || found.live_route().ok().map(|(route, _)| route.to_string());
        let (first, mut reached) = (shown(), connect_live().await);
        if reached.is_err() {
            if let Some((route, job)) = found.ended_route().await? {
                reached = Ok((Self::connect(route).await?, job));
            } else if shown() != first {
                reached = connect_live().await;
            }
        }
        reached.map(|(client, job)| (Self { remote: Some(found), ..client }, job))
    }

    pub fn jobs(&self) -> JobsClient<Transport> {
        JobsClient::new(self.transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Asks for the job's full status.
    pub async fn get(&self, job: JobId) -> Result<JobStatus, Failure> {
        self.try_get(job).await.map_err(|status| explain(&self.route, &status))
    }

    /// Does what [`Self::get`] does, for a caller that may recover from the error.
    pub async fn try_get(&self, job: JobId) -> Result<JobStatus, Status> {
        let request = GetRequest { job: job.to_string() };
        let join = |status: &mut JobStatus, page: JobStatus| status.shares.extend(page.shares);
        let status =
            read_pages(self.jobs().get_pages(request.clone()), self.jobs().get(request), join)
                .await?;
        Ok(JobStatus {
            application: self.remote.as_ref().map(|found| found.application()),
            ..status
        })
    }

    /// Lists jobs, newest first. An older coordinator knows no filter, so its answer is filtered here.
    pub async fn list_jobs(&self, request: &ListRequest) -> Result<ListResponse, Status> {
        let join = |all: &mut ListResponse, page: ListResponse| all.jobs.extend(page.jobs);
        let (mut paged, mut plain) = (self.jobs(), self.jobs());
        let mut listed =
            read_pages(paged.list_pages(request.clone()), plain.list(request.clone()), join)
                .await?;
        if let Some(filter) = request.filter.as_ref().filter(|_| listed.left_out.is_none()) {
            if filter.node.is_some() {
                return Err(Status::failed_precondition(
                    too_old(&self.route, "status --node").message,
                ));
            }
            // It has blanked the commands of the jobs that we may not read.
            listed
                .jobs
                .retain(|job| job_filter::passes_whole(filter, job, !job.command.is_empty()));
        }
        Ok(listed)
    }

    pub async fn list_nodes(&self) -> Result<ListNodesResponse, Failure> {
        let mut paged =
            NodesClient::new(self.transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (request, mut plain) = (ListNodesRequest {}, paged.clone());
        self.ask_in_pages(paged.list_pages(request), plain.list(request), |all, page| {
            all.nodes.extend(page.nodes)
        })
        .await
    }

    /// Does what [`read_pages`] does, and turns an error into a message for the user.
    pub async fn ask_in_pages<T>(
        &self,
        paged: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
        plain: impl Future<Output = Result<Response<T>, Status>>,
        join: impl Fn(&mut T, T),
    ) -> Result<T, Failure> {
        read_pages(paged, plain, join).await.map_err(|status| explain(&self.route, &status))
    }

    /// Makes a call once, and turns an error into a message for the user.
    pub async fn ask<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Failure> {
        answer(call).await.map_err(|status| explain(&self.route, &status))
    }

    /// Replaces the connection that `status` ended, if a new one could help and can be made within
    /// `limit`. Only a coordinator that is reached over the network ever comes back.
    pub async fn recover(&mut self, status: &Status, limit: Duration) -> Result<(), Failure> {
        if !is_broken(status) || !matches!(self.route, Route::Tls(_)) {
            return Err(explain(&self.route, status));
        }
        let mut failure = explain(&self.route, status);
        let dial = async {
            let mut backoff = Backoff::default();
            // Skipping the immediate retry paces a coordinator that connects and then fails calls.
            backoff.pause(LONGEST_PAUSE).await;
            loop {
                backoff.pause(LONGEST_PAUSE).await;
                match self.route.connect().await {
                    Err(error) if error.may_pass() => failure = error.into(),
                    answered => return answered,
                }
                if let Some(found) = &self.remote
                    && let Ok(Some((route, _))) = found.ended_route().await
                {
                    self.route = route;
                }
            }
        };
        self.transport = match timeout(limit, dial).await {
            Ok(connection) => connection?.transport,
            Err(_) => {
                let tried = show_duration(limit);
                return Err(Failure::launcher(format!(
                    "gave up after {tried}: {}",
                    failure.message
                )));
            }
        };
        Ok(())
    }
}

/// Waits for a call's answer, for at most [`ANSWER_TIMEOUT`].
pub async fn answer<T>(
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    match timeout(ANSWER_TIMEOUT, call).await {
        Ok(answered) => answered.map(Response::into_inner),
        Err(_) => {
            Err(Status::unavailable(format!("no answer in {}", show_duration(ANSWER_TIMEOUT))))
        }
    }
}

/// Makes the call `paged`, and joins each later page to the first. Each page gets
/// [`ANSWER_TIMEOUT`]. A coordinator that knows no pages is asked with `plain`.
async fn read_pages<T>(
    paged: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
    plain: impl Future<Output = Result<Response<T>, Status>>,
    join: impl Fn(&mut T, T),
) -> Result<T, Status> {
    let mut pages = match answer(paged).await {
        Err(status) if status.code() == Code::Unimplemented => return answer(plain).await,
        pages => pages?,
    };
    let mut whole = None;
    while let Some(page) = answer(pages.message().map_ok(Response::new)).await? {
        match &mut whole {
            Some(whole) => join(whole, page),
            None => whole = Some(page),
        }
    }
    whole.ok_or_else(|| Status::unavailable("it closed the stream before the first page"))
}

/// Says whether the connection failed, as opposed to the coordinator saying no. Only a status that
/// was made at this end has a source.
pub fn is_broken(status: &Status) -> bool {
    status.source().is_some()
        || matches!(
            status.code(),
            Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Aborted
        )
}

/// Turns a failed call into a message for the user and an exit code.
pub fn explain(route: &Route, status: &Status) -> Failure {
    let message = status.message();
    if is_broken(status) {
        let hint = match route {
            Route::Unix(_) => "; the job's `mpictl run` has ended or is stopped",
            _ => "",
        };
        return Failure::launcher(format!("lost the coordinator at {route}: {message}{hint}"));
    }
    match status.code() {
        Code::InvalidArgument => Failure::usage(message),
        Code::Internal | Code::DataLoss | Code::Unimplemented => {
            Failure::launcher(format!("the coordinator at {route} failed: {message}"))
        }
        _ => Failure::refused(message),
    }
}

/// Does what [`explain`] does, for a call that an older coordinator lacks. `command` is the one that makes it.
pub fn explain_newer_call(route: &Route, status: &Status, command: &str) -> Failure {
    match status.code() {
        Code::Unimplemented => too_old(route, command),
        _ => explain(route, status),
    }
}

pub fn too_old(route: &Route, command: &str) -> Failure {
    Failure::refused(format!(
        "the coordinator at {route} is too old for `mpictl {command}`; upgrade the coordinator"
    ))
}

#[cfg(test)]
mod tests {
    use mpictl_common::identity::Identity;
    use mpictl_coordinator::Coordinator;
    use mpictl_proto::v1 as pb;

    use super::*;

    #[tokio::test]
    async fn the_status_of_a_huge_job_comes_in_pages_and_is_joined_whole() {
        let share = |node: u32| pb::ShareStatus {
            node: format!("n{node}"),
            ranks: vec![pb::RankStatus { pid: Some(100_000 + node), ..Default::default() }; 256],
            ..Default::default()
        };
        let job = JobId::from_bits(1);
        let status = JobStatus {
            id: job.to_string(),
            command: vec!["app".into()],
            shares: (0..1000).map(share).collect(),
            ..Default::default()
        };
        let remains = pb::Remains { status: Some(status.clone()), ..Default::default() };
        let coordinator = Coordinator::from_exported_job(job, remains).await.unwrap();
        let transport = coordinator.transport(Identity::Admin("root".parse().unwrap()));
        let client = Client::connect(Route::InProcess(transport)).await.unwrap();

        let pages = client.jobs().get_pages(GetRequest { job: job.to_string() }).await.unwrap();
        assert_eq!(futures_util::StreamExt::count(pages.into_inner()).await, 6);
        assert!(client.try_get(job).await.unwrap() == status);
    }
}

//! The `Jobs.Attach` call, which ties a job to its `mpictl run`. The client sends heartbeats and
//! says whether it is suspended. The coordinator sends the job's summaries.

use mpictl_common::identity::Caller;
use mpictl_common::ids::JobId;
use mpictl_common::task;
use mpictl_common::units::millis;
use mpictl_proto::v1 as pb;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Status, Streaming};

use super::detach::is_former_client;
use super::first_message;
use crate::Coordinator;
use crate::engine::EngineHandle;

impl Coordinator {
    /// Follows the summary of a live or ended job. Once the job is over, the channel is closed and
    /// holds the last summary.
    pub(crate) async fn watch_job(
        &self,
        job: JobId,
    ) -> Result<watch::Receiver<pb::JobStatus>, Status> {
        match self.engine.watch_job(job).await? {
            Some(live) => Ok(live),
            None => Ok(watch::channel(self.find_job(job, false).await?).1),
        }
    }

    pub(super) async fn serve_attach(
        &self,
        caller: &Caller,
        mut inbound: Streaming<pb::AttachRequest>,
    ) -> Result<BoxStream<pb::AttachResponse>, Status> {
        let first = first_message(&mut inbound).await?;
        let (job, client) = (first.job.parse()?, first.client);
        if self.authorize(caller, job).await?.verdict.is_none() {
            self.authorize_owner(caller, job).await?;
        }
        let summaries = self.watch_job(job).await?;
        let (confirm, confirmed) = watch::channel(false);
        task::spawn(forward_requests(self.engine.clone(), job, first, inbound, confirm));

        // A response follows each change and each confirmation. `false` marks the end of the job.
        let changes =
            WatchStream::new(summaries.clone()).map(|_| true).chain(tokio_stream::once(false));
        let wakes = changes.merge(WatchStream::from_changes(confirmed.clone()).map(|_| true));
        let timeouts = self.settings.timeouts;
        let responses = wakes.take_while(|more| *more).map(move |_| pb::AttachResponse {
            status: Some(summaries.borrow().clone()),
            heartbeat_ms: millis(timeouts.heartbeat()),
            orphan_timeout_ms: millis(timeouts.orphaned_after()),
            suspended: *confirmed.borrow(),
        });
        // An older `run` does not know of other clients, so it is told by an error.
        Ok(Box::pin(futures_util::StreamExt::flat_map(responses, move |response| {
            let is_former =
                response.status.as_ref().is_some_and(|it| is_former_client(it, Some(client)));
            let left = is_former.then(|| {
                Err(Status::failed_precondition(format!("job {job} was detached from this client")))
            });
            tokio_stream::iter([Ok(response)].into_iter().chain(left))
        })))
    }
}

/// Passes the client's requests to the engine, and confirms each once it has been acted on.
async fn forward_requests(
    engine: EngineHandle,
    job: JobId,
    first: pb::AttachRequest,
    inbound: Streaming<pb::AttachRequest>,
    confirm: watch::Sender<bool>,
) {
    let Ok(Some(attachment)) = engine.attach_client(job, first.client).await else { return };
    let mut requests = tokio_stream::once(Ok(first)).chain(inbound);
    loop {
        let next = tokio::select! {
            next = requests.next() => next,
            () = confirm.closed() => None,
        };
        let Some(Ok(pb::AttachRequest { suspended, .. })) = next else { break };
        if let Ok(Some(receipt)) = engine.client_spoke(job, attachment, suspended).await
            && receipt.await.is_ok()
        {
            confirm.send_replace(suspended);
        }
    }
    engine.client_down(job, attachment).await;
}

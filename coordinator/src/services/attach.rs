//! The stream that ties a job to its `mpictl run`: heartbeats and suspension one way, summaries the other.

use mpictl_common::identity::Caller;
use mpictl_common::ids::JobId;
use mpictl_common::units::millis;
use mpictl_proto::v1 as pb;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Status, Streaming};

use super::first_message;
use crate::Coordinator;
use crate::engine::EngineHandle;

impl Coordinator {
    /// The job's summaries. The channel is closed once the job is over, and then holds the last.
    pub(crate) async fn summaries(
        &self,
        job: JobId,
    ) -> Result<watch::Receiver<pb::JobStatus>, Status> {
        match self.engine.watch_job(job).await? {
            Some(live) => Ok(live),
            None => Ok(watch::channel(self.find(job, false).await?).1),
        }
    }

    pub(super) async fn attachment(
        &self,
        caller: &Caller,
        mut inbound: Streaming<pb::AttachRequest>,
    ) -> Result<BoxStream<pb::AttachResponse>, Status> {
        let first = first_message(&mut inbound).await?;
        let job = first.job.parse()?;
        self.owned(caller, job).await?;
        let summaries = self.summaries(job).await?;
        let (confirm, confirmed) = watch::channel(false);
        tokio::spawn(listen(self.engine.clone(), job, first, inbound, confirm));

        // A response follows each change and each confirmation, and the job's end ends them all.
        let changes =
            WatchStream::new(summaries.clone()).map(|_| true).chain(tokio_stream::once(false));
        let wakes = changes.merge(WatchStream::from_changes(confirmed.clone()).map(|_| true));
        let timeouts = self.settings.timeouts;
        Ok(Box::pin(wakes.take_while(|more| *more).map(move |_| {
            Ok(pb::AttachResponse {
                status: Some(summaries.borrow().clone()),
                heartbeat_ms: millis(timeouts.heartbeat()),
                orphan_timeout_ms: millis(timeouts.orphaned_after()),
                suspended: *confirmed.borrow(),
            })
        })))
    }
}

/// Passes the client's requests on, and confirms each once it is acted on.
async fn listen(
    engine: EngineHandle,
    job: JobId,
    first: pb::AttachRequest,
    inbound: Streaming<pb::AttachRequest>,
    confirm: watch::Sender<bool>,
) {
    let Ok(attachment) = engine.attach_client(job).await else { return };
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

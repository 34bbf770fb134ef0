//! The coordinator's part in the ranks' standard streams. It stores output, and relays output and
//! input between a job's shares and its attached client. `streams.proto` gives the protocol.
//!
//! The owner of [`Streams`] says which jobs and attempts exist, by calls that never block. The gRPC
//! service checks role and ownership, reads the `open` message, and hands over the rest of the
//! call.

mod archive;
mod attached_client;
mod logs;
mod relay;
pub(crate) mod replies;
mod store;
#[cfg(test)]
mod tests;
mod upload;

use std::sync::Arc;

use dashmap::DashMap;
use mpictl_common::ids::{AttemptId, JobId, NodeName};
use mpictl_proto::v1 as pb;
use tokio_stream::Stream;
use tonic::Status;
use tonic::codegen::BoxStream;

use archive::Backlog;
use relay::Relay;
pub use store::{LogCaps, LogStore, LogStoreError};
pub(crate) use store::{StreamKey, excerpt};

/// The log store and the relay of each live job. Clones share them.
#[derive(Clone)]
pub struct Streams {
    store: LogStore,
    relays: Arc<DashMap<JobId, Arc<Relay>>>,
    /// There is one if output that no client takes must reach the database before it is acknowledged.
    backlog: Option<Backlog>,
}

impl Streams {
    pub fn new(store: LogStore) -> Self {
        Self { store, relays: Arc::default(), backlog: None }
    }

    /// Prepares for a job that was submitted, or was found unfinished after a restart.
    pub fn job_live(&self, job: JobId, attached: bool) {
        self.store.job_live(job);
        self.relays
            .entry(job)
            .or_insert_with(|| Arc::new(Relay::new(attached, self.backlog.clone())));
    }

    /// Lets these nodes upload an attempt's output. A node's index is the number of its share. A
    /// later call may add nodes at the end.
    pub fn attempt_placed(&self, id: AttemptId, nodes: Vec<NodeName>) {
        if let Some(relay) = self.relay(id.job) {
            relay.place(id.attempt, nodes);
        }
    }

    /// Ends an attempt's uploads, and refuses further ones.
    pub fn attempt_over(&self, id: AttemptId) {
        if let Some(relay) = self.relay(id.job) {
            relay.end_attempt(id.attempt);
        }
    }

    /// Stops a job's output from waiting for its client, which is gone for good.
    pub fn detach(&self, job: JobId) {
        if let Some(relay) = self.relay(job) {
            relay.detach();
        }
    }

    /// Ends the call of the job's former client. Output then waits for the new one, if there is one.
    pub fn change_client(&self, job: JobId, client: pb::JobClient) {
        if let Some(relay) = self.relay(job) {
            relay.change_client(client.number, client.state() == pb::ClientState::Attached);
        }
    }

    /// Closes a job's streams. Its client and the followers of its logs get what is left, and then
    /// a clean end.
    pub fn job_over(&self, job: JobId) {
        if let Some((_, relay)) = self.relays.remove(&job) {
            relay.close();
        }
        self.store.job_over(job);
    }

    /// Stores output that was exported earlier, as received at `at_ms`. The job must be live.
    pub async fn restore(
        &self,
        id: AttemptId,
        pieces: Vec<pb::Piece>,
        at_ms: u64,
    ) -> Result<(), Status> {
        // Each rank counts as a share of its own, so that the limit on a share's streams never applies.
        let share =
            pieces.first().and_then(|piece| piece.process).map_or(0, |process| process.rank);
        self.store.append_as_of(id, share, pieces, at_ms).await.map(drop)
    }

    /// Does the same for what a reader of the logs was sent.
    pub async fn restore_all(&self, job: JobId, logs: Vec<pb::LogsResponse>) -> Result<(), Status> {
        self.store.job_live(job);
        for pb::LogsResponse { attempt, piece, received_at_ms, .. } in logs {
            self.restore(
                AttemptId { job, attempt },
                piece.into_iter().collect(),
                received_at_ms.unwrap_or_default(),
            )
            .await?;
        }
        Ok(())
    }

    /// Deletes the stored output of a job that is over.
    pub fn expire(&self, job: JobId) {
        self.store.expire(job);
    }

    /// Serves `Streams.Upload`. A node that holds no such share gets NOT_FOUND.
    pub fn upload(
        &self,
        node: NodeName,
        id: AttemptId,
        inbound: impl Stream<Item = Result<pb::FromRanks, Status>> + Send + Unpin + 'static,
    ) -> Result<BoxStream<pb::ToRanks>, Status> {
        let relay = self.relay(id.job).ok_or_else(relay::no_such_share)?;
        upload::serve(relay, self.store.clone(), &node, id, inbound)
    }

    /// Serves `Streams.Terminal`, the call of the attached client with this number. For a job that is
    /// over, it ends at once.
    pub fn attach_client(
        &self,
        job: JobId,
        number: u32,
        inbound: impl Stream<Item = Result<pb::FromTerminal, Status>> + Send + Unpin + 'static,
    ) -> Result<BoxStream<pb::ToTerminal>, Status> {
        match self.relay(job) {
            Some(relay) => attached_client::serve(relay, number, inbound),
            None => Ok(Box::pin(tokio_stream::empty())),
        }
    }

    /// Serves `Streams.Logs`.
    pub fn logs(
        &self,
        job: JobId,
        request: pb::LogsRequest,
    ) -> Result<BoxStream<pb::LogsResponse>, Status> {
        logs::serve(self.store.clone(), job, request)
    }

    /// Returns the store, for reading excerpts.
    pub(crate) fn store(&self) -> &LogStore {
        &self.store
    }

    fn relay(&self, job: JobId) -> Option<Arc<Relay>> {
        self.relays.get(&job).map(|relay| Arc::clone(&relay))
    }
}

//! Asks a job's attached client for content that the coordinator has lost.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use futures_util::{Stream, StreamExt, stream};
use mpictl_common::files::Digest;
use mpictl_common::ids::JobId;
use mpictl_proto::v1::{SupplyRequest, WantedContent};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};
use tonic::{Status, Streaming};

/// How long an attached client has to open its `Supply` call. One of protocol 1 never does.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(15);
/// How many requests may wait for a client. Further ones are dropped, and their nodes ask again.
const MAX_WAITING: usize = 64;

/// Holds the channel to each job's client. Clones share them.
#[derive(Clone, Default)]
pub struct Suppliers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    by_job: DashMap<JobId, Supplier>,
    arrived: Notify,
}

struct Supplier {
    requests: mpsc::Sender<Digest>,
    /// What it has been asked for and has not answered.
    asked: HashSet<Digest>,
    /// Why it could not send something.
    failure: Option<String>,
}

/// One `Supply` call. Dropping it forgets the client, unless a newer call has replaced it.
struct Call {
    suppliers: Suppliers,
    job: JobId,
    requests: mpsc::Receiver<Digest>,
    answers: Streaming<SupplyRequest>,
}

impl Suppliers {
    /// Asks the job's client to upload this content, and does not wait for that. Fails if the job has
    /// no such client, or with the cause if the client has failed.
    pub async fn ask(&self, job: JobId, digest: Digest) -> Result<(), Option<String>> {
        let deadline = Instant::now() + ARRIVAL_TIMEOUT;
        loop {
            let arrived = self.0.arrived.notified();
            if let Some(mut supplier) = self.0.by_job.get_mut(&job) {
                if supplier.failure.is_some() {
                    return Err(supplier.failure.clone());
                }
                if !supplier.asked.contains(&digest) && supplier.requests.try_send(digest).is_ok() {
                    supplier.asked.insert(digest);
                }
                return Ok(());
            }
            timeout_at(deadline, arrived).await.or(Err(None))?;
        }
    }

    /// Serves `Files.Supply`.
    pub fn supply(
        &self,
        job: JobId,
        answers: Streaming<SupplyRequest>,
    ) -> impl Stream<Item = Result<WantedContent, Status>> + use<> {
        let (sender, requests) = mpsc::channel(MAX_WAITING);
        let supplier = Supplier { requests: sender, asked: HashSet::new(), failure: None };
        self.0.by_job.insert(job, supplier);
        self.0.arrived.notify_waiters();
        let call = Call { suppliers: self.clone(), job, requests, answers };
        let wanted = stream::unfold(call, |mut call| async { Some((call.next().await?, call)) });
        wanted.map(|digest| Ok(WantedContent { sha256: digest.to_bytes() }))
    }
}

impl Call {
    /// Takes in the client's answers until there is something to ask it. `None` ends the call.
    async fn next(&mut self) -> Option<Digest> {
        loop {
            let answer = tokio::select! {
                digest = self.requests.recv() => return digest,
                answer = self.answers.message() => answer.ok()??,
            };
            let mut supplier = self.suppliers.0.by_job.get_mut(&self.job)?;
            supplier.asked.remove(&Digest::from_bytes(&answer.sha256)?);
            supplier.failure = answer.error.or(supplier.failure.take());
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.requests.close();
        self.suppliers.0.by_job.remove_if(&self.job, |_, supplier| supplier.requests.is_closed());
    }
}

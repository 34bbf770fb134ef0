//! Receives the results that are meant for this host, and settles all results when the job ends.
//!
//! It keeps a `Collect` call open for as long as the client is attached to the job, and calls again on
//! each new connection.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mpictl_common::files;
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_proto::v1::Receipt;
use mpictl_proto::v1::files_client::FilesClient;
use mpictl_storage::{Storages, UndoError, Uri};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::STORAGE_RETRY_TIMEOUT;
use super::result_writer::ResultWriter;
use super::standing_call::keep_calling;
use crate::client::Client;

/// What the coordinator has said of the job's end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobEnd {
    /// The job has finished well, or its partial results are final.
    ResultsStay,
    Failed,
    /// The client is leaving without a verdict, so it will not exit with 0.
    Unheard,
}

/// Looks after the results of an attached job.
pub struct Collector {
    job: JobId,
    writer: Arc<Mutex<ResultWriter>>,
    /// The destinations that nodes write themselves.
    remote: Vec<Uri>,
    /// The job's present attempt.
    attempt: watch::Sender<u32>,
    task: JoinSet<()>,
}

impl Collector {
    /// Starts receiving. Returns `None` if the job has no results.
    pub fn start(clients: watch::Receiver<Client>, job: JobId, spec: &Spec) -> Option<Self> {
        let outputs = &spec.message().files.as_ref()?.outputs;
        let all = files::destinations(outputs, spec.size()).filter_map(|text| text.parse().ok());
        let (remote, local): (Vec<_>, Vec<_>) = all.partition(Uri::is_reached_by_nodes);
        let mut writer = ResultWriter::new(job, spec.size(), outputs);
        writer.may_lack_ranks = spec.node_range().is_some() || spec.min_ranks().is_some();
        let writer = Arc::new(Mutex::new(writer));
        let (attempt, attempts) = watch::channel(1);
        let task =
            (!local.is_empty()).then(|| receive(clients, attempts, job, Arc::clone(&writer)));
        let task = JoinSet::from_iter(task);
        (!outputs.is_empty()).then_some(Self { job, writer, remote, attempt, task })
    }

    /// Notes the job's present attempt, so that the results of earlier ones are undone.
    pub fn note_attempt(&self, attempt: u32) {
        self.attempt.send_if_modified(|known| std::mem::replace(known, attempt) != attempt);
    }

    /// Makes the results final if the job has finished well, and otherwise undoes them. Returns what
    /// the user must be told. `interrupted` ends only the wait for storage on other hosts.
    pub async fn finish(mut self, end: JobEnd, interrupted: impl Future) -> Vec<String> {
        self.task.abort_all();
        let Self { job, writer, remote, .. } = self;
        let closed = task::blocking_or_inline(move || lock(&writer).close(end)).await;
        let mut notices = closed.unwrap_or_else(|error| vec![unsettled(error)]);
        // Without a verdict the job may still finish, so its nodes must be left to decide.
        if !remote.is_empty() && end != JobEnd::Unheard {
            tokio::select! {
                settled = task::blocking(move || settle_remote(job, &remote, end)) => match settled {
                    Ok(Ok(())) => {}
                    // Only hidden records can be left of a job that has finished well.
                    _ if end == JobEnd::ResultsStay => {}
                    Ok(Err(error)) => notices.push(unsettled(error)),
                    Err(error) => notices.push(unsettled(error)),
                },
                _ = interrupted => {}
            }
        }
        notices
    }
}

/// Words a failure to undo results.
pub(super) fn unsettled(cause: impl std::fmt::Display) -> String {
    format!("cannot remove the job's unfinished results: {cause}")
}

/// Does the work of nodes that died before they had confirmed or undone their results.
fn settle_remote(job: JobId, destinations: &[Uri], end: JobEnd) -> Result<(), UndoError> {
    let storages = Storages::new(STORAGE_RETRY_TIMEOUT);
    let drafts = storages.unfinished(destinations, |id| id.job == job)?;
    if end == JobEnd::ResultsStay { storages.discard_all(&drafts) } else { storages.undo(&drafts) }
}

fn lock(writer: &Mutex<ResultWriter>) -> MutexGuard<'_, ResultWriter> {
    writer.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a `Collect` call open, and tells the writer of each new attempt.
async fn receive(
    clients: watch::Receiver<Client>,
    mut attempts: watch::Receiver<u32>,
    job: JobId,
    writer: Arc<Mutex<ResultWriter>>,
) {
    let writer = &writer;
    let calls = keep_calling(clients, |client| async move { collect(&client, job, writer).await });
    let restarts = async {
        while attempts.changed().await.is_ok() {
            let (attempt, writer) = (*attempts.borrow_and_update(), Arc::clone(writer));
            // If this fails, the attempt's first parcel tries again and reports the cause.
            let _ = task::blocking(move || lock(&writer).begin_attempt(attempt)).await;
        }
    };
    tokio::join!(calls, restarts);
}

/// Makes one `Collect` call, and answers each parcel with a receipt. Returns when the call ends,
/// for whatever cause.
async fn collect(client: &Client, job: JobId, writer: &Arc<Mutex<ResultWriter>>) -> Option<()> {
    let (receipts, outbound) = mpsc::channel(1);
    let opening = Receipt { job: job.to_string(), ..Receipt::default() };
    let outbound = tokio_stream::once(opening).chain(ReceiverStream::new(outbound));
    let mut files = FilesClient::new(client.transport.clone());
    let mut parcels = files.collect(outbound).await.ok()?.into_inner();
    loop {
        let (parcel, writer) = (parcels.message().await.ok()??, Arc::clone(writer));
        let number = parcel.number;
        let write = move || lock(&writer).write(parcel);
        let error =
            task::blocking(write).await.unwrap_or_else(|error| Err(error.to_string())).err();
        receipts.send(Receipt { number, error, ..Receipt::default() }).await.ok()?;
    }
}

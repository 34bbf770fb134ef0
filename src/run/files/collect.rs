//! Keeps a `Collect` call open for as long as the job is attended, on whichever connection is current.

use std::sync::{Arc, Mutex, PoisonError};

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::files::is_hdfs;
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_proto::v1::Receipt;
use mpictl_proto::v1::files_client::FilesClient;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::shelf::Shelf;
use crate::client::Client;

/// Dropping this removes the results that are not whole.
pub struct Collector {
    shelf: Arc<Mutex<Shelf>>,
    _task: JoinSet<()>,
}

impl Collector {
    /// Nothing if no result is meant for this host.
    pub fn start(mut clients: watch::Receiver<Client>, job: JobId, spec: &Spec) -> Option<Self> {
        let outputs = &spec.message().files.as_ref()?.outputs;
        outputs.iter().find(|output| !is_hdfs(&output.uri))?;
        let shelf = Arc::new(Mutex::new(Shelf::new(job, spec.size(), outputs.clone())));
        let own = Arc::clone(&shelf);
        let task = async move {
            let mut backoff = Backoff::default();
            loop {
                let client = clients.borrow_and_update().clone();
                let call = async {
                    collect(&client, job, &own).await;
                    backoff.pause(LONGEST_PAUSE).await;
                };
                tokio::select! { () = call => {}, Ok(()) = clients.changed() => {} }
            }
        };
        Some(Self { shelf, _task: JoinSet::from_iter([task]) })
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner).close();
    }
}

/// Returns when the call ends, for whatever cause.
async fn collect(client: &Client, job: JobId, shelf: &Arc<Mutex<Shelf>>) -> Option<()> {
    let (receipts, outbound) = mpsc::channel(1);
    let opening = Receipt { job: job.to_string(), ..Receipt::default() };
    let outbound = tokio_stream::once(opening).chain(ReceiverStream::new(outbound));
    let mut files = FilesClient::new(client.transport.clone());
    let mut parcels = files.collect(outbound).await.ok()?.into_inner();
    loop {
        let (parcel, shelf) = (parcels.message().await.ok()??, Arc::clone(shelf));
        let number = parcel.number;
        let take = move || shelf.lock().unwrap_or_else(PoisonError::into_inner).take(parcel);
        let error = spawn_blocking(take).await.ok()?.err();
        receipts.send(Receipt { number, error, ..Receipt::default() }).await.ok()?;
    }
}

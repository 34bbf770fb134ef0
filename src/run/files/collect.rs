//! Receives the results that are meant for this host. It keeps a `Collect` call open for as long as
//! the client is attached to the job, and calls again on each new connection.

use std::sync::{Arc, Mutex, PoisonError};

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_proto::v1::Receipt;
use mpictl_proto::v1::files_client::FilesClient;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::result_writer::ResultWriter;
use crate::client::Client;

/// Receives results in the background. Dropping it discards those that are not committed.
pub struct Collector {
    writer: Arc<Mutex<ResultWriter>>,
    _task: JoinSet<()>,
}

impl Collector {
    /// Starts receiving. Returns `None` if no result is meant for this host.
    pub fn start(mut clients: watch::Receiver<Client>, job: JobId, spec: &Spec) -> Option<Self> {
        let outputs = &spec.message().files.as_ref()?.outputs;
        let writer = Arc::new(Mutex::new(ResultWriter::new(job, spec.size(), outputs)?));
        let own = Arc::clone(&writer);
        let task = async move {
            let mut backoff = Backoff::default();
            loop {
                let mut client = clients.borrow_and_update().clone();
                let call = async {
                    loop {
                        collect(&client, job, &own).await;
                        backoff.pause(LONGEST_PAUSE).await;
                        // Heartbeats use another connection, so nobody else notices if this one breaks.
                        if let Ok(connection) = client.route.connect().await {
                            client.transport = connection.transport;
                        }
                    }
                };
                tokio::select! { () = call => {}, Ok(()) = clients.changed() => {} }
            }
        };
        Some(Self { writer, _task: JoinSet::from_iter([task]) })
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner).close();
    }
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
        let write = move || writer.lock().unwrap_or_else(PoisonError::into_inner).write(parcel);
        let error =
            task::blocking(write).await.unwrap_or_else(|error| Err(error.to_string())).err();
        receipts.send(Receipt { number, error, ..Receipt::default() }).await.ok()?;
    }
}

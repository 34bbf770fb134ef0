//! Passes a job's result files from its nodes to its attached client.
//!
//! The protocol calls each part of a result a parcel. The client answers each parcel with a
//! receipt. Nothing is kept here: a node sends a parcel again until it has the receipt.

use std::collections::HashMap;
use std::sync::Arc;

use dashmap::DashMap;
use mpictl_common::ids::JobId;
use mpictl_common::task;
use mpictl_proto::v1::{NumberedParcel, Receipt};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

/// How many parcels a client may leave unanswered. Further ones wait in their nodes' calls.
const MAX_UNANSWERED: usize = 16;

type Delivery = (NumberedParcel, oneshot::Sender<Receipt>);

/// Holds the channel to each job's client. Clones share them.
#[derive(Clone, Default)]
pub struct ResultRelay(Arc<DashMap<JobId, mpsc::Sender<Delivery>>>);

impl ResultRelay {
    /// Sends a parcel to the job's client, and waits for the receipt. Returns `None` if the job has
    /// no client now, or loses it meanwhile.
    pub async fn deliver(&self, job: JobId, parcel: NumberedParcel) -> Option<Receipt> {
        let client = self.0.get(&job)?.clone();
        let (answer, receipt) = oneshot::channel();
        client.send((parcel, answer)).await.ok()?;
        drop(client);
        receipt.await.ok()
    }

    /// Serves `Files.Collect`. The caller is the job's client until the call ends or another
    /// replaces it.
    pub fn collect(
        &self,
        job: JobId,
        mut receipts: Streaming<Receipt>,
    ) -> ReceiverStream<Result<NumberedParcel, Status>> {
        let (sender, mut deliveries) = mpsc::channel::<Delivery>(1);
        let (outbound, stream) = mpsc::channel(MAX_UNANSWERED);
        self.0.insert(job, sender);
        let clients = Arc::clone(&self.0);
        task::spawn(async move {
            let (mut unanswered, mut number) = (HashMap::new(), 0);
            loop {
                tokio::select! {
                    delivery = deliveries.recv(), if unanswered.len() < MAX_UNANSWERED => {
                        let Some((parcel, answer)) = delivery else { break };
                        number += 1;
                        unanswered.insert(number, answer);
                        if outbound.try_send(Ok(NumberedParcel { number, ..parcel })).is_err() {
                            break;
                        }
                    }
                    receipt = receipts.message() => {
                        let Ok(Some(receipt)) = receipt else { break };
                        if let Some(answer) = unanswered.remove(&receipt.number) {
                            let _ = answer.send(receipt);
                        }
                    }
                }
            }
            drop(deliveries);
            clients.remove_if(&job, |_, client| client.is_closed());
        });
        ReceiverStream::new(stream)
    }
}

//! Hands each piece of a result from a node to the job's attached client, and its receipt back.
//! Nothing is kept: a node sends a piece again until it has a receipt.

use std::collections::HashMap;
use std::sync::Arc;

use dashmap::DashMap;
use mpictl_common::ids::JobId;
use mpictl_proto::v1::{NumberedParcel, Receipt};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

/// Parcels that a client has not answered. Further ones wait in their calls.
const MAX_UNANSWERED: usize = 16;

type Delivery = (NumberedParcel, oneshot::Sender<Receipt>);

#[derive(Clone, Default)]
pub struct Parcels(Arc<DashMap<JobId, mpsc::Sender<Delivery>>>);

impl Parcels {
    /// Nothing if the job has no client just now, or lost it meanwhile.
    pub async fn deliver(&self, job: JobId, parcel: NumberedParcel) -> Option<Receipt> {
        let client = self.0.get(&job)?.clone();
        let (answer, receipt) = oneshot::channel();
        client.send((parcel, answer)).await.ok()?;
        drop(client);
        receipt.await.ok()
    }

    /// Makes this call the job's client, until it ends or another takes its place.
    pub fn collect(
        &self,
        job: JobId,
        mut receipts: Streaming<Receipt>,
    ) -> ReceiverStream<Result<NumberedParcel, Status>> {
        let (sender, mut deliveries) = mpsc::channel::<Delivery>(1);
        let (outbound, stream) = mpsc::channel(MAX_UNANSWERED);
        self.0.insert(job, sender);
        let clients = Arc::clone(&self.0);
        tokio::spawn(async move {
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

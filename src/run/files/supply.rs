//! Uploads content again when the coordinator finds that its copy is damaged or gone.

use std::collections::HashMap;

use mpictl_common::files::Digest;
use mpictl_common::ids::JobId;
use mpictl_proto::v1::SupplyRequest;
use mpictl_proto::v1::files_client::FilesClient;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::progress::TransferProgress;
use super::standing_call::keep_calling;
use super::{LocalFile, Shipment, upload};
use crate::client::{Client, is_broken};

/// Serves the coordinator in the background, until this is dropped.
pub struct Supplier {
    _task: JoinSet<()>,
}

impl Supplier {
    /// Keeps a `Supply` call open on each connection. Returns `None` if the job has no local content.
    pub fn start(clients: watch::Receiver<Client>, job: JobId, sent: Shipment) -> Option<Self> {
        let contents = Some(sent.contents).filter(|contents| !contents.is_empty())?;
        let task = async move {
            let contents = &contents;
            let call = |client| async move {
                let ended = supply(&client, job, contents).await;
                // An older coordinator never asks.
                if ended.is_err_and(|status| status.code() == Code::Unimplemented) {
                    std::future::pending::<()>().await;
                }
            };
            keep_calling(clients, call).await;
        };
        Some(Self { _task: JoinSet::from_iter([task]) })
    }
}

/// Makes one `Supply` call, and uploads each file that the coordinator asks for.
async fn supply(
    client: &Client,
    job: JobId,
    contents: &HashMap<Digest, LocalFile>,
) -> Result<(), Status> {
    let (answers, outbound) = mpsc::channel(1);
    let opening = SupplyRequest { job: job.to_string(), ..SupplyRequest::default() };
    let outbound = tokio_stream::once(opening).chain(ReceiverStream::new(outbound));
    let mut files = FilesClient::new(client.transport.clone());
    let mut wanted = files.supply(outbound).await?.into_inner();
    while let Some(content) = wanted.message().await? {
        let known = Digest::from_bytes(&content.sha256).and_then(|it| contents.get_key_value(&it));
        let sent = match known {
            Some((digest, file)) => {
                upload::put(client, *digest, file.clone(), &TransferProgress::default()).await
            }
            None => Err(Status::not_found("the job has no such file")),
        };
        let error = match sent {
            Err(status) if is_broken(&status) => return Err(status),
            sent => sent.err().map(|status| status.message().to_owned()),
        };
        let answer = SupplyRequest { sha256: content.sha256, error, ..SupplyRequest::default() };
        if answers.send(answer).await.is_err() {
            break;
        }
    }
    Ok(())
}

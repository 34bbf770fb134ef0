//! Serves one share's `Streams.Upload` call. Each batch is checked, stored, and then forwarded.
//! Replies flow separately, so a batch that waits for the client holds up no acknowledgement and no
//! input.

use std::sync::Arc;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::output::{self, MAX_BATCH_BYTES};
use mpictl_proto::v1::{self as pb, from_ranks, to_ranks};
use tokio::sync::mpsc;
use tokio_stream::{Stream, StreamExt};
use tonic::Status;
use tonic::codegen::BoxStream;

use super::relay::{Relay, UploadChannels, UploadId, no_such_share};
use super::store::LogStore;

const MAX_BATCH_PIECES: usize = 1 << 16;

/// The highest offset in a stream. It allows decades of output at any real speed, and is far from
/// overflow.
const MAX_OFFSET: u64 = 1 << 62;

/// Makes the caller its share's upload, and returns the messages for it.
pub fn serve(
    relay: Arc<Relay>,
    store: LogStore,
    node: &NodeName,
    id: AttemptId,
    inbound: impl Stream<Item = Result<pb::FromRanks, Status>> + Send + Unpin + 'static,
) -> Result<BoxStream<pb::ToRanks>, Status> {
    let UploadChannels { id: upload, mut delivered, mut input, end } =
        relay.open_upload(node, id.attempt)?;
    let node = node.clone();
    let (replies, outbound) = mpsc::channel(1);
    Ok(super::replies::from_task(outbound, async move {
        let reply = async {
            while let Ok(slot) = replies.reserve().await {
                let message = tokio::select! {
                    biased;
                    Ok(()) = delivered.changed() => {
                        to_ranks::Message::Delivered(*delivered.borrow_and_update())
                    }
                    Some((input, _room)) = input.recv() => to_ranks::Message::Input(input),
                    () = replies.closed() => return,
                };
                slot.send(Ok(pb::ToRanks { message: Some(message) }));
            }
        };
        let status = tokio::select! {
            biased;
            status = end => status.unwrap_or_else(|_| no_such_share()),
            () = reply => Status::cancelled("the agent has left"),
            Err(status) = receive(&relay, &store, &node, id, upload, inbound) => status,
        };
        relay.close_upload(upload);
        drop(input);
        Err(status)
    }))
}

/// Stores and forwards the share's batches, and passes on its requests for input.
async fn receive(
    relay: &Relay,
    store: &LogStore,
    node: &NodeName,
    id: AttemptId,
    upload: UploadId,
    mut inbound: impl Stream<Item = Result<pb::FromRanks, Status>> + Unpin,
) -> Result<(), Status> {
    let mut logged_unknown = false;
    while let Some(message) = inbound.next().await {
        match message?.message {
            Some(from_ranks::Message::Batch(batch)) => {
                check(&batch)?;
                let plain =
                    batch.pieces.iter().cloned().map(output::unpack).collect::<Result<_, _>>();
                let plain = plain.map_err(|error| Status::invalid_argument(error.to_string()))?;
                store.append(id, upload.share, plain).await?;
                relay.forward(upload, batch).await?;
            }
            Some(from_ranks::Message::InputWanted(wanted)) => relay.want_input(upload, wanted),
            Some(from_ranks::Message::Open(_)) => {}
            None if logged_unknown => {}
            None => {
                logged_unknown = true;
                tracing::warn!(%node, job = %id.job, "ignoring messages of an unknown kind in a node's output; upgrade the coordinator");
            }
        }
    }
    Ok(())
}

fn check(batch: &pb::Batch) -> Result<(), Status> {
    let pieces = &batch.pieces;
    let fault = if batch.sequence == 0 {
        "has no sequence number"
    } else if pieces.len() > MAX_BATCH_PIECES {
        "has more than 65,536 pieces"
    } else if pieces.iter().map(output::length).sum::<usize>() > MAX_BATCH_BYTES {
        "holds more than 512 KiB"
    } else if pieces.iter().any(|piece| piece.offset > MAX_OFFSET) {
        "has an impossible offset"
    } else if pieces.iter().any(|piece| pb::StreamKind::try_from(piece.stream).is_err()) {
        "names an unknown stream"
    } else {
        return Ok(());
    };
    Err(Status::invalid_argument(format!("a batch of output {fault}")))
}

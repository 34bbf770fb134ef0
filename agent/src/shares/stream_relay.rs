//! Relays the ranks' output and input between a shepherd and the coordinator's Upload call.
//!
//! It keeps no copy of anything. When the call breaks, it makes a new connection to the shepherd,
//! which then sends again what has not been delivered.

use std::sync::Arc;
use std::time::Duration;

use futures_util::SinkExt;
use mpictl_common::backoff::Backoff;
use mpictl_common::ids::AttemptId;
use mpictl_common::transport::{MAX_MESSAGE_BYTES, Transport};
use mpictl_proto::v1::streams_client::StreamsClient;
use mpictl_proto::v1::{FromRanks, ToRanks, from_ranks};
use mpictl_shepherd::frame::{self, Reader, Writer};
use tokio_stream::StreamExt;
use tonic::{Code, Status};

use super::shepherd_socket::ShepherdSocket;
use crate::link::OpenLink;

const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Relays over one link, and retries after errors. Returns when the coordinator says that the share
/// is over.
pub async fn run(id: AttemptId, shepherd_socket: &ShepherdSocket, link: Arc<OpenLink>) {
    let mut backoff = Backoff::default();
    let mut broken = None;
    loop {
        if let Ok(socket) = shepherd_socket.connect(frame::STREAMS).await
            && let (mut reader, writer) = frame::split(socket)
            && let Some(Ok(first)) = reader.next().await
            && let Some(transport) = link.data_connection(broken.take().as_ref()).await
        {
            match upload(id, &transport, first, reader, writer, &mut backoff).await {
                Err(status) if status.code() == Code::NotFound => return,
                // A status that the coordinator sent has no source, and proves the connection good.
                Err(status)
                    if std::error::Error::source(&status).is_some()
                        || status.code() == Code::Unavailable =>
                {
                    broken = Some(transport);
                }
                _ => {}
            }
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}

/// Makes one Upload call, and copies in both directions until it ends. The agent names the share
/// itself, so a shepherd cannot write to another job's output.
async fn upload(
    id: AttemptId,
    transport: &Transport,
    first: FromRanks,
    reader: Reader<FromRanks>,
    mut writer: Writer<ToRanks>,
    backoff: &mut Backoff,
) -> Result<(), Status> {
    let open = FromRanks { message: Some(from_ranks::Message::Open(id.into())) };
    let rest = tokio_stream::once(first)
        .chain(reader.map_while(Result::ok))
        .filter(|from| !matches!(from.message, Some(from_ranks::Message::Open(_))));
    let mut client =
        StreamsClient::new(transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut inbound = client.upload(tokio_stream::once(open).chain(rest)).await?.into_inner();
    while let Some(message) = inbound.message().await? {
        if writer.send(message).await.is_err() {
            break;
        }
        *backoff = Backoff::default();
    }
    Ok(())
}

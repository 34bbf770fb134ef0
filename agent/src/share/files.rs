//! The agent's part in moving files, which is small: it passes a staging child's requests to the
//! coordinator, repeating each until it is answered.

use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use mpictl_common::backoff::Backoff;
use mpictl_common::ids::AttemptId;
use mpictl_proto::v1::files_client::FilesClient;
use mpictl_proto::v1::{ExchangeRequest, FileReply, FileRequest};
use tokio::time::timeout;
use tonic::Code;

use super::door::Door;
use crate::uplink::{Signals, Uplink};
use mpictl_shepherd::frame::{self, MAX_FILE_REQUESTS};

const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A connection that takes longer over one chunk is replaced.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Keeps a files connection with the shepherd, and serves whichever child is given it.
pub async fn relay(id: AttemptId, door: &Door, signals: &Signals) -> Infallible {
    let mut backoff = Backoff::default();
    loop {
        if let Ok(socket) = door.connect(frame::FILES).await {
            let (reader, mut writer) = frame::split(socket);
            let requests = tokio_stream::StreamExt::map_while(reader, Result::ok);
            let replies = requests.map(|it| ask(id, signals, it)).buffered(MAX_FILE_REQUESTS);
            let _ = writer.send_all(&mut std::pin::pin!(replies.map(Ok))).await;
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}

async fn ask(id: AttemptId, signals: &Signals, request: FileRequest) -> FileReply {
    let request = ExchangeRequest { id: Some(id.into()), request: Some(request) };
    let mut links = signals.uplink.subscribe();
    loop {
        let uplink = links.borrow_and_update().clone();
        let asking = async {
            let Some(uplink) = uplink else { return std::future::pending().await };
            ask_on(&uplink, &request).await
        };
        tokio::select! {
            reply = asking => return reply,
            _ = links.changed() => {}
        }
    }
}

async fn ask_on(uplink: &Uplink, request: &ExchangeRequest) -> FileReply {
    let (mut backoff, mut broken) = (Backoff::default(), None);
    loop {
        if let Some(transport) = uplink.streams(broken.take().as_ref()).await {
            let mut client = FilesClient::new((*transport).clone());
            // Only a status that was made at this end has a source.
            match timeout(CALL_TIMEOUT, client.exchange(request.clone())).await {
                Ok(Ok(reply)) => return reply.into_inner(),
                Ok(Err(status)) if status.source().is_none() => match status.code() {
                    Code::Aborted => {}
                    Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal => {
                        broken = Some(transport);
                    }
                    _ => {
                        return FileReply {
                            error: Some(status.message().into()),
                            ..Default::default()
                        };
                    }
                },
                _ => broken = Some(transport),
            }
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}

//! Relays the requests of a share's stager to the coordinator, and repeats each until it is
//! answered. The stager is the shepherd's child that moves the job's files.

use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use mpictl_common::backoff::Backoff;
use mpictl_common::ids::AttemptId;
use mpictl_proto::v1::files_client::FilesClient;
use mpictl_proto::v1::{ExchangeRequest, FileReply, FileRequest};
use mpictl_shepherd::frame::{self, MAX_FILE_REQUESTS};
use tokio::time::timeout;
use tonic::Code;

use super::shepherd_socket::ShepherdSocket;
use crate::link::{LinkWatch, OpenLink};

const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How long the exchange of one chunk may take before the connection is replaced.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Keeps a files connection open to the shepherd, and serves whichever stager the shepherd hands it
/// to.
pub async fn run(
    id: AttemptId,
    shepherd_socket: &ShepherdSocket,
    link_watch: &LinkWatch,
) -> Infallible {
    let mut backoff = Backoff::default();
    loop {
        if let Ok(socket) = shepherd_socket.connect(frame::FILES).await {
            let (reader, mut writer) = frame::split(socket);
            let requests = tokio_stream::StreamExt::map_while(reader, Result::ok);
            let replies = requests
                .map(|it| request_on_any_link(id, link_watch, it))
                .buffered(MAX_FILE_REQUESTS);
            let _ = writer.send_all(&mut std::pin::pin!(replies.map(Ok))).await;
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}

/// Sends a request, and sends it again on each new link until it is answered.
async fn request_on_any_link(
    id: AttemptId,
    link_watch: &LinkWatch,
    request: FileRequest,
) -> FileReply {
    let request = ExchangeRequest { id: Some(id.into()), request: Some(request) };
    let mut links = link_watch.current.subscribe();
    loop {
        let link = links.borrow_and_update().clone();
        let asking = async {
            let Some(link) = link else { return std::future::pending().await };
            request_on_link(&link, &request).await
        };
        tokio::select! {
            reply = asking => return reply,
            _ = links.changed() => {}
        }
    }
}

/// Sends a request over one link, and retries until there is a reply or a lasting error.
async fn request_on_link(link: &OpenLink, request: &ExchangeRequest) -> FileReply {
    let (mut backoff, mut broken) = (Backoff::default(), None);
    loop {
        if let Some(transport) = link.data_connection(broken.take().as_ref()).await {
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

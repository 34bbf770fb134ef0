//! Relays each command of `mpictl exec` between the coordinator's Serve call and a connection to the
//! shepherd. When either closes, so does the other.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use mpictl_common::signal::Signal;
use mpictl_common::task;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::exec_client::ExecClient;
use mpictl_proto::v1::from_command::Message;
use mpictl_proto::v1::{CommandEnd, FromCommand, ToCommand};
use mpictl_shepherd::frame::{self, Reader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::shepherd_socket::ShepherdSocket;
use super::supervisor::ShareSupervisor;
use crate::link::OpenLink;

/// How many relays a share may have. The shepherd allows fewer commands, and says so to the user.
const MAX_RELAYS: usize = 32;
/// How long a relay has to deliver its last output after the share has ended.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts a relay for each OpenExec order. An order that cannot be followed makes the user's call time out.
pub async fn run(share: &ShareSupervisor, shepherd_socket: &ShepherdSocket) -> Infallible {
    // Each relay holds a receiver, which closes when this future is dropped.
    let relays = watch::Sender::new(());
    loop {
        for ticket in share.mailbox.take_tickets().await {
            let link = share.link_watch.current.borrow().clone();
            if let Some(link) = link
                && relays.receiver_count() < MAX_RELAYS
                && let Ok(socket) = shepherd_socket.connect(frame::COMMAND).await
            {
                // It has a task of its own, so that it delivers the last output after the share has ended.
                let mut share_end = relays.subscribe();
                task::spawn(async move {
                    let overdue = async {
                        let _ = share_end.changed().await;
                        sleep(LAST_OUTPUT_TIMEOUT).await;
                    };
                    tokio::select! { () = relay(link, ticket, socket) => {}, () = overdue => {} }
                });
            }
        }
    }
}

async fn relay(link: Arc<OpenLink>, ticket: u64, socket: UnixStream) {
    let Some((outbound, mut inbound)) = call(link, ticket).await else { return };
    let (reader, mut writer) = frame::split(socket);
    let to_shepherd = async {
        while let Ok(Some(message)) = inbound.message().await {
            // After a failed write, the command's last output is still there to be read.
            let _ = writer.send(message).await;
        }
    };
    let to_coordinator = async {
        forward_output(reader, &outbound).await;
        // The coordinator ends the call once it has read the end.
        std::future::pending().await
    };
    tokio::select! { () = to_shepherd => {}, () = to_coordinator => {} }
}

/// Makes the Serve call. It tries twice, since the connection for data may have broken while it was idle.
async fn call(
    link: Arc<OpenLink>,
    ticket: u64,
) -> Option<(mpsc::Sender<FromCommand>, Streaming<ToCommand>)> {
    let mut broken = None;
    for _ in 0..2 {
        let transport = link.data_connection(broken.as_ref()).await?;
        let (outbound, queued) = mpsc::channel(1);
        outbound.try_send(FromCommand { message: Some(Message::Ticket(ticket)) }).ok()?;
        match ExecClient::new((*transport).clone()).serve(ReceiverStream::new(queued)).await {
            Ok(response) => return Some((outbound, response.into_inner())),
            // A status that the coordinator sent has no source.
            Err(status) if std::error::Error::source(&status).is_none() => return None,
            Err(_) => broken = Some(transport),
        }
    }
    None
}

/// Passes on the shepherd's messages up to `end`. If the connection closes before that, it makes the `end`.
async fn forward_output(mut reader: Reader<FromCommand>, outbound: &mpsc::Sender<FromCommand>) {
    let mut has_started = false;
    while let Some(Ok(message)) = reader.next().await {
        let is_last = matches!(message.message, Some(Message::End(_)));
        if outbound.send(message).await.is_err() || is_last {
            return;
        }
        has_started = true;
    }
    let (exit_code, message) = match has_started {
        true => (Signal::KILL.exit_code(), "the command was killed with the job's ranks"),
        false => (
            EXIT_LAUNCHER.into(),
            "the job's shepherd did not take the command: the job is ending, or it was started \
             before this node was upgraded",
        ),
    };
    let end = Message::End(CommandEnd { exit_code, message: message.into() });
    let _ = outbound.send(FromCommand { message: Some(end) }).await;
}

//! Serves the `Streams.Terminal` call of an attached client, which takes output and sends input.
//! The two directions never wait for each other.

use std::sync::Arc;

use mpictl_proto::v1::{self as pb, from_terminal, to_terminal};
use tokio::sync::mpsc;
use tokio_stream::{Stream, StreamExt};
use tonic::Status;
use tonic::codegen::BoxStream;

use super::relay::{ClientChannels, Relay};

const MAX_INPUT_BYTES: usize = 256 << 10;

/// Makes the caller the job's attached client, and returns the messages for it.
pub fn serve(
    relay: Arc<Relay>,
    number: u32,
    inbound: impl Stream<Item = Result<pb::FromTerminal, Status>> + Send + Unpin + 'static,
) -> Result<BoxStream<pb::ToTerminal>, Status> {
    let ClientChannels { serial, mut output, wanted_changed, end } = relay.open_client(number)?;
    let (replies, outbound) = mpsc::channel(1);
    Ok(super::replies::from_task(outbound, async move {
        let reply = async {
            while let Ok(slot) = replies.reserve().await {
                let message = tokio::select! {
                    biased;
                    () = wanted_changed.notified() => match relay.take_wanted(serial) {
                        Some(wanted) => to_terminal::Message::InputWanted(wanted),
                        None => continue,
                    },
                    output = output.recv() => match output {
                        Some(output) => to_terminal::Message::Output(output),
                        None => return,
                    },
                    () = replies.closed() => return,
                };
                slot.send(Ok(pb::ToTerminal { message: Some(message) }));
            }
        };
        let failure = tokio::select! {
            biased;
            Ok(status) = end => Some(status),
            Err(status) = receive(&relay, inbound) => Some(status),
            () = reply => None,
        };
        relay.close_client(serial);
        drop(output);
        failure.map_or(Ok(()), Err)
    }))
}

/// Passes the client's acknowledgements and input to the relay.
async fn receive(
    relay: &Relay,
    mut inbound: impl Stream<Item = Result<pb::FromTerminal, Status>> + Unpin,
) -> Result<(), Status> {
    let mut logged_unknown = false;
    while let Some(message) = inbound.next().await {
        match message?.message {
            Some(from_terminal::Message::Delivered(batch)) => relay.delivered(batch),
            Some(from_terminal::Message::Input(input)) if input.data.len() > MAX_INPUT_BYTES => {
                return Err(Status::invalid_argument("send input in parts of at most 256 KiB"));
            }
            Some(from_terminal::Message::Input(input)) => relay.input(input),
            Some(from_terminal::Message::Open(_) | from_terminal::Message::OpenAs(_)) => {}
            None if logged_unknown => {}
            None => {
                logged_unknown = true;
                tracing::warn!(
                    "ignoring messages of an unknown kind from a client; upgrade the coordinator"
                );
            }
        }
    }
    Ok(())
}

//! An agent's control link.

use mpictl_common::identity::Identity;
use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_proto::v1::control_server::Control;
use mpictl_proto::v1::{self as pb, from_node::Message};
use prost::Message as _;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::{check_version, opening, wrong_opening};
use crate::Coordinator;
use crate::cluster::{Event, Hello};
use crate::engine::Link;

/// Messages that may wait for one node; past this its link is closed. They share their payloads.
const OUTBOX: usize = 1 << 16;
const MAX_FACTS_BYTES: usize = 64 << 10;

#[tonic::async_trait]
impl Control for Coordinator {
    type LinkStream = BoxStream<pb::ToNode>;

    async fn link(
        &self,
        request: Request<Streaming<pb::FromNode>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let node = Identity::node(&request)?;
        let mut inbound = request.into_inner();
        let Some(Message::Hello(hello)) = opening(&mut inbound).await?.message else {
            return Err(wrong_opening());
        };
        check_version(hello.protocol_version)?;
        let hello = Hello::try_from(hello)?;
        if hello.facts.encoded_len() + hello.incarnation.len() > MAX_FACTS_BYTES {
            return Err(Status::invalid_argument("a node's attributes may take at most 64 KiB"));
        }

        let (outbox, outbound) = mpsc::channel(OUTBOX);
        let (open, mut closed) = oneshot::channel();
        let engine = self.engine.clone();
        // Its own task, so that the engine hears of the link's end even if this call is dropped.
        tokio::spawn(async move {
            let name = node.clone();
            let link = Link { outbox, _open: open };
            let Ok(session) = engine.ask(move |engine| engine.link(name, hello, link)).await else {
                return;
            };
            loop {
                let event = tokio::select! {
                    _ = &mut closed => return,
                    next = inbound.message() => match next {
                        Ok(Some(message)) => match event(&node, message) {
                            None => continue,
                            known => known,
                        },
                        Ok(None) | Err(_) => None,
                    },
                };
                let (name, last) = (node.clone(), event.is_none());
                engine.tell(move |engine| engine.hear_node(&name, session, event)).await;
                if last {
                    return;
                }
            }
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(outbound).map(Ok))))
    }
}

/// Nothing for a message that is malformed, or of a kind that only a later version knows.
fn event(node: &NodeName, message: pb::FromNode) -> Option<Event> {
    let node = node.clone();
    match message.message? {
        Message::Hello(_) => None,
        Message::Ping(heartbeat) => Some(Event::Ping(node, heartbeat)),
        Message::Goodbye(_) => Some(Event::Goodbye(node)),
        Message::News(news) => {
            Some(Event::News(node, AttemptId::try_from(&news.id?).ok()?, news.news?.kind?))
        }
    }
}

//! The `Control` service: one link for each agent, which carries orders one way and news the other.
//! Each of a link's two lanes is a long call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::stream::{self, StreamExt};
use mpictl_common::identity::Identity;
use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::lanes::{Arrivals, Lane, Outbound, Outbox};
use mpictl_common::task;
use mpictl_proto::v1::control_server::Control;
use mpictl_proto::v1::{self as pb, from_node::Message};
use prost::Message as _;
use tokio::sync::oneshot;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::{check_version, first_message, wrong_first_message};
use crate::Coordinator;
use crate::cluster::{Hello, MAX_REASON_CHARS};
use crate::engine::{EngineHandle, NodeLink, NodeMessage};

// The coordinator keeps a node's facts in memory and on disk, so a Hello past these limits is refused.
const MAX_FACTS_BYTES: usize = 64 << 10;
const MAX_CAPABILITIES: usize = 256;
const MAX_CAPABILITY_NAME_BYTES: usize = 64;

/// The urgent lanes that agents have yet to open, by node and name of link. Clones share them.
#[derive(Clone, Default)]
pub struct UnopenedLanes(Arc<Mutex<HashMap<(NodeName, u64), UnopenedLane>>>);

struct UnopenedLane {
    outbound: Outbound<pb::ToNode>,
    /// Hands the lane's incoming messages to the task of its link.
    inbound: oneshot::Sender<Streaming<pb::FromNode>>,
}

impl UnopenedLanes {
    fn lock(&self) -> MutexGuard<'_, HashMap<(NodeName, u64), UnopenedLane>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[tonic::async_trait]
impl Control for Coordinator {
    type LinkStream = BoxStream<pb::ToNode>;
    type UrgentStream = BoxStream<pb::ToNode>;

    async fn link(
        &self,
        request: Request<Streaming<pb::FromNode>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let node = Identity::node(&request)?;
        let mut inbound = request.into_inner();
        let Some(Message::Hello(hello)) = first_message(&mut inbound).await?.message else {
            return Err(wrong_first_message());
        };
        check_version(hello.protocol_version)?;
        let key = hello.link.map(|link| (node.clone(), link));
        let hello = Hello::try_from(hello)?;
        check_sizes(&hello)?;

        let (outbox, lanes) = Outbox::open();
        let (open, opened) = oneshot::channel();
        let unopened = self.unopened_lanes.clone();
        if let Some(key) = key.clone() {
            unopened.lock().insert(key, UnopenedLane { outbound: lanes.urgent, inbound: open });
        }
        let link = Box::pin(serve_link(self.engine.clone(), node, hello, inbound, opened, outbox));
        // The link has its own task, so that the engine hears of its end even if this call is dropped.
        task::spawn(async move {
            link.await;
            if let Some(key) = key {
                unopened.lock().remove(&key);
            }
        });
        Ok(Response::new(Box::pin(lanes.main.map(Ok))))
    }

    async fn urgent(
        &self,
        request: Request<Streaming<pb::FromNode>>,
    ) -> Result<Response<Self::UrgentStream>, Status> {
        let node = Identity::node(&request)?;
        let mut inbound = request.into_inner();
        let Some(Message::UrgentLaneOf(link)) = first_message(&mut inbound).await?.message else {
            return Err(wrong_first_message());
        };
        let ended = || Status::not_found("it has closed the link");
        let lane = self.unopened_lanes.lock().remove(&(node, link)).ok_or_else(ended)?;
        lane.inbound.send(inbound).map_err(|_| ended())?;
        Ok(Response::new(Box::pin(lane.outbound.map(Ok))))
    }
}

fn check_sizes(hello: &Hello) -> Result<(), Status> {
    if let Some(pb::Capabilities { names }) = &hello.facts.capabilities
        && (names.len() > MAX_CAPABILITIES
            || names.iter().any(|name| name.len() > MAX_CAPABILITY_NAME_BYTES))
    {
        return Err(Status::invalid_argument(format!(
            "a node may state at most {MAX_CAPABILITIES} capabilities, each of at most {MAX_CAPABILITY_NAME_BYTES} bytes"
        )));
    }
    if hello.facts.encoded_len() + hello.incarnation.len() > MAX_FACTS_BYTES {
        return Err(Status::invalid_argument("a node's attributes may take at most 64 KiB"));
    }
    Ok(())
}

/// Gives the link to the engine, and passes on the node's messages until either end closes it.
async fn serve_link(
    engine: EngineHandle,
    node: NodeName,
    hello: Hello,
    mut inbound: Streaming<pb::FromNode>,
    opened: oneshot::Receiver<Streaming<pb::FromNode>>,
    outbox: Outbox<pb::ToNode>,
) {
    let (keep_open, mut closed) = oneshot::channel();
    let link = NodeLink { outbox, _keep_open: keep_open };
    let Ok(Some(id)) = engine.open_link(node.clone(), hello, link).await else { return };
    // Each fault is logged once for each link, so that a node cannot flood the log.
    let mut logged = Vec::new();
    let mut urgent = stream::once(opened).flat_map(stream::iter).flatten().fuse();
    let mut arrivals = Arrivals::default();
    loop {
        // The end of the urgent lane is left to the agent, which then makes a new link.
        let (next, lane) = tokio::select! {
            biased;
            _ = &mut closed => return,
            Some(next) = urgent.next() => (Some(next), Lane::Urgent),
            next = inbound.next() => (next, Lane::Main),
        };
        let message = match (next, lane) {
            (Some(Ok(message)), _) => message,
            (_, Lane::Urgent) => continue,
            (_, Lane::Main) => break,
        };
        if !arrivals.admit(message.number, lane) {
            continue;
        }
        match parse(message) {
            Ok(message) => engine.node_spoke(node.clone(), id, message).await,
            Err(fault) if logged.contains(&fault) => {}
            Err(fault) => {
                tracing::warn!(%node, "{fault}");
                logged.push(fault);
            }
        }
    }
    engine.link_closed(node, id).await;
}

/// Why a node's message is dropped. The link stays open, since the node's jobs may be unharmed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum MessageFault {
    #[error("ignoring messages of an unknown kind from a node; upgrade the coordinator")]
    UnknownKind,
    #[error("ignoring malformed messages from a node")]
    Malformed,
}

/// Checks a message that follows the Hello. Protobuf decodes a kind that it does not know as `None`.
fn parse(message: pb::FromNode) -> Result<NodeMessage, MessageFault> {
    match message.message.ok_or(MessageFault::UnknownKind)? {
        Message::Hello(_) | Message::UrgentLaneOf(_) => Err(MessageFault::Malformed),
        Message::Ping(heartbeat) => Ok(NodeMessage::Ping(heartbeat)),
        Message::FreePort(port) => Ok(NodeMessage::FreePort(port)),
        Message::Fault(fault) => {
            Ok(NodeMessage::Fault(fault.chars().take(MAX_REASON_CHARS).collect()))
        }
        Message::Leaving(_) => Ok(NodeMessage::Leaving),
        Message::Goodbye(_) => Ok(NodeMessage::Goodbye),
        Message::News(pb::ShareNews { id, news }) => {
            let id = id.and_then(|id| AttemptId::try_from(&id).ok());
            let (id, news) = id.zip(news).ok_or(MessageFault::Malformed)?;
            Ok(NodeMessage::News(id, Box::new(news.kind.ok_or(MessageFault::UnknownKind)?)))
        }
    }
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::JobId;
    use mpictl_proto::v1::control_client::ControlClient;
    use mpictl_proto::v1::to_node;

    use super::*;

    /// Opens a link as node n1, which states these capabilities and then sends `messages`.
    async fn link(
        coordinator: &Coordinator,
        names: Vec<String>,
        messages: Vec<Option<Message>>,
    ) -> Result<Streaming<pb::ToNode>, Status> {
        let capabilities = Some(pb::Capabilities { names });
        let facts = Some(pb::NodeFacts { capabilities, ..Default::default() });
        let hello = Message::Hello(pb::Hello { facts, ..Default::default() });
        let all = [Some(hello)]
            .into_iter()
            .chain(messages)
            .map(|message| pb::FromNode { message, number: 0 });
        let transport = coordinator.transport(Identity::Node("n1".parse().unwrap()));
        let requests = stream::iter(all).chain(stream::pending());
        Ok(ControlClient::new(transport).link(requests).await?.into_inner())
    }

    #[tokio::test]
    async fn a_hello_with_too_many_or_too_long_capabilities_is_refused() {
        let coordinator = Coordinator::in_memory();
        let names = |count, bytes| vec!["x".repeat(bytes); count];
        link(&coordinator, names(256, 64), Vec::new()).await.unwrap();
        for names in [names(257, 1), names(1, 65)] {
            let refusal = link(&coordinator, names, Vec::new()).await.unwrap_err();
            assert_eq!(refusal.code(), tonic::Code::InvalidArgument);
            assert!(refusal.message().contains("at most 256 capabilities"), "{refusal}");
        }
    }

    #[tokio::test]
    async fn unknown_and_malformed_messages_are_logged_once_for_each_link_which_carries_on() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap()));
        let _logging = tracing::subscriber::set_default(subscriber.finish());

        let coordinator = Coordinator::in_memory();
        let attempt = AttemptId { job: JobId::from_bits(1), attempt: 1 };
        let news = |id| Some(Message::News(pb::ShareNews { id, news: Some(pb::News::default()) }));
        let ping = Some(Message::Ping(pb::Heartbeat::default()));
        let cases = [
            (vec![None, None, ping.clone()], [1, 0]),
            (vec![news(Some(attempt.into())), news(None), news(None), ping], [2, 1]),
        ];
        for (messages, lines_so_far) in cases {
            let mut replies = link(&coordinator, Vec::new(), messages).await.unwrap();
            while !matches!(
                replies.message().await.unwrap().unwrap().message,
                Some(to_node::Message::Pong(_))
            ) {}
            let text = std::fs::read_to_string(log.path()).unwrap();
            let lines = ["unknown kind", "malformed"].map(|words| text.matches(words).count());
            assert_eq!(lines, lines_so_far, "{text}");
        }
    }
}

//! Tests what an agent does when a newer coordinator sends it something that it does not know.

use std::io::{Read, Seek};
use std::sync::Mutex;

use mpictl_common::ids::JobId;
use mpictl_common::{transport, verdict};
use mpictl_proto::v1::control_server::{Control, ControlServer};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response};

use super::*;
use crate::cgroup::Cgroups;
use crate::devices::Devices;
use crate::shares::{NodeContext, SpareSlot};

type ToAgent = Result<pb::ToNode, Status>;

/// A gRPC service that accepts one link, and hands both of its directions to the test.
struct OneLink(Mutex<Option<oneshot::Sender<FakeCoordinator>>>);

#[tonic::async_trait]
impl Control for OneLink {
    type LinkStream = ReceiverStream<ToAgent>;
    type UrgentStream = ReceiverStream<ToAgent>;

    async fn urgent(
        &self,
        _: Request<Streaming<pb::FromNode>>,
    ) -> Result<Response<Self::UrgentStream>, Status> {
        panic!("a link of direct calls needs no urgent lane");
    }

    async fn link(
        &self,
        request: Request<Streaming<pb::FromNode>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let test = self.0.lock().unwrap().take().expect("the agent should keep its first link");
        let (to_agent, outbound) = mpsc::channel(8);
        let _ = test.send(FakeCoordinator { to_agent, from_agent: request.into_inner() });
        Ok(Response::new(ReceiverStream::new(outbound)))
    }
}

/// The coordinator's end of a link to a real `ControlLink` and `ShareSet`.
struct FakeCoordinator {
    to_agent: mpsc::Sender<ToAgent>,
    from_agent: Streaming<pb::FromNode>,
}

impl FakeCoordinator {
    /// Starts the agent of node n1 in a task, and welcomes it.
    async fn with_new_agent() -> Self {
        let context = NodeContext {
            store: None,
            log_dir: None,
            flat_logs: false,
            staging_env: Vec::new(),
            container: None,
            allow_root: false,
            open_files: None,
            devices: Devices::default(),
            cgroups: Cgroups::default(),
            spare: SpareSlot::default(),
            cache: None,
            health: Default::default(),
        };
        let (sender, accepted) = oneshot::channel();
        let service = ControlServer::new(OneLink(Mutex::new(Some(sender))));
        let route = Route::InProcess(transport::boxed(service));
        let watch = LinkWatch::default();
        let mut shares = ShareSet::recover(Arc::new(context), watch.clone()).await.unwrap();
        let mut link = ControlLink::new("n1".parse().unwrap(), route, pb::Hello::default(), watch);
        tokio::spawn(async move { link.keep_connected(&mut shares, None).await });

        let coordinator = accepted.await.unwrap();
        let welcome = pb::Welcome { heartbeat_ms: 60_000, ..Default::default() };
        coordinator.send(Some(to_node::Message::Welcome(welcome))).await;
        coordinator
    }

    async fn send(&self, message: Option<to_node::Message>) {
        self.to_agent.send(Ok(pb::ToNode { message, number: 0 })).await.unwrap();
    }

    async fn order(&self, kind: Option<order::Kind>) {
        let order = pb::ShareOrder { id: Some(share().into()), order: Some(pb::Order { kind }) };
        self.send(Some(to_node::Message::Order(order))).await;
    }

    async fn next_news(&mut self) -> news::Kind {
        loop {
            let message = self.from_agent.message().await.unwrap().unwrap().message;
            if let Some(from_node::Message::News(news)) = message {
                assert_eq!(news.id, Some(share().into()));
                return news.news.unwrap().kind.unwrap();
            }
        }
    }

    /// Orders the share's release, and checks that the agent's next news confirms it.
    async fn release(&mut self) {
        self.order(Some(order::Kind::Release(pb::Release::default()))).await;
        assert_eq!(self.next_news().await, news::Kind::Released(pb::Released {}));
    }
}

fn share() -> AttemptId {
    AttemptId { job: JobId::from_bits(7), attempt: 1 }
}

#[tokio::test]
async fn a_share_that_needs_an_unknown_capability_is_reported_as_broken() {
    let mut coordinator = FakeCoordinator::with_new_agent().await;
    let spec = pb::JobSpec { needs: vec!["log-dir".into(), "newer".into()], ..Default::default() };
    let assign = pb::Assign { spec: Some(spec), ..Default::default() };
    coordinator.order(Some(order::Kind::Assign(assign))).await;

    let verdict = Some(verdict::internal(format!(
        "node n1 cannot run the job: it needs the capability \"newer\", \
         which this agent (mpictl {}) lacks; upgrade the agent",
        env!("CARGO_PKG_VERSION")
    )));
    assert_eq!(
        coordinator.next_news().await,
        news::Kind::Broken(pb::Broken { verdict, never_started: true, may_move: false })
    );
    coordinator.release().await;
}

#[tokio::test]
async fn unknown_orders_and_messages_are_logged_and_the_link_carries_on() {
    let mut log = tempfile::tempfile().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.try_clone().unwrap()).finish();
    let _logging = tracing::subscriber::set_default(subscriber);

    // These bytes are an empty message in field 1000, which no release has defined.
    let newer: &[u8] = &[0xc2, 0x3e, 0];
    let mut coordinator = FakeCoordinator::with_new_agent().await;
    coordinator.order(pb::Order::decode(newer).unwrap().kind).await;
    coordinator.send(pb::ToNode::decode(newer).unwrap().message).await;
    coordinator.release().await;

    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    let order = format!("an order of an unknown kind; upgrade this agent share={}", share());
    assert!(text.contains(&order), "{text}");
    assert!(text.contains("a message of an unknown kind from the coordinator"), "{text}");
}

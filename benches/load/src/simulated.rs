//! An agent that starts nothing. Its ranks "run" through one barrier and finish, and a job of one rank
//! finishes at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::ids::NodeName;
use mpictl_common::transport::{MAX_MESSAGE_BYTES, Route};
use mpictl_common::trust::{JoinToken, Key, enrol_speaking};
use mpictl_common::{collective, plan};
use mpictl_proto::v1::control_client::ControlClient;
use mpictl_proto::v1::{self as pb, RankState, ShareState, from_node, news, order, to_node};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::Result;
use crate::cluster::{Cluster, until};

pub const CORES: u32 = 64;

/// What all simulated agents share.
#[derive(Default)]
pub struct Common {
    pub welcomes: AtomicU64,
    pub released_bytes: AtomicU64,
    /// What nodes bring to a barrier. They take these in turn.
    contributions: Mutex<Vec<Bytes>>,
}

/// A set of simulated agents. Dropping it ends them.
#[derive(Default)]
pub struct SimulatedAgents {
    agents: JoinSet<Result<()>>,
    pub common: Arc<Common>,
}

impl SimulatedAgents {
    pub fn contribute(&self, contributions: Vec<Bytes>) {
        *self.common.contributions.lock().unwrap_or_else(PoisonError::into_inner) = contributions;
    }

    /// Starts agents, all at once, until there are `size`, and waits until each is in service.
    pub async fn grow_to(&mut self, cluster: &Cluster, size: usize) -> Result<()> {
        let (token, welcomes) = (
            cluster.token(size).await?,
            self.common.welcomes.load(Relaxed) + (size - self.agents.len()) as u64,
        );
        let protocol_version = cluster.protocol_version().await?;
        for number in self.agents.len()..size {
            self.agents.spawn(run_agent(
                format!("s{number}").parse()?,
                protocol_version,
                token.clone(),
                self.common.clone(),
            ));
        }
        self.welcomed(welcomes).await
    }

    /// Waits until the agents have been welcomed this many times in all.
    pub async fn welcomed(&self, times: u64) -> Result<()> {
        until("the simulated agents", async || self.common.welcomes.load(Relaxed) >= times).await
    }
}

async fn run_agent(
    name: NodeName,
    protocol_version: u32,
    token: JoinToken,
    common: Arc<Common>,
) -> Result<()> {
    let (key, mut backoff) = (Key::generate()?, Backoff::default());
    let route = loop {
        match enrol_speaking(protocol_version, None, &token, &key, Some(&name)).await {
            Ok(credentials) => break Route::Tls(credentials.into()),
            Err(_) => backoff.pause(LONGEST_PAUSE).await,
        }
    };
    loop {
        let mut welcomed = false;
        let _ = link(&name, protocol_version, &route, &common, &mut welcomed).await;
        if welcomed {
            backoff = Backoff::default();
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}

async fn link(
    name: &NodeName,
    protocol_version: u32,
    route: &Route,
    common: &Common,
    welcomed: &mut bool,
) -> Result<()> {
    let (sender, outbound) = mpsc::unbounded_channel();
    let send =
        |message| sender.send(pb::FromNode { message: Some(message), number: 0 }).or(Err("closed"));
    let facts = pb::NodeFacts {
        host: name.to_string(),
        cores: CORES,
        memory_bytes: 256 << 30,
        allow_root: true,
        ..Default::default()
    };
    send(from_node::Message::Hello(pb::Hello {
        protocol_version,
        facts: Some(facts),
        incarnation: name.to_string(),
        stateful: true,
        ..Default::default()
    }))?;
    let mut client = ControlClient::new(route.connect().await?.transport)
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut inbound = client.link(UnboundedReceiverStream::new(outbound)).await?.into_inner();
    let Some(to_node::Message::Welcome(welcome)) =
        inbound.message().await?.and_then(|first| first.message)
    else {
        return Err("no welcome".into());
    };
    *welcomed = true;
    common.welcomes.fetch_add(1, Relaxed);
    let heartbeat = Duration::from_millis(welcome.heartbeat_ms);
    let (mut pings, mut ranks) = (interval_at(Instant::now() + heartbeat, heartbeat), Vec::new());
    loop {
        tokio::select! {
            _ = pings.tick() => send(from_node::Message::Ping(pb::Heartbeat::default()))?,
            message = inbound.message() => {
                let Some(to_node::Message::Order(pb::ShareOrder { id, order })) = message?.ok_or("closed")?.message else { continue };
                for kind in order.and_then(|order| order.kind).map(|kind| answer_order(kind, &mut ranks, common)).unwrap_or_default() {
                    send(from_node::Message::News(pb::ShareNews { id: id.clone(), news: Some(pb::News { kind: Some(kind) }) }))?;
                }
            }
        }
    }
}

fn answer_order(order: order::Kind, ranks: &mut Vec<u32>, common: &Common) -> Vec<news::Kind> {
    match order {
        order::Kind::Assign(assign) => {
            let plan = assign.plan.unwrap_or_default();
            *ranks = plan::ranks_of(&plan, assign.share).collect();
            if plan::size(&plan) == 1 {
                return vec![report(ShareState::Finished, ranks, RankState::Finished)];
            }
            let all = common.contributions.lock().unwrap_or_else(PoisonError::into_inner);
            let data = all[assign.share as usize % all.len()].clone();
            let id = pb::CollectiveId {
                participants: vec![pb::Participants::default()],
                sequence: 1,
                ..Default::default()
            };
            let reports = [
                report(ShareState::Initialized, &[], RankState::NotStarted),
                report(ShareState::Running, ranks, RankState::Started),
            ];
            reports
                .into_iter()
                .chain(collective::chunks(&id, &data).map(news::Kind::Contribution))
                .collect()
        }
        order::Kind::ReleaseChunk(chunk) => {
            common.released_bytes.fetch_add(chunk.data.len() as u64, Relaxed);
            chunk
                .last
                .then(|| report(ShareState::Finished, ranks, RankState::Finished))
                .into_iter()
                .collect()
        }
        order::Kind::Stop(_) => vec![report(ShareState::ErrorFinished, ranks, RankState::Killed)],
        order::Kind::Release(_) => vec![news::Kind::Released(pb::Released {})],
        _ => Vec::new(),
    }
}

fn report(share: ShareState, ranks: &[u32], state: RankState) -> news::Kind {
    let ended = share >= ShareState::Finished;
    let status = |rank: &u32| pb::RankStatus {
        process: Some(pb::Process { world: 0, rank: *rank }),
        state: state.into(),
        pid: Some(100_000 + rank),
        exit_code: ended.then_some(0),
        barriers: ended.into(),
        later_programs: Some(0),
        cpu_ms: ended.then_some(1000),
        peak_memory_bytes: ended.then_some(1 << 30),
        ..Default::default()
    };
    news::Kind::Report(pb::Report {
        state: share.into(),
        ranks: ranks.iter().map(status).collect(),
        drained: ended,
        ..Default::default()
    })
}

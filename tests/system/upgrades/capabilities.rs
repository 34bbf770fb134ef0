//! A standing coordinator never lets a peer ignore an option that it does not know. These tests speak
//! gRPC themselves, to play a client that is newer and an agent that is older than any real one.

use std::time::Duration;

use mpictl_common::capability;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Credentials, Key, enrol};
use mpictl_proto::PROTOCOL_VERSION;
use mpictl_proto::v1::control_client::ControlClient;
use mpictl_proto::v1::jobs_client::JobsClient;
use mpictl_proto::v1::{self as pb, from_node, order, to_node};
use tokio::runtime::Runtime;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::IntervalStream;
use tonic::Streaming;

use crate::rig::{Cluster, Sandbox, assert_mentions, wait_until};

/// Only a test that fails waits this long.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);

/// Submits a job that runs `true` and lists `needs`, as the cluster's admin.
async fn submit(cluster: &Cluster<'_>, needs: &[&str]) -> Result<String, tonic::Status> {
    let route = Route::Tls(Credentials::load(&cluster.admin_profile()).unwrap().into());
    let spec = pb::JobSpec {
        apps: vec![pb::App { argv: vec!["true".into()], ranks: 1, ..Default::default() }],
        timing: Some(pb::Timing { start_timeout_ms: 600_000, ..Default::default() }),
        detached: true,
        needs: needs.iter().map(ToString::to_string).collect(),
        ..Default::default()
    };
    let request = pb::SubmitRequest {
        request_id: format!("{:032x}", fastrand::u128(..)),
        spec: Some(spec),
        protocol_version: PROTOCOL_VERSION,
    };
    let mut jobs = JobsClient::new(route.connect().await.unwrap().transport);
    Ok(jobs.submit(request).await?.into_inner().job)
}

/// Enrols a node that states these capabilities, and returns what the coordinator sends to it.
async fn join(token: &str, name: &str, capabilities: pb::Capabilities) -> Streaming<pb::ToNode> {
    let (token, key) = (token.trim().parse().unwrap(), Key::generate().unwrap());
    let credentials = enrol(&token, &key, Some(&name.parse().unwrap())).await.unwrap();
    let facts = pb::NodeFacts {
        host: name.to_owned(),
        cores: 4,
        memory_bytes: 1 << 30,
        allow_root: true,
        capabilities: Some(capabilities),
        ..Default::default()
    };
    let hello = pb::Hello {
        protocol_version: PROTOCOL_VERSION,
        facts: Some(facts),
        incarnation: "first".to_owned(),
        ..Default::default()
    };
    let hello = pb::FromNode { message: Some(from_node::Message::Hello(hello)), number: 0 };
    let ping = pb::FromNode {
        message: Some(from_node::Message::Ping(pb::Heartbeat::default())),
        number: 0,
    };
    let pings = IntervalStream::new(tokio::time::interval(Duration::from_secs(1)));
    let outbound = tokio_stream::once(hello).chain(pings.map(move |_| ping.clone()));
    let transport = Route::Tls(credentials.into()).connect().await.unwrap().transport;
    ControlClient::new(transport).link(outbound).await.unwrap().into_inner()
}

/// Returns the id of the next job that the coordinator assigns to the node.
async fn next_assigned_job(inbound: &mut Streaming<pb::ToNode>) -> String {
    let deadline = tokio::time::Instant::now() + ANSWER_TIMEOUT;
    loop {
        let next = tokio::time::timeout_at(deadline, inbound.message()).await;
        let message = next.expect("a job is assigned").unwrap().expect("the link stays open");
        if let Some(to_node::Message::Order(pb::ShareOrder { id, order })) = message.message
            && let Some(order::Kind::Assign(_)) = order.unwrap().kind
        {
            return id.unwrap().job;
        }
    }
}

#[test]
fn a_job_that_needs_an_unknown_capability_is_refused_by_its_name() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();

    let refusal = runtime.block_on(submit(&cluster, &["log-dir", "time-travel"])).unwrap_err();
    assert_mentions(refusal.message(), &["needs time-travel,", "upgrade the coordinator"]);
    assert_eq!(admin.json("status"), serde_json::json!([]));

    let job = runtime.block_on(submit(&cluster, &["log-dir"])).unwrap();
    admin.mpictl("wait").arg(job).succeed();
}

#[test]
fn a_job_is_placed_only_on_a_node_that_has_what_it_needs() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let admin = cluster.admin();
    let mut capabilities = capability::own();
    capabilities.names.retain(|name| name != "log-dir");
    let mut to_n1 = runtime.block_on(join(&cluster.token(""), "n1", capabilities));
    wait_until("n1 to be in service", || admin.json("nodes")[0]["state"] == "INITIALIZED");

    let refused = admin.run("--log-dir logs true").finish();
    let ended = admin.assert_failed(&refused, 125, "unschedulable");
    assert_mentions(ended.message(), &["its agent lacks log-dir"]);

    // Nodes are filled in order of name, so n1 would get this job if it could.
    cluster.add_agent("n2", "");
    assert_eq!(admin.run("--log-dir logs printenv MPICTL_NODE").succeed(), "n2\n");

    let plain = admin.detach("", "true");
    assert_eq!(runtime.block_on(next_assigned_job(&mut to_n1)), plain);
}

#[test]
fn exec_is_refused_beside_a_rank_whose_agent_lacks_it() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let cluster = Cluster::with_agents(&sandbox, 0);
    let admin = cluster.admin();
    let mut capabilities = capability::own();
    capabilities.names.retain(|name| name != "exec");
    let mut to_n1 = runtime.block_on(join(&cluster.token(""), "n1", capabilities));
    wait_until("n1 to be in service", || admin.json("nodes")[0]["state"] == "INITIALIZED");
    let job = admin.detach("", "true");
    assert_eq!(runtime.block_on(next_assigned_job(&mut to_n1)), job);

    // The job never gets past STARTING, for which the command would first wait.
    let start = pb::StartCommand { job, argv: vec!["true".into()], ..Default::default() };
    let request = pb::ToCommand { message: Some(pb::to_command::Message::Start(start)) };
    let route = Route::Tls(Credentials::load(&cluster.admin_profile()).unwrap().into());
    let refusal = runtime.block_on(async {
        let mut exec = pb::exec_client::ExecClient::new(route.connect().await.unwrap().transport);
        exec.run(tokio_stream::once(request)).await.unwrap_err()
    });
    assert_mentions(refusal.message(), &["node n1 lacks exec", "upgrade the agent"]);
}

//! `/api/cluster`: the nodes, the live jobs and one page of the ended jobs.

use std::cmp::Reverse;
use std::collections::HashSet;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use mpictl_common::states::State as _;
use mpictl_common::wording;
use mpictl_proto::v1::{self as pb, JobState, NodeState};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::job::Summary;
use super::{HttpError, Page};
use crate::cluster::{EndedFrom, JobQuery, Search, Time};

const ENDED_JOBS: u32 = 100;
/// The most nodes, the most running jobs and the most waiting jobs that are sent.
const MAX_ROWS: usize = 500;
const MAX_SEARCH_BYTES: usize = 1024;

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct ClusterQuery {
    search: String,
    /// These two are an [`EndedFrom`].
    until: Option<u64>,
    skip: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cluster {
    now: u64,
    viewer: Option<String>,
    /// Whether this coordinator makes links.
    links: bool,
    totals: Totals,
    nodes: Vec<Node>,
    /// Those that run, newest first. Then the queue in its order, and the last to end.
    jobs: Vec<Summary>,
    left_out: LeftOut,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Totals {
    /// These two leave out lost nodes.
    nodes: usize,
    cores: u64,
    /// What a new job could have, so only nodes in service count.
    free_cores: u64,
    running: usize,
}

#[derive(Serialize)]
struct LeftOut {
    nodes: usize,
    running: usize,
    waiting: u64,
    ended: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    name: String,
    state: &'static str,
    jobs: u32,
    cores: u32,
    free_cores: u32,
    memory: u64,
    free_memory: u64,
    /// Why it is drained. Only the holder of a link is told.
    reason: Option<String>,
}

pub async fn serve(
    State(page): State<Page>,
    headers: HeaderMap,
    Query(ClusterQuery { search, until, skip }): Query<ClusterQuery>,
) -> Result<Json<Cluster>, HttpError> {
    if search.len() > MAX_SEARCH_BYTES {
        return Err(Status::invalid_argument(format!(
            "a filter has at most {MAX_SEARCH_BYTES} bytes"
        ))
        .into());
    }
    let (viewer, engine) = (page.viewer(&headers), &page.coordinator.engine);
    let query = JobQuery {
        request: pb::ListRequest {
            ended_limit: ENDED_JOBS,
            waiting_limit: Some(MAX_ROWS as u32),
            filter: None,
        },
        caller: None,
        search: Search::new(&search, viewer.clone()),
        ended_from: EndedFrom { until: until.map(Time), skip: skip as usize },
    };
    // A job's end is stored before it is shown, so this order misses no job.
    let (live, waiting_left_out) = engine.live_jobs(query.clone()).await?;
    let (ended, ended_left_out) = page.coordinator.store.latest_ended(query).await?;
    let ended_ids: HashSet<_> = ended.iter().map(|job| &job.id).collect();
    let live = live.iter().filter(|job| !job.state().is_final() && !ended_ids.contains(&job.id));
    let (mut waiting, mut running): (Vec<_>, Vec<_>) =
        live.partition(|job| job.state() == JobState::Pending);
    waiting
        .sort_by_key(|job| (job.queue_position.unwrap_or(u32::MAX), job.submitted_at_ms, &job.id));
    running.sort_by_key(|job| (Reverse(job.submitted_at_ms), &job.id));

    let mut nodes = engine.nodes().await?;
    // Nodes in trouble come first, so that they are among those shown.
    nodes.sort_by_key(|node| node.state() == NodeState::Initialized);
    let left_out = LeftOut {
        nodes: nodes.len().saturating_sub(MAX_ROWS),
        running: running.len().saturating_sub(MAX_ROWS),
        waiting: waiting_left_out,
        ended: ended_left_out,
    };
    let Time(now) = engine.now().await?;
    let jobs = running.into_iter().take(MAX_ROWS).chain(waiting).chain(&ended);
    Ok(Json(Cluster {
        now,
        links: page.links.is_some(),
        totals: totals(&nodes, engine.running_count().await?),
        nodes: nodes.iter().take(MAX_ROWS).map(|it| node(it, viewer.is_some())).collect(),
        jobs: jobs.map(|job| Summary::new(job, viewer.as_ref(), now)).collect(),
        viewer: viewer.map(|viewer| viewer.to_string()),
        left_out,
    }))
}

fn totals(nodes: &[pb::NodeStatus], running: usize) -> Totals {
    let alive = || nodes.iter().filter(|node| node.state() != NodeState::Lost);
    let in_service = nodes.iter().filter(|node| node.state() == NodeState::Initialized);
    Totals {
        nodes: alive().count(),
        cores: alive().flat_map(|node| &node.facts).map(|it| u64::from(it.cores)).sum(),
        free_cores: in_service.map(|node| u64::from(node.free_cores)).sum(),
        running,
    }
}

fn node(node: &pb::NodeStatus, has_link: bool) -> Node {
    let (cores, memory) =
        node.facts.as_ref().map_or((0, 0), |facts| (facts.cores, facts.memory_bytes));
    Node {
        name: node.name.clone(),
        state: node.state().name(),
        jobs: node.jobs,
        cores,
        free_cores: node.free_cores,
        memory,
        free_memory: node.free_memory_bytes,
        reason: wording::drain_reason(node).filter(|_| has_link),
    }
}

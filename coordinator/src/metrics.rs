//! Serves figures for Prometheus. No label names a job or a user, and only a drained node has a series of
//! its own, so the number of series is bounded.

use axum::Router;
use axum::extract::State as Given;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use mpictl_common::states::State;
use mpictl_common::verdict::reason_name;
use mpictl_proto::v1::{JobState, JobStatus, NodeState, NodeStatus};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::Coordinator;

type Label = [(&'static str, String); 1];

/// Counts the jobs that have ended since the coordinator started. Clones share the counts.
#[derive(Clone)]
pub struct JobTotals {
    ended: Family<Label, Counter>,
    waits: Histogram,
}

impl Default for JobTotals {
    fn default() -> Self {
        Self {
            ended: Family::default(),
            waits: Histogram::new(exponential_buckets(0.001, 4.0, 14)),
        }
    }
}

impl JobTotals {
    pub fn job_ended(&self, job: &JobStatus) {
        let reason = job.verdict.as_ref().and_then(reason_name);
        self.ended.get_or_create(&[("reason", reason.unwrap_or_else(|| "none".into()))]).inc();
        if let Some(started) = job.started_at_ms {
            self.waits.observe(started.saturating_sub(job.submitted_at_ms) as f64 / 1000.0);
        }
    }
}

/// Everything that one scrape shows, as the engine had it at one moment.
pub struct MetricsSnapshot {
    pub totals: JobTotals,
    pub nodes: Vec<NodeStatus>,
    /// The summaries of the live jobs.
    pub jobs: Vec<JobStatus>,
}

impl MetricsSnapshot {
    /// Writes the figures in the OpenMetrics text format.
    fn render(&self) -> Result<String, std::fmt::Error> {
        let Self { totals, nodes, jobs } = self;
        let mut registry = Registry::with_prefix("mpictl");
        let node_states =
            [NodeState::Initialized, NodeState::Draining, NodeState::Suspect, NodeState::Lost];
        registry.register(
            "nodes",
            "Nodes by state",
            by_state(node_states, nodes.iter().map(NodeStatus::state)),
        );
        registry.register("node_drained", "Each drained node, by whom and why", drained(nodes));
        let job_states = [JobState::Pending, JobState::Starting, JobState::Running];
        registry.register(
            "jobs",
            "Live jobs by state",
            by_state(job_states, jobs.iter().map(JobStatus::state)),
        );
        let alive = || nodes.iter().filter(|node| node.state() != NodeState::Lost);
        let facts = || alive().filter_map(|node| node.facts.as_ref());
        let running = jobs.iter().filter(|job| job.state() == JobState::Running);
        for (name, help, value) in [
            (
                "cores",
                "Cores of the nodes that are not lost",
                facts().map(|it| f64::from(it.cores)).sum(),
            ),
            (
                "cores_free",
                "Those that no job has booked",
                alive().map(|it| f64::from(it.free_cores)).sum(),
            ),
            (
                "memory_bytes",
                "Memory of the nodes that are not lost",
                facts().map(|it| it.memory_bytes as f64).sum(),
            ),
            (
                "memory_free_bytes",
                "What no job has booked",
                alive().map(|it| it.free_memory_bytes as f64).sum(),
            ),
            (
                "ranks_running",
                "Ranks in the first world of running jobs",
                running.map(|it| f64::from(it.size)).sum(),
            ),
        ] {
            // An empty sum is minus zero.
            registry.register(name, help, ConstGauge::new(f64::abs(value)));
        }
        registry.register("jobs_ended", "Jobs that have ended, by reason", totals.ended.clone());
        registry.register(
            "job_wait_seconds",
            "From submission to running, for ended jobs",
            totals.waits.clone(),
        );
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
    }
}

/// Makes a gauge for each of `states`, which counts how often it occurs in `each`.
fn by_state<S: State + PartialEq + Copy, const N: usize>(
    states: [S; N],
    each: impl Iterator<Item = S> + Clone,
) -> Family<Label, Gauge> {
    let family = Family::<Label, Gauge>::default();
    for state in states {
        let count = each.clone().filter(|it| *it == state).count();
        family.get_or_create(&[("state", state.name().to_owned())]).set(count as i64);
    }
    family
}

/// Makes a series for each drain of a node, by an admin or by its own agent.
fn drained(nodes: &[NodeStatus]) -> Family<[(&'static str, String); 3], Gauge> {
    let family = Family::<_, Gauge>::default();
    for node in nodes {
        let fault = Some(&node.fault).filter(|fault| !fault.is_empty());
        for (by, reason) in [("admin", node.drain_reason.as_ref()), ("agent", fault)] {
            let Some(reason) = reason else { continue };
            // These would end the label or the line.
            let reason = reason.replace('"', "'").replace('\\', "/").replace(char::is_control, " ");
            let labels = [("node", node.name.clone()), ("by", by.to_owned()), ("reason", reason)];
            family.get_or_create(&labels).set(1);
        }
    }
    family
}

pub fn router(coordinator: Coordinator) -> Router {
    Router::new().route("/metrics", get(scrape)).with_state(coordinator)
}

async fn scrape(Given(coordinator): Given<Coordinator>) -> Result<impl IntoResponse, StatusCode> {
    let snapshot =
        coordinator.engine.metrics().await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    let text = snapshot.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    ))
}

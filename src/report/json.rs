//! Defines the JSON of `status`, `nodes` and `--result-file`. Scripts depend on it, so keys are
//! only ever added. Every key is always present, and what is not known is null.

use std::collections::BTreeMap;

use mpictl_common::ids::ProcessId;
use mpictl_common::verdict::{exit_code, reason_name};
use mpictl_common::wording::{drain_reason, enforcement_name, state_name};
use mpictl_proto::v1::{
    ArrayStatus, ClientState, JobState, JobStatus, NodeState, NodeStatus, RankState, RankStatus,
    Reservation, ShareState, ShareStatus,
};
use serde::Serialize;

use crate::failure::Failure;

/// A job, as `status --json` and `--result-file` give it.
#[derive(Serialize)]
pub struct JobJson<'a> {
    id: Option<&'a str>,
    name: Option<&'a str>,
    user: Option<&'a str>,
    state: &'static str,
    exit_code: Option<u32>,
    reason: Option<String>,
    message: Option<&'a str>,
    progress: Option<&'a str>,
    notices: &'a [String],
    attempt: Option<u32>,
    size: u32,
    command: Option<Vec<String>>,
    truncated: bool,
    submitted_at: Option<String>,
    started_at: Option<String>,
    ended_at: Option<String>,
    checkpoint_saved_at: Option<String>,
    partial_results: bool,
    detached: Option<bool>,
    application_id: Option<&'a str>,
    tracking_url: Option<&'a str>,
    priority: i32,
    queue_position: Option<u32>,
    expected_start: Option<String>,
    reserved: Option<ReservedJson>,
    array: Option<ArrayJson<'a>>,
    member_of: Option<&'a str>,
    index: Option<u32>,
    nodes: Option<Vec<ShareJson<'a>>>,
    ranks: Option<Vec<RankJson<'a>>>,
}

#[derive(Serialize)]
struct ReservedJson {
    cores: u64,
    memory_bytes: u64,
    gpus: u64,
    timeout_ms: Option<u64>,
}

/// An array's members. In a list, `live` and `failures` are null.
#[derive(Serialize)]
struct ArrayJson<'a> {
    members: u32,
    running: u32,
    finished: u32,
    failed: u32,
    live: Option<&'a [u32]>,
    failures: Option<Vec<FailureJson>>,
}

#[derive(Serialize)]
struct FailureJson {
    index: u32,
    exit_code: u32,
}

/// An entry of a job's `nodes`: the job's share on one node.
#[derive(Serialize)]
struct ShareJson<'a> {
    name: &'a str,
    state: &'static str,
    node_state: Option<&'static str>,
    enforcement: &'static str,
}

/// An entry of a job's `ranks`.
#[derive(Serialize)]
struct RankJson<'a> {
    world: u32,
    rank: u32,
    node: &'a str,
    pid: Option<u32>,
    state: Option<&'static str>,
    exit_code: Option<u32>,
    died: bool,
    barriers: u64,
    cpu_ms: Option<u64>,
    peak_memory_bytes: Option<u64>,
}

/// A node, as `nodes --json` gives it.
#[derive(Serialize)]
pub struct NodeJson<'a> {
    name: &'a str,
    host: String,
    address: String,
    state: &'static str,
    reason: Option<String>,
    cores: u32,
    free_cores: u32,
    memory_bytes: u64,
    free_memory_bytes: u64,
    gpus: u32,
    free_gpus: u32,
    jobs: u32,
    enforcement: &'static str,
    only_user: Option<String>,
    allow_root: bool,
    attributes: BTreeMap<String, String>,
}

/// Renders a value as indented JSON, with every character that could control a terminal escaped.
pub fn render(value: &impl Serialize) -> Result<String, Failure> {
    let text = serde_json::to_string_pretty(value).map_err(Failure::launcher)?;
    // The serializer has escaped only the control characters below the space.
    let is_raw = |c: char| c > ' ' && crate::console::is_terminal_control(c);
    Ok(text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        match is_raw(c) {
            true => safe += &format!("\\u{:04x}", u32::from(c)),
            false => safe.push(c),
        }
        safe
    }))
}

/// Converts a job for a list, where its nodes and ranks are null.
pub fn summary(job: &JobStatus) -> JobJson<'_> {
    let verdict = job.verdict.as_ref();
    let command = job.command.iter().map(|word| String::from_utf8_lossy(word).into_owned());
    JobJson {
        id: non_empty(&job.id),
        name: non_empty(&job.name),
        user: non_empty(&job.user),
        state: state_name::<JobState>(job.state),
        exit_code: verdict.map(|verdict| exit_code(verdict).into()),
        reason: verdict.and_then(reason_name),
        message: verdict.and_then(|verdict| non_empty(&verdict.message)),
        progress: non_empty(&job.progress),
        notices: &job.notices,
        attempt: (job.attempt > 0).then_some(job.attempt),
        size: job.size,
        command: (!job.command.is_empty()).then(|| command.collect()),
        truncated: job.truncated,
        submitted_at: time(Some(job.submitted_at_ms)),
        started_at: time(job.started_at_ms),
        ended_at: time(job.ended_at_ms),
        checkpoint_saved_at: time(job.checkpoint_saved_at_ms),
        partial_results: job.has_partial_results,
        detached: job.client.map(|client| client.state != i32::from(ClientState::Attached)),
        application_id: job.application.as_ref().and_then(|it| non_empty(&it.id)),
        tracking_url: job.application.as_ref().and_then(|it| non_empty(&it.tracking_url)),
        priority: job.priority,
        queue_position: job.queue_position,
        expected_start: time(job.expected_start_ms),
        reserved: job.reserved.map(|Reservation { cores, memory_bytes, gpus, timeout_ms }| {
            ReservedJson { cores, memory_bytes, gpus, timeout_ms }
        }),
        array: job.array.as_ref().map(array_counts),
        member_of: job.membership.as_ref().map(|it| it.array.as_str()),
        index: job.membership.as_ref().map(|it| it.index),
        nodes: None,
        ranks: None,
    }
}

/// Converts a job, with its nodes and ranks.
pub fn job(job: &JobStatus) -> JobJson<'_> {
    let mut ranks: Vec<_> =
        job.shares.iter().flat_map(|on| on.ranks.iter().map(|status| rank(status, on))).collect();
    ranks.sort_unstable_by_key(|rank| (rank.world, rank.rank));
    JobJson {
        nodes: Some(job.shares.iter().map(share).collect()),
        ranks: Some(ranks),
        array: job.array.as_ref().map(array),
        ..summary(job)
    }
}

pub fn node(node: &NodeStatus) -> NodeJson<'_> {
    let facts = node.facts.clone().unwrap_or_default();
    NodeJson {
        name: &node.name,
        state: state_name::<NodeState>(node.state),
        reason: drain_reason(node),
        cores: facts.cores,
        free_cores: node.free_cores,
        memory_bytes: facts.memory_bytes,
        free_memory_bytes: node.free_memory_bytes,
        gpus: facts.gpus,
        free_gpus: node.free_gpus,
        jobs: node.jobs,
        enforcement: enforcement_name(facts.enforcement),
        host: facts.host,
        address: facts.address,
        only_user: facts.only_user,
        allow_root: facts.allow_root,
        attributes: facts.attributes.into_iter().collect(),
    }
}

fn array_counts(array: &ArrayStatus) -> ArrayJson<'_> {
    let ArrayStatus { members, running, finished, failed, .. } = *array;
    ArrayJson { members, running, finished, failed, live: None, failures: None }
}

fn array(array: &ArrayStatus) -> ArrayJson<'_> {
    let failures =
        array.failures.iter().map(|it| FailureJson { index: it.index, exit_code: it.exit_code });
    ArrayJson { live: Some(&array.live), failures: Some(failures.collect()), ..array_counts(array) }
}

fn share(share: &ShareStatus) -> ShareJson<'_> {
    ShareJson {
        name: &share.node,
        state: state_name::<ShareState>(share.state),
        node_state: share.node_state.map(state_name::<NodeState>),
        enforcement: enforcement_name(share.enforcement),
    }
}

fn rank<'a>(rank: &RankStatus, share: &'a ShareStatus) -> RankJson<'a> {
    let process = ProcessId::from(rank.process);
    RankJson {
        world: process.world,
        rank: process.rank,
        node: &share.node,
        pid: rank.pid,
        state: (rank.state != i32::from(RankState::NotStarted))
            .then(|| state_name::<RankState>(rank.state)),
        exit_code: rank.exit_code,
        died: rank.died,
        barriers: rank.barriers,
        cpu_ms: rank.cpu_ms,
        peak_memory_bytes: rank.peak_memory_bytes,
    }
}

fn non_empty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

/// Formats milliseconds since the Unix epoch as RFC 3339, in UTC. Zero means that the time is not
/// known.
pub(super) fn time(ms: Option<u64>) -> Option<String> {
    let ms = ms.filter(|ms| *ms > 0)?.try_into().ok()?;
    Some(format!("{:.3}", jiff::Timestamp::from_millisecond(ms).ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, to_value};

    use super::*;

    #[test]
    fn what_is_not_known_is_null_and_not_missing() {
        let share = ShareStatus { ranks: vec![RankStatus::default()], ..ShareStatus::default() };
        let status =
            JobStatus { submitted_at_ms: 1500, shares: vec![share], ..JobStatus::default() };
        let value = to_value(job(&status)).unwrap();
        for key in ["/exit_code", "/reason", "/message", "/ranks/0/pid", "/ranks/0/state"] {
            assert_eq!(value.pointer(key), Some(&Value::Null), "{key}");
        }
        assert_eq!(value["state"], "PENDING");
        assert_eq!(value["nodes"][0]["state"], "ASSIGNED");
        assert_eq!(value["submitted_at"], "1970-01-01T00:00:01.500Z");
    }
}

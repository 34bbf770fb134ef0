//! Builds the JSON that `page.js` reads. It may change at any time, so scripts use `mpictl status
//! --json`.

use mpictl_common::identity::Caller;
use mpictl_common::ids::ProcessId;
use mpictl_common::states::State;
use mpictl_proto::v1 as pb;
use serde_json::{Value, json};

/// The most ranks that are sent. The page says so when a job has more.
const MAX_RANKS: usize = 65_536;

/// Sums up the nodes that are not lost, and counts the running jobs.
pub fn totals(nodes: &[pb::NodeStatus], jobs: &[pb::JobStatus]) -> Value {
    let alive = || nodes.iter().filter(|node| node.state() != pb::NodeState::Lost);
    json!({
        "nodes": alive().count(),
        "cores": alive().flat_map(|node| &node.facts).map(|it| u64::from(it.cores)).sum::<u64>(),
        "freeCores": alive().map(|node| u64::from(node.free_cores)).sum::<u64>(),
        "running": jobs.iter().filter(|job| job.state() == pb::JobState::Running).count(),
    })
}

pub fn node(node: &pb::NodeStatus) -> Value {
    let (cores, memory) =
        node.facts.as_ref().map_or((0, 0), |facts| (facts.cores, facts.memory_bytes));
    json!({
        "name": node.name, "state": node.state().name(), "jobs": node.jobs,
        "cores": cores, "freeCores": node.free_cores, "memory": memory, "freeMemory": node.free_memory_bytes,
    })
}

/// Describes a job. The `private` part is filled in only for its owner or an admin.
pub fn job(job: &pb::JobStatus, viewer: Option<&Caller>) -> Value {
    let ranks = job.shares.iter().flat_map(|share| {
        share.ranks.iter().map(move |rank| (ProcessId::from(rank.process), share, rank))
    });
    let mut ranks: Vec<_> = ranks.collect();
    ranks.sort_unstable_by_key(|(process, ..)| *process);
    let row = |(process, share, rank): &(ProcessId, &pb::ShareStatus, &pb::RankStatus)| {
        json!([
            process.to_string(),
            share.node,
            rank.state().name(),
            rank.cpu_ms,
            rank.peak_memory_bytes
        ])
    };
    let private = viewer.filter(|viewer| viewer.may_touch(&job.user)).map(|_| {
        let (start, is_cut) = crate::summary::start_of_command(&job.command);
        let words = start.iter().map(|word| String::from_utf8_lossy(word));
        let command: Vec<_> = words.chain(is_cut.then(|| "…".into())).collect();
        json!({
            "name": job.name,
            "command": command.join(" "),
            "progress": job.progress,
            "exitCode": job.verdict.as_ref().map(|verdict| verdict.exit_code),
            "verdict": job.verdict.as_ref().map(|verdict| &verdict.message),
        })
    });
    json!({
        "id": job.id, "user": job.user, "state": job.state().name(), "size": job.size,
        "started": job.started_at_ms, "ended": job.ended_at_ms,
        "ranks": ranks.iter().take(MAX_RANKS).map(row).collect::<Value>(),
        "private": private,
    })
}

pub fn piece(response: &pb::LogsResponse) -> Option<Value> {
    let piece = response.piece.as_ref().filter(|piece| !piece.data.is_empty())?;
    let rank = ProcessId::from(piece.process).to_string();
    Some(
        json!({ "rank": rank, "stderr": piece.stream() == pb::StreamKind::Stderr, "text": String::from_utf8_lossy(&piece.data) }),
    )
}

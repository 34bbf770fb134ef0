//! `/api/jobs/JOB`: one job with its ranks and samples. Its summary is also a row of the lists.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use mpictl_common::identity::Caller;
use mpictl_common::ids::ProcessId;
use mpictl_common::states::State as _;
use mpictl_common::verdict::{self, Culprit};
use mpictl_common::wording::{self, Fact, PlacedRank};
use mpictl_proto::v1::{self as pb, RankState};
use serde::{Deserialize, Serialize, Serializer};

use super::samples::Point;
use super::{HttpError, Page, parse_job};
use crate::cluster::{Load, Time};

/// The most ranks that are sent. The page says so when a job has more.
pub const MAX_RANKS: usize = 65_536;
/// The most live members, and the most failed members, of an array that are sent.
const MAX_MEMBERS: usize = 100;

#[derive(Deserialize)]
pub struct JobQuery {
    /// The rank that the reader has chosen.
    rank: Option<String>,
}

#[derive(Serialize)]
pub struct Summary {
    id: String,
    /// Its id, or `ARRAY_INDEX` for a member of an array.
    label: String,
    user: String,
    state: &'static str,
    size: u32,
    attempt: u32,
    started: Option<u64>,
    ended: Option<u64>,
    /// How long it has run, by the coordinator's clock.
    time: Option<String>,
    /// Its place in the queue, and the counts of an array's members, in words.
    queue: Option<String>,
    members: Option<String>,
    /// Only the job's owner or an admin gets this.
    private: Option<Private>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Private {
    name: String,
    command: String,
    progress: String,
    exit_code: Option<u32>,
    verdict: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Job<'a> {
    #[serde(flatten)]
    summary: Summary,
    facts: Vec<Fact>,
    ranks: Vec<RankRow<'a>>,
    rank_count: usize,
    /// Whether the job has the chosen rank, and that rank's row once it is placed.
    has_rank: bool,
    chosen: Option<RankRow<'a>>,
    /// The rank that failed first.
    failed_rank: Option<String>,
    array: Option<Members>,
    samples: Vec<Point>,
    rank_samples: Vec<Point>,
}

/// Indices of an array's members.
#[derive(Serialize)]
struct Members {
    live: Vec<u32>,
    failed: Vec<u32>,
}

/// A rank, written as the array that `Rank` in `page/api.js` describes.
struct RankRow<'a>(&'a PlacedRank<'a>);

pub async fn serve(
    State(page): State<Page>,
    headers: HeaderMap,
    Path(job): Path<String>,
    Query(query): Query<JobQuery>,
) -> Result<Response, HttpError> {
    let (id, viewer) = (parse_job(&job)?, page.viewer(&headers));
    let mut status = page.coordinator.find_job(id, true).await?;
    let Time(now) = page.coordinator.engine.now().await?;
    let summary = Summary::new(&status, viewer.as_ref(), now);
    if summary.private.is_none() {
        status = public_part(status);
    }
    status.command = crate::summary::start_of_command(&status.command).0;
    let ranks = wording::sorted_ranks(&status);
    let process = query.rank.and_then(|rank| rank.parse::<ProcessId>().ok());
    let chosen = ranks.iter().find(|rank| Some(rank.process) == process);
    let is_planned =
        |it: ProcessId| it.world == 0 && it.rank < status.size && status.array.is_none();
    let mut facts = wording::facts(&status, &ranks, &status.notices, now);
    facts.extend(
        page.coordinator
            .log_history
            .missing(&status)
            .filter(|_| summary.private.is_some())
            .map(|text| ("Output", text)),
    );
    let shares = wording::share_groups(&status.shares).into_iter();
    facts.extend(shares.map(|group| ("Nodes", format!("{}: {}", group.members, group.state))));
    let (samples, rank_samples) = page.samples.of(id, process);
    let job = Job {
        summary,
        facts,
        ranks: ranks.iter().take(MAX_RANKS).map(RankRow).collect(),
        rank_count: ranks.len(),
        has_rank: chosen.is_some() || process.is_some_and(is_planned),
        chosen: chosen.map(RankRow),
        failed_rank: failed_rank(&status, &ranks).map(|rank| rank.to_string()),
        array: status.array.as_ref().map(|array| Members {
            live: array.live.iter().copied().take(MAX_MEMBERS).collect(),
            failed: array.failures.iter().map(|it| it.index).take(MAX_MEMBERS).collect(),
        }),
        samples,
        rank_samples,
    };
    Ok(Json(job).into_response())
}

impl Summary {
    pub fn new(job: &pb::JobStatus, viewer: Option<&Caller>, now_ms: u64) -> Self {
        let private = viewer.filter(|viewer| viewer.may_touch(&job.user)).map(|_| {
            let (command, is_cut) = crate::summary::start_of_command(&job.command);
            let command = wording::command(&pb::JobStatus { command, ..Default::default() });
            Private {
                name: job.name.clone(),
                command: if is_cut { command + " …" } else { command },
                progress: job.progress.clone(),
                exit_code: job.verdict.as_ref().map(verdict::exit_code).map(u32::from),
                verdict: job.verdict.as_ref().map(|verdict| verdict.message.clone()),
            }
        });
        Self {
            id: job.id.clone(),
            label: wording::job_name(job),
            user: job.user.clone(),
            state: job.state().name(),
            size: job.size,
            attempt: job.attempt,
            started: job.started_at_ms,
            ended: job.ended_at_ms,
            time: wording::run_time(job, now_ms),
            queue: wording::place_in_queue(job, now_ms),
            members: job.array.as_ref().map(wording::members),
            private,
        }
    }
}

/// Keeps only states, times and usage, which anyone who reaches the page may see.
fn public_part(job: pb::JobStatus) -> pb::JobStatus {
    let mut shares = job.shares;
    for rank in shares.iter_mut().flat_map(|share| &mut share.ranks) {
        (rank.pid, rank.exit_code) = (None, None);
    }
    pb::JobStatus {
        id: job.id,
        user: job.user,
        state: job.state,
        size: job.size,
        attempt: job.attempt,
        submitted_at_ms: job.submitted_at_ms,
        started_at_ms: job.started_at_ms,
        ended_at_ms: job.ended_at_ms,
        queue_position: job.queue_position,
        expected_start_ms: job.expected_start_ms,
        array: job.array,
        membership: job.membership,
        shares,
        ..Default::default()
    }
}

/// Finds the failed rank that the verdict names, or else the lowest that has failed.
fn failed_rank(job: &pb::JobStatus, ranks: &[PlacedRank<'_>]) -> Option<ProcessId> {
    let mut failed = ranks.iter().filter(|rank| rank.status.state() == RankState::ErrorFinished);
    let message = job.verdict.as_ref().map_or(&job.progress, |verdict| &verdict.message);
    let is_named = |&&PlacedRank { process, status, share }: &&PlacedRank<'_>| {
        let culprit = |node| Culprit { process, node: &node, pid: status.pid() }.to_string();
        share.node.parse().is_ok_and(|node| message.contains(&culprit(node)))
    };
    failed.clone().find(is_named).or(failed.next()).map(|rank| rank.process)
}

impl Serialize for RankRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let PlacedRank { process, status, share } = self.0;
        let load = Load::of(status);
        let row = (
            format_args!("{process}"),
            &share.node,
            status.state().name(),
            status.cpu_ms,
            status.peak_memory_bytes,
            load.map(|load| load.cores),
            load.map(|load| load.memory_bytes),
            status.pid,
            status.exit_code,
        );
        row.serialize(serializer)
    }
}

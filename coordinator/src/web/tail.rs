//! `/api/jobs/JOB/logs`: the last lines of a job's output as text, in one answer. It serves programs, and the
//! page itself reads by offset.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use futures_util::TryStreamExt;
use mpictl_common::ids::ProcessId;
use mpictl_proto::v1 as pb;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{HttpError, Page};

const TAIL_LINES: u64 = 200;
/// How much of the newest output is sent.
const MAX_LOG_BYTES: usize = 512 << 10;
/// How much output is read, at most, to find the newest.
const MAX_READ_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
pub struct TailQuery {
    /// The rank whose output is wanted. If it is absent, every rank's is.
    rank: Option<String>,
}

pub async fn serve(
    State(page): State<Page>,
    headers: HeaderMap,
    Path(job): Path<String>,
    Query(query): Query<TailQuery>,
) -> Result<Json<Value>, HttpError> {
    let job = page.authorize_reading(&headers, &job).await?;
    let rank = query.rank.map(|rank| rank.parse::<ProcessId>()).transpose()?;
    let processes = rank.into_iter().map(Into::into).collect();
    let request = pb::LogsRequest {
        processes,
        tail_lines: Some(TAIL_LINES),
        timestamps: true,
        ..Default::default()
    };
    let (mut responses, mut kept, mut read) =
        (page.coordinator.streams.logs(job, request)?, Vec::new(), 0);
    while read < MAX_READ_BYTES
        && let Some(response) = responses.try_next().await?
    {
        let before = read;
        read += memory_size(&response);
        kept.push(response);
        if read / MAX_LOG_BYTES > before / MAX_LOG_BYTES {
            keep_newest(&mut kept);
        }
    }
    keep_newest(&mut kept);
    Ok(Json(kept.iter().filter_map(piece).collect()))
}

fn memory_size(response: &pb::LogsResponse) -> usize {
    size_of_val(response) + response.piece.as_ref().map_or(0, |piece| piece.data.len())
}

/// Sorts output by its time of arrival, and keeps the newest `MAX_LOG_BYTES`.
fn keep_newest(responses: &mut Vec<pb::LogsResponse>) {
    responses.sort_by_key(|response| response.received_at_ms);
    let mut bytes = 0;
    let too_old = responses.iter().rposition(|response| {
        bytes += memory_size(response);
        bytes > MAX_LOG_BYTES
    });
    responses.drain(..too_old.map_or(0, |last| last + 1));
}

fn piece(response: &pb::LogsResponse) -> Option<Value> {
    let piece = response.piece.as_ref().filter(|piece| !piece.data.is_empty())?;
    Some(json!({
        "rank": ProcessId::from(piece.process).to_string(),
        "stderr": piece.stream() == pb::StreamKind::Stderr,
        "text": String::from_utf8_lossy(&piece.data),
    }))
}

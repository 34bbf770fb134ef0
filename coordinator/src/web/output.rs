//! `/api/jobs/JOB/output` and `/api/jobs/JOB/scan`: a job's output by offset. The first serves the pane that
//! follows a job, and the second serves searches and downloads.
//!
//! The reader's place travels as text. A position is a rank, `o` or `e` for its stream, and an offset, as in
//! `3e120`. A bookmark is `ATTEMPT,POSITION,...`, and a scan's place is `ATTEMPT,POSITION,END`.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use mpictl_common::ids::ProcessId;
use mpictl_proto::v1::StreamKind;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tonic::Status;

use super::{HttpError, Page};
use crate::streams::StreamKey;
use crate::streams::excerpt::{Bookmark, Excerpt, Reach, ScanPlace, Selection};

/// How much a window holds when it is read backwards, and when it is read forwards.
const EARLIER_BYTES: u64 = 32 << 10;
const LATER_BYTES: u64 = 128 << 10;
const SCAN_BYTES: u64 = 2 << 20;

#[derive(Deserialize)]
pub struct OutputQuery {
    /// If these two are absent, all ranks and both streams are read.
    rank: Option<String>,
    stream: Option<Stream>,
    /// A bookmark, or for `after` in a scan its place. Without either, a window is the newest and a scan begins.
    before: Option<String>,
    after: Option<String>,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum Stream {
    Stdout,
    Stderr,
}

#[derive(Serialize)]
struct Piece {
    attempt: u32,
    rank: String,
    stderr: bool,
    offset: u64,
    length: u64,
    /// In base64, since a piece may end inside a character. Absent if these bytes are gone.
    data: Option<String>,
}

type Position = ((ProcessId, StreamKind), u64);

pub async fn window(
    State(page): State<Page>,
    headers: HeaderMap,
    Path(job): Path<String>,
    Query(query): Query<OutputQuery>,
) -> Result<Json<Value>, HttpError> {
    let selection = select(&page, &headers, &job, &query).await?;
    let bookmark = |text| parse_bookmark(text).ok_or_else(no_such_place);
    let (reach, budget) = match (&query.before, &query.after) {
        (None, None) => (Reach::Newest, EARLIER_BYTES),
        (Some(before), None) => (Reach::Before(bookmark(before)?), EARLIER_BYTES),
        (None, Some(after)) => (Reach::After(bookmark(after)?), LATER_BYTES),
        (Some(_), Some(_)) => return Err(no_such_place().into()),
    };
    let window = page.coordinator.streams.store().window(selection, reach, budget).await?;
    Ok(Json(json!({
        "pieces": pieces(&window.excerpts),
        "attempt": window.start.attempt,
        "start": write_bookmark(&window.start),
        "end": write_bookmark(&window.end),
        "hasEarlier": window.has_earlier,
        "hasLater": window.has_later,
        "isComplete": window.is_complete,
        "streamsLeftOut": window.streams_left_out,
    })))
}

pub async fn scan(
    State(page): State<Page>,
    headers: HeaderMap,
    Path(job): Path<String>,
    Query(query): Query<OutputQuery>,
) -> Result<Json<Value>, HttpError> {
    let selection = select(&page, &headers, &job, &query).await?;
    let from = query.after.map(|text| parse_place(&text).ok_or_else(no_such_place)).transpose()?;
    let scan = page.coordinator.streams.store().scan(selection, from, SCAN_BYTES).await?;
    Ok(Json(json!({
        "pieces": pieces(&scan.excerpts),
        "next": scan.next.as_ref().map(write_place),
        "streams": scan.streams,
        "storedBytes": scan.stored_bytes,
    })))
}

/// Checks that the request may read the job, and says which of its streams are wanted.
async fn select(
    page: &Page,
    headers: &HeaderMap,
    job: &str,
    query: &OutputQuery,
) -> Result<Selection, HttpError> {
    let kind = |stream| match stream {
        Stream::Stdout => StreamKind::Stdout,
        Stream::Stderr => StreamKind::Stderr,
    };
    Ok(Selection {
        job: page.authorize_reading(headers, job).await?,
        process: query.rank.as_deref().map(str::parse).transpose()?,
        kind: query.stream.map(kind),
    })
}

fn pieces(excerpts: &[Excerpt]) -> Vec<Piece> {
    let piece = |Excerpt { stream, range, data }: &Excerpt| Piece {
        attempt: stream.attempt,
        rank: stream.process.to_string(),
        stderr: stream.kind == StreamKind::Stderr,
        offset: range.start,
        length: range.end - range.start,
        data: data.as_ref().map(|data| BASE64_STANDARD.encode(data)),
    };
    excerpts.iter().map(piece).collect()
}

fn no_such_place() -> Status {
    Status::invalid_argument("that is no place in a job's output")
}

fn write_position(((process, kind), offset): Position) -> String {
    format!("{process}{}{offset}", if kind == StreamKind::Stderr { 'e' } else { 'o' })
}

fn parse_position(text: &str) -> Option<Position> {
    let kind = if text.contains('e') { StreamKind::Stderr } else { StreamKind::Stdout };
    let (process, offset) = text.split_once(['o', 'e'])?;
    Some(((process.parse().ok()?, kind), offset.parse().ok()?))
}

fn write_bookmark(Bookmark { attempt, offsets }: &Bookmark) -> String {
    let positions = offsets.iter().map(|(stream, offset)| write_position((*stream, *offset)));
    positions.fold(attempt.to_string(), |text, position| text + "," + &position)
}

fn parse_bookmark(text: &str) -> Option<Bookmark> {
    let mut parts = text.split(',');
    let attempt = parts.next()?.parse().ok()?;
    Some(Bookmark { attempt, offsets: parts.map(parse_position).collect::<Option<_>>()? })
}

fn write_place(ScanPlace { stream, left }: &ScanPlace) -> String {
    let position = write_position(((stream.process, stream.kind), left.start));
    format!("{},{position},{}", stream.attempt, left.end)
}

fn parse_place(text: &str) -> Option<ScanPlace> {
    let (attempt, rest) = text.split_once(',')?;
    let (position, end) = rest.split_once(',')?;
    let ((process, kind), start) = parse_position(position)?;
    let stream = StreamKey { attempt: attempt.parse().ok()?, process, kind };
    Some(ScanPlace { stream, left: start..end.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_place_that_parses_is_written_so_that_it_parses_alike(text in "[0-9]{1,2}(,([12]\\.)?[0-9][oex][0-9]{0,21})*(,[0-9]{1,3})?") {
            if let Some(bookmark) = parse_bookmark(&text) {
                prop_assert_eq!(parse_bookmark(&write_bookmark(&bookmark)), Some(bookmark));
            }
            if let Some(place) = parse_place(&text) {
                prop_assert_eq!(parse_place(&write_place(&place)), Some(place));
            }
        }
    }

    #[test]
    fn a_bookmark_names_an_attempt_and_a_position_in_each_stream() {
        let Bookmark { attempt, offsets } = parse_bookmark("2,0o7,1.3e120").unwrap();
        assert_eq!(
            (attempt, offsets[&(ProcessId { world: 1, rank: 3 }, StreamKind::Stderr)]),
            (2, 120)
        );
        assert_eq!(["", "1,", "1,0x7", "1,o7", "-1"].map(parse_bookmark), [const { None }; 5]);
    }
}

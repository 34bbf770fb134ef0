//! Reads the output just before or just after a bookmark, with the streams of one attempt merged in
//! order of arrival. Windows that are read from each other's ends hold every byte once.

use std::collections::{BTreeMap, BinaryHeap};
use std::io;

use mpictl_common::ids::{JobId, ProcessId};
use mpictl_proto::v1::StreamKind;
use tonic::Status;

use super::{Backend, Excerpt, Extent, LogStore, SegmentId, Selection, Snapshot, Span, StreamKey};

/// The most streams that are merged. It bounds a bookmark, and the files that one read opens.
const MAX_STREAMS: usize = 128;
/// How far a window reaches back for the start of a line.
const MAX_LINE_BYTES: u64 = 64 << 10;

/// A place in a job's output: after all earlier attempts, and at an offset in each stream of one attempt.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bookmark {
    pub attempt: u32,
    /// A stream that is missing here is at its start.
    pub offsets: BTreeMap<(ProcessId, StreamKind), u64>,
}

/// Says which window is wanted.
#[derive(Debug, Clone)]
pub enum Reach {
    Newest,
    Before(Bookmark),
    After(Bookmark),
}

/// Consecutive output of one attempt. If it was read backwards, each of its streams starts with a whole line.
#[derive(Debug)]
pub struct Window {
    pub excerpts: Vec<Excerpt>,
    pub start: Bookmark,
    pub end: Bookmark,
    pub has_earlier: bool,
    pub has_later: bool,
    /// Whether the job is over, so that no more output can come.
    pub is_complete: bool,
    /// How many of the attempt's selected streams are left out, as there are too many.
    pub streams_left_out: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Backwards,
    Forwards,
}

/// Reads one stream outwards from the bookmark.
struct Reader<'a> {
    backend: &'a Backend,
    job: JobId,
    stream: StreamKey,
    extent: &'a Extent,
    direction: Direction,
    /// How far it has got.
    offset: u64,
}

impl LogStore {
    /// Reads a window of about `budget` bytes.
    pub async fn window(
        &self,
        selection: Selection,
        reach: Reach,
        budget: u64,
    ) -> Result<Window, Status> {
        let snapshot = self.snapshot(selection).await?;
        self.read_backend(move |backend| read(backend, &snapshot, reach, budget)).await
    }
}

impl Bookmark {
    fn offset(&self, stream: &StreamKey) -> u64 {
        self.offsets.get(&(stream.process, stream.kind)).copied().unwrap_or(0)
    }

    fn new(attempt: u32, offsets: impl Iterator<Item = (StreamKey, u64)>) -> Self {
        let offsets = offsets.filter(|(_, offset)| *offset > 0);
        Self {
            attempt,
            offsets: offsets.map(|(it, offset)| ((it.process, it.kind), offset)).collect(),
        }
    }
}

impl Snapshot {
    fn streams_of(&self, attempt: u32) -> impl Iterator<Item = &(StreamKey, Extent)> {
        self.streams.iter().filter(move |(stream, _)| stream.attempt == attempt)
    }

    fn merged_streams_of(&self, attempt: u32) -> impl Iterator<Item = &(StreamKey, Extent)> {
        self.streams_of(attempt).take(MAX_STREAMS)
    }

    /// Returns the end of the last attempt before this one that has output.
    fn end_before(&self, attempt: u32) -> Option<Bookmark> {
        let attempt = self.streams.iter().rfind(|(it, _)| it.attempt < attempt)?.0.attempt;
        let ends = self.merged_streams_of(attempt).map(|(stream, extent)| (*stream, extent.end));
        Some(Bookmark::new(attempt, ends))
    }

    /// Returns the start of the first attempt after this one that has output.
    fn start_after(&self, attempt: u32) -> Option<Bookmark> {
        let attempt = self.streams.iter().find(|(it, _)| it.attempt > attempt)?.0.attempt;
        Some(Bookmark { attempt, ..Bookmark::default() })
    }

    fn is_at_start(&self, at: &Bookmark) -> bool {
        self.merged_streams_of(at.attempt).all(|(stream, _)| at.offset(stream) == 0)
    }

    fn is_at_end(&self, at: &Bookmark) -> bool {
        self.merged_streams_of(at.attempt).all(|(stream, extent)| at.offset(stream) >= extent.end)
    }

    /// Says where to read from, and which way. At the edge of an attempt, that is in the next one.
    fn origin(&self, reach: Reach) -> (Bookmark, Direction) {
        match reach {
            Reach::Newest => (self.end_before(u32::MAX).unwrap_or_default(), Direction::Backwards),
            Reach::Before(at) => {
                let earlier = self.end_before(at.attempt).filter(|_| self.is_at_start(&at));
                (earlier.unwrap_or(at), Direction::Backwards)
            }
            Reach::After(at) => {
                let later = self.start_after(at.attempt).filter(|_| self.is_at_end(&at));
                (later.unwrap_or(at), Direction::Forwards)
            }
        }
    }
}

fn read(backend: &Backend, snapshot: &Snapshot, reach: Reach, budget: u64) -> io::Result<Window> {
    let ((origin, direction), job) = (snapshot.origin(reach), snapshot.job);
    let attempt = origin.attempt;
    let mut readers = Vec::new();
    for &(stream, ref extent) in snapshot.merged_streams_of(attempt) {
        readers.push(Reader {
            backend,
            job,
            stream,
            extent,
            direction,
            offset: origin.offset(&stream),
        });
    }
    let mut excerpts = merge(&mut readers, budget)?;
    if direction == Direction::Backwards {
        for reader in readers.iter_mut().rev() {
            excerpts.extend(reader.read_to_line_start()?.into_iter().rev());
        }
        excerpts.reverse();
    }
    let reached = Bookmark::new(attempt, readers.iter().map(|it| (it.stream, it.offset)));
    let (start, end) = match direction {
        Direction::Backwards => (reached, origin),
        Direction::Forwards => (origin, reached),
    };
    Ok(Window {
        excerpts,
        has_earlier: !snapshot.is_at_start(&start) || snapshot.end_before(attempt).is_some(),
        has_later: !snapshot.is_at_end(&end) || snapshot.start_after(attempt).is_some(),
        is_complete: snapshot.is_complete,
        streams_left_out: snapshot.streams_of(attempt).count() - readers.len(),
        start,
        end,
    })
}

/// Reads whatever arrived nearest to the bookmark, until the budget is spent. The nearest excerpt comes first.
fn merge(readers: &mut [Reader<'_>], mut budget: u64) -> io::Result<Vec<Excerpt>> {
    let mut queues = Vec::new();
    for reader in readers.iter() {
        queues.push(reader.nearest_spans(budget)?);
    }
    let direction = readers.first().map(|reader| reader.direction);
    // The heap gives its greatest entry first.
    let entry = |number: usize, queue: &[(u64, Span)]| {
        let sign = if direction == Some(Direction::Forwards) { -1 } else { 1 };
        Some((sign * queue.last()?.0 as i64, sign * number as i64, number))
    };
    let mut nearest: BinaryHeap<_> =
        queues.iter().enumerate().filter_map(|(number, queue)| entry(number, queue)).collect();
    let mut excerpts = Vec::new();
    while budget > 0
        && let Some((.., number)) = nearest.pop()
        && let Some((_, span)) = queues[number].pop()
    {
        let span = readers[number].nearest_part(span, budget);
        budget -= span.stored_bytes();
        excerpts.push(readers[number].read(&span)?);
        nearest.extend(entry(number, &queues[number]));
    }
    Ok(excerpts)
}

impl Reader<'_> {
    /// Lists the spans that hold the next `budget` bytes, each with its time of arrival. The nearest is last.
    fn nearest_spans(&self, mut budget: u64) -> io::Result<Vec<(u64, Span)>> {
        let is_backwards = self.direction == Direction::Backwards;
        let range = if is_backwards { 0..self.offset } else { self.offset..u64::MAX };
        let mut spans = Span::cover(self.extent, range);
        if is_backwards {
            spans.reverse();
        }
        let mut timed: Vec<(u64, Span)> = Vec::new();
        for span in spans {
            if budget == 0 {
                break;
            }
            let span = self.nearest_part(span, budget);
            budget -= span.stored_bytes();
            // What has no time of its own is read with its neighbour on the bookmark's side.
            let neighbour =
                timed.last().map_or(if is_backwards { i64::MAX as u64 } else { 0 }, |it| it.0);
            let mut parts = self.split_by_arrival(span, neighbour)?;
            if is_backwards {
                parts.reverse();
            }
            timed.extend(parts);
        }
        timed.reverse();
        Ok(timed)
    }

    /// Cuts a span down to the `budget` bytes that are nearest to the bookmark.
    fn nearest_part(&self, mut span: Span, budget: u64) -> Span {
        let excess = span.stored_bytes().saturating_sub(budget);
        match self.direction {
            Direction::Backwards => span.range.start += excess,
            Direction::Forwards => span.range.end -= excess,
        }
        span
    }

    /// Splits a span at its timestamps, in order of offset. A part that has none gets `default_ms`.
    fn split_by_arrival(&self, span: Span, default_ms: u64) -> io::Result<Vec<(u64, Span)>> {
        let id = |start| SegmentId { job: self.job, stream: self.stream, start };
        let timestamps =
            span.segment.map(|start| self.backend.timestamps(id(start))).transpose()?;
        let (mut parts, mut at_ms, mut rest) = (Vec::new(), default_ms, span.range);
        for next in timestamps.iter().flatten().take_while(|it| it.offset < rest.end) {
            if rest.start < next.offset {
                let range = std::mem::replace(&mut rest.start, next.offset)..next.offset;
                parts.push((at_ms, Span { range, ..span }));
            }
            at_ms = next.at_ms;
        }
        parts.push((at_ms, Span { range: rest, ..span }));
        Ok(parts)
    }

    /// Reads a span, and moves past it.
    fn read(&mut self, span: &Span) -> io::Result<Excerpt> {
        self.offset = match self.direction {
            Direction::Backwards => span.range.start,
            Direction::Forwards => span.range.end,
        };
        span.read(self.backend, self.job, self.stream)
    }

    /// Moves back to the start of the present line, and returns what lies between, in order. In a line that is
    /// too long for that, it stays where it is.
    fn read_to_line_start(&mut self) -> io::Result<Vec<Excerpt>> {
        // Most often the last byte settles it.
        for distance in [1, MAX_LINE_BYTES] {
            let (from, mut line) = (self.offset.saturating_sub(distance), Vec::new());
            let mut has_found_start = from == 0;
            for span in Span::cover(self.extent, from..self.offset).iter().rev() {
                let mut excerpt = span.read(self.backend, self.job, self.stream)?;
                let newline = excerpt.data.as_ref().map(|data| memchr::memrchr(b'\n', data));
                let earlier_bytes = newline.flatten().map_or(0, |newline| newline + 1);
                excerpt.range.start += earlier_bytes as u64;
                excerpt.data = excerpt.data.map(|data| data.slice(earlier_bytes..));
                line.extend(
                    Some(excerpt).filter(|it| it.data.as_ref().is_some_and(|it| !it.is_empty())),
                );
                // A gap starts a line too.
                if newline != Some(None) {
                    has_found_start = true;
                    break;
                }
            }
            if has_found_start {
                line.reverse();
                self.offset = line.first().map_or(self.offset, |first| first.range.start);
                return Ok(line);
            }
        }
        Ok(Vec::new())
    }
}

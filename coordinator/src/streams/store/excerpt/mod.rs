//! Reads a bounded part of a job's stored output. The reader keeps its own place, so nothing is held
//! between two reads.
//!
//! `window.rs` merges the streams in order of arrival, and `scan.rs` takes one stream after another.

mod scan;
mod window;

use std::io;
use std::ops::Range;

use bytes::Bytes;
use mpictl_common::ids::{JobId, ProcessId};
use mpictl_proto::v1::StreamKind;
use tonic::Status;

pub use self::scan::ScanPlace;
pub use self::window::{Bookmark, Reach};
use super::backend::{Backend, SegmentId};
use super::{Extent, LogStore, StreamKey};

/// Says which streams of a job to read. What is absent does not narrow the choice.
#[derive(Debug, Clone, Copy)]
pub struct Selection {
    pub job: JobId,
    pub process: Option<ProcessId>,
    pub kind: Option<StreamKind>,
}

/// Consecutive bytes of one stream.
#[derive(Debug, PartialEq, Eq)]
pub struct Excerpt {
    pub stream: StreamKey,
    pub range: Range<u64>,
    /// `None` if the store has dropped these bytes.
    pub data: Option<Bytes>,
}

/// Consecutive offsets of one stream that lie in one segment, or in none.
#[derive(Debug, Clone)]
struct Span {
    range: Range<u64>,
    /// The offset at which their segment starts.
    segment: Option<u64>,
}

/// The selected streams as they were at one moment, in the order of their keys.
struct Snapshot {
    job: JobId,
    streams: Vec<(StreamKey, Extent)>,
    /// Whether the job is over, so that no more output can come.
    is_complete: bool,
}

impl LogStore {
    async fn snapshot(&self, selection: Selection) -> Result<Snapshot, Status> {
        let Selection { job, process, kind } = selection;
        let index = self.watch(job).await?;
        // Check for the end first, so that a complete snapshot has the last write.
        let is_complete = index.has_changed().is_err();
        let is_selected = |key: &StreamKey| {
            process.is_none_or(|it| it == key.process) && kind.is_none_or(|it| it == key.kind)
        };
        let mut streams: Vec<_> = (index.borrow().iter())
            .filter(|(key, _)| is_selected(key))
            .map(|(key, extent)| (key, extent.clone()))
            .collect();
        streams.sort_unstable_by_key(|(key, _)| *key);
        Ok(Snapshot { job, streams, is_complete })
    }
}

impl Span {
    /// Covers a range of a stream with spans, in order.
    fn cover(extent: &Extent, range: Range<u64>) -> Vec<Self> {
        let (mut spans, mut at) = (Vec::new(), range.start);
        let mut extend_to = |end: u64, segment| {
            let end = end.min(range.end);
            if at < end {
                spans.push(Self { range: std::mem::replace(&mut at, end)..end, segment });
            }
        };
        for segment in &extent.segments {
            extend_to(segment.start, None);
            extend_to(segment.end, Some(segment.start));
        }
        extend_to(extent.end, None);
        spans
    }

    /// Counts the bytes that reading it gives.
    fn stored_bytes(&self) -> u64 {
        self.segment.map_or(0, |_| self.range.end - self.range.start)
    }

    fn read(&self, backend: &Backend, job: JobId, stream: StreamKey) -> io::Result<Excerpt> {
        let length = self.stored_bytes() as usize;
        let read = |start| {
            backend.read(SegmentId { job, stream, start }, self.range.start - start, length)
        };
        // The segment may have been dropped since the snapshot.
        let data = self.segment.map(read).transpose()?.filter(|data| data.len() == length);
        Ok(Excerpt { stream, range: self.range.clone(), data })
    }
}

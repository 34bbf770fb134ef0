//! Decides what is stored and what is dropped. It never fails: what cannot be written becomes a gap
//! that readers report. It remembers live jobs only.

use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mpictl_common::ids::{AttemptId, JobId};
use mpictl_proto::v1::{self as pb, StreamKind};
use tokio::sync::watch;

use super::LogCaps;
use super::backend::{Backend, SegmentId};
use super::index::{Extent, Index, StreamKey};
use super::timestamps::{Timestamp, TimestampSampler};

/// The most streams that are stored for one share: two for each of 32,768 ranks. Further streams
/// are relayed but not stored.
const MAX_STREAMS_PER_SHARE: u32 = 1 << 16;

/// The most segments of one stream. Past this, the oldest is dropped. Only a stream full of gaps
/// gets so many.
const MAX_SEGMENTS: usize = 64;

/// The longest line that is kept whole, and the size of a stream's first segments.
const LINE_BYTES: u64 = 64 << 10;

/// How many ended jobs one scan lists as candidates to lose their output to the total cap.
const SCAN_JOBS: usize = 1024;

/// An error that comes within this long of the last one gets no new warning.
const WARNING_INTERVAL: Duration = Duration::from_secs(600);

pub struct Writer {
    backend: Arc<Backend>,
    caps: LogCaps,
    used: u64,
    live: HashMap<JobId, LiveJob>,
    oldest_ended: VecDeque<JobId>,
    last_error_at: Option<Instant>,
}

struct LiveJob {
    samplers: HashMap<StreamKey, TimestampSampler>,
    index: watch::Sender<Index>,
    /// The number of stored streams, by attempt and share.
    stream_counts: HashMap<(u32, u32), u32>,
}

impl Writer {
    pub fn new(backend: Arc<Backend>, caps: LogCaps, used: u64) -> Self {
        let (live, oldest_ended) = Default::default();
        Self { backend, caps, used, live, oldest_ended, last_error_at: None }
    }

    pub fn job_live(&mut self, job: JobId) {
        if !self.live.contains_key(&job) {
            let index = watch::Sender::new(self.load(job));
            self.live.insert(
                job,
                LiveJob { index, stream_counts: HashMap::new(), samplers: HashMap::new() },
            );
        }
    }

    pub fn watch(&self, job: JobId) -> Option<watch::Receiver<Index>> {
        self.live.get(&job).map(|live| live.index.subscribe())
    }

    pub fn job_over(&mut self, job: JobId) {
        if let Some(live) = self.live.remove(&job) {
            let index = live.index.borrow();
            for (stream, extent) in index.iter() {
                if extent.stored_end() < extent.end {
                    self.record_stream_end(job, stream, extent);
                }
            }
            self.warn_on_error(self.backend.mark_ended(job, index.stored() > 0));
        }
    }

    pub fn expire(&mut self, job: JobId) {
        self.live.remove(&job);
        self.used = self.used.saturating_sub(self.load(job).stored());
        self.warn_on_error(self.backend.remove_job(job));
    }

    pub fn append(&mut self, id: AttemptId, share: u32, pieces: &[pb::Piece], at_ms: u64) {
        let room = self.warn_on_error(self.backend.check_room()).is_some();
        for piece in pieces {
            let process = piece.process.into();
            let stream = StreamKey { attempt: id.attempt, process, kind: piece.stream() };
            let Some(mut extent) = self.extent_to_write(id.job, share, stream, piece) else {
                continue;
            };
            let repeated = extent.end.saturating_sub(piece.offset);
            if room && let Some(fresh) = piece.data.get(repeated as usize..) {
                let written = self.write(
                    id.job,
                    stream,
                    &mut extent,
                    Timestamp { offset: piece.offset + repeated, at_ms },
                    fresh,
                );
                self.warn_on_error(written);
            }
            let earlier_end = extent.end;
            extent.end = extent.end.max(piece.offset + piece.data.len() as u64);
            if extent.stored_end().max(earlier_end) < extent.end {
                self.record_gap(id.job, stream, &extent, earlier_end);
            }
            extent.closed |= piece.closed;
            self.enforce_rank_cap(id.job, stream, extent);
        }
        if self.used > self.caps.total.0 {
            // Free a sixteenth more than is needed, so that the search for what to drop is rare.
            let target = self.caps.total.0 - self.caps.total.0 / 16;
            self.empty_ended_jobs(target);
            self.trim_live_jobs(target);
        }
    }

    /// Returns the extent of a piece's stream, or `None` if the piece is not to be stored.
    fn extent_to_write(
        &mut self,
        job: JobId,
        share: u32,
        stream: StreamKey,
        piece: &pb::Piece,
    ) -> Option<Extent> {
        if let Some(extent) = self.extent(job, stream) {
            return Some(extent);
        }
        let counts = &mut self.live.get_mut(&job)?.stream_counts;
        let count = counts.entry((stream.attempt, share)).or_default();
        // An empty piece that closes a stream may be all that shows what an earlier coordinator took.
        (piece.offset + piece.data.len() as u64 > 0 && *count < MAX_STREAMS_PER_SHARE).then(|| {
            *count += 1;
            Extent::default()
        })
    }

    /// Appends data to a stream, and starts new segments as they fill.
    fn write(
        &mut self,
        job: JobId,
        stream: StreamKey,
        extent: &mut Extent,
        Timestamp { mut offset, at_ms }: Timestamp,
        mut data: &[u8],
    ) -> io::Result<()> {
        let largest = (self.caps.per_rank.0.min(self.caps.total.0) / 8).max(256);
        while !data.is_empty() {
            // Segments grow with their stream, so dropping one never takes most of it.
            let limit = (extent.stored() / 3).max(LINE_BYTES).min(largest);
            let last = extent.segments.back().filter(|last| last.end == offset);
            let length = last.map(|last| offset - last.start).filter(|length| *length < limit);
            let length = length.unwrap_or(0);
            let part;
            (part, data) = data.split_at(split_point(data, limit - length, limit.min(LINE_BYTES)));
            let start = offset - length;
            self.backend.append(SegmentId { job, stream, start }, length, part)?;
            if self
                .live
                .get_mut(&job)
                .is_some_and(|live| live.samplers.entry(stream).or_default().is_due(length, at_ms))
            {
                self.warn_on_error(
                    self.backend.add_timestamp(
                        SegmentId { job, stream, start },
                        Timestamp { offset, at_ms },
                    ),
                );
            }
            self.used += part.len() as u64;
            offset += part.len() as u64;
            extent.segments.pop_back_if(|last| last.start == start);
            extent.segments.push_back(start..offset);
        }
        Ok(())
    }

    /// Brings a rank within its cap, and publishes the stream's new extent. The larger of the
    /// rank's two streams loses data, so that a flood on one leaves the other readable.
    fn enforce_rank_cap(&mut self, job: JobId, stream: StreamKey, mut extent: Extent) {
        let kind = match stream.kind {
            StreamKind::Stdout => StreamKind::Stderr,
            StreamKind::Stderr => StreamKind::Stdout,
        };
        let sibling = StreamKey { kind, ..stream };
        let mut other = self.extent(job, sibling).unwrap_or_default();
        while extent.segments.len() > MAX_SEGMENTS {
            self.drop_oldest(job, stream, &mut extent);
        }
        while extent.stored() + other.stored() > self.caps.per_rank.0 {
            if extent.stored() >= other.stored() {
                self.drop_oldest(job, stream, &mut extent);
            } else {
                self.drop_oldest(job, sibling, &mut other);
                self.publish(job, sibling, other.clone());
            }
        }
        self.publish(job, stream, extent);
    }

    /// Deletes the output of the oldest ended jobs until `target` is met. It records how long each
    /// stream was.
    fn empty_ended_jobs(&mut self, target: u64) {
        while self.used > target {
            if self.oldest_ended.is_empty() {
                self.find_ended_jobs();
            }
            let Some(job) = self.oldest_ended.pop_front() else { return };
            for (stream, extent) in self.load(job).iter() {
                self.record_stream_end(job, stream, extent);
                let mut extent = extent.clone();
                while !extent.segments.is_empty() {
                    self.drop_oldest(job, stream, &mut extent);
                }
            }
            if self.warn_on_error(self.backend.mark_ended(job, false)).is_none() {
                return;
            }
        }
    }

    /// Refills the list of ended jobs that still hold data.
    fn find_ended_jobs(&mut self) {
        let live = self.live.values().map(|live| live.index.borrow().stored()).sum();
        if self.used <= live {
            return;
        }
        let scan = self.backend.oldest_ended(SCAN_JOBS, |job| self.live.contains_key(&job));
        match self.warn_on_error(scan) {
            // Someone else has deleted their files.
            Some(jobs) if jobs.is_empty() => self.used = live,
            jobs => self.oldest_ended = jobs.unwrap_or_default(),
        }
    }

    /// Drops the oldest segments of the largest live streams until `target` is met.
    fn trim_live_jobs(&mut self, target: u64) {
        if self.used <= target {
            return;
        }
        let mut largest = BinaryHeap::new();
        for (job, live) in &self.live {
            let index = live.index.borrow();
            largest.extend(index.iter().map(|(stream, extent)| (extent.stored(), *job, stream)));
        }
        while self.used > target
            && let Some((1.., job, stream)) = largest.pop()
            && let Some(mut extent) = self.extent(job, stream)
        {
            self.drop_oldest(job, stream, &mut extent);
            largest.push((extent.stored(), job, stream));
            self.publish(job, stream, extent);
        }
    }

    fn drop_oldest(&mut self, job: JobId, stream: StreamKey, extent: &mut Extent) {
        if let Some(oldest) = extent.segments.pop_front() {
            self.used = self.used.saturating_sub(oldest.end - oldest.start);
            self.warn_on_error(self.backend.remove(SegmentId { job, stream, start: oldest.start }));
        }
    }

    /// Stores an empty segment at the end of a stream, so that readers can tell how much is gone.
    fn record_stream_end(&mut self, job: JobId, stream: StreamKey, extent: &Extent) {
        self.warn_on_error(self.backend.append(
            SegmentId { job, stream, start: extent.end },
            0,
            &[],
        ));
    }

    /// Records at once that a stream's newest bytes were dropped, since a later coordinator would not
    /// know. This replaces the empty segment at `earlier_end`, if there is one.
    fn record_gap(&mut self, job: JobId, stream: StreamKey, extent: &Extent, earlier_end: u64) {
        let recorded = self.backend.append(SegmentId { job, stream, start: extent.end }, 0, &[]);
        if self.warn_on_error(recorded).is_some() && extent.stored_end() < earlier_end {
            self.warn_on_error(self.backend.remove(SegmentId { job, stream, start: earlier_end }));
        }
    }

    fn load(&mut self, job: JobId) -> Index {
        self.warn_on_error(self.backend.index(job)).unwrap_or_default()
    }

    fn extent(&self, job: JobId, stream: StreamKey) -> Option<Extent> {
        self.live.get(&job)?.index.borrow().get(stream).cloned()
    }

    fn publish(&self, job: JobId, stream: StreamKey, extent: Extent) {
        if let Some(live) = self.live.get(&job) {
            live.index.send_modify(|index| index.set(stream, extent));
        }
    }

    /// Turns an error into `None`, and warns unless there was another error recently.
    fn warn_on_error<T>(&mut self, result: io::Result<T>) -> Option<T> {
        let warn = |cause: &io::Error| {
            if self
                .last_error_at
                .replace(Instant::now())
                .is_none_or(|last| last.elapsed() > WARNING_INTERVAL)
            {
                tracing::warn!(%cause, "cannot store logs; jobs carry on, but logs will have gaps");
            }
        };
        result.inspect_err(warn).ok()
    }
}

/// Says how much of `data` goes into a segment with `room` left. It takes up to `slack` more to
/// finish a line.
fn split_point(data: &[u8], room: u64, slack: u64) -> usize {
    let room = room as usize;
    if data.len() <= room {
        return data.len();
    }
    let rest = &data[room - 1..];
    room + memchr::memchr(b'\n', &rest[..rest.len().min(slack as usize)]).unwrap_or(0)
}

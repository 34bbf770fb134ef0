//! Serves one `Streams.Logs` call. The reader keeps a cursor for each stream and reads the store at
//! its own pace. Whatever the store drops before the reader gets there is reported as gone.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use mpictl_common::ids::{JobId, ProcessId};
use mpictl_proto::v1 as pb;
use tokio::sync::mpsc;
use tonic::Status;
use tonic::codegen::BoxStream;

use super::store::{Extent, LogStore, StreamKey};

/// The most that is read at once. It is well above the longest line that is kept whole.
const READ_BYTES: u64 = 256 << 10;

pub fn serve(
    store: LogStore,
    job: JobId,
    request: pb::LogsRequest,
) -> Result<BoxStream<pb::LogsResponse>, Status> {
    let kind = |number| {
        pb::StreamKind::try_from(number).map_err(|_| Status::invalid_argument("unknown stream"))
    };
    let mut cursors = HashMap::new();
    for position in request.resume {
        let (attempt, process) = (position.attempt, position.process.into());
        let key = StreamKey { attempt, process, kind: kind(position.stream)? };
        cursors.insert(key, Cursor { offset: position.offset, mid_line: false });
    }
    let (responses, outbound) = mpsc::channel(1);
    let reader = Reader {
        store,
        job,
        processes: request.processes.into_iter().map(ProcessId::from).collect(),
        kind: request.stream.map(kind).transpose()?,
        follow: request.follow,
        timestamps: request.timestamps,
        tail_lines: request.tail_lines.filter(|_| cursors.is_empty()),
        cursors,
        responses: responses.clone(),
    };
    Ok(super::replies::from_task(outbound, async move {
        tokio::select! {
            () = responses.closed() => Ok(()),
            result = reader.run() => result,
        }
    }))
}

/// How far one stream has been sent.
#[derive(Clone, Copy, Default)]
struct Cursor {
    offset: u64,
    mid_line: bool,
}

struct Reader {
    store: LogStore,
    job: JobId,
    processes: HashSet<ProcessId>,
    kind: Option<pb::StreamKind>,
    follow: bool,
    timestamps: bool,
    tail_lines: Option<u64>,
    cursors: HashMap<StreamKey, Cursor>,
    responses: mpsc::Sender<Result<pb::LogsResponse, Status>>,
}

impl Reader {
    async fn run(mut self) -> Result<(), Status> {
        let mut index = self.store.watch(self.job).await?;
        let mut seen = 0;
        loop {
            // Check for the end before reading, so that the last pass sees the last write.
            let over = index.has_changed().is_err();
            let mut changes =
                index.borrow_and_update().changed_since(&mut seen, |key| self.wants(key));
            changes.sort_unstable_by_key(|(key, _)| *key);
            let tail_lines = self.tail_lines.take();
            for (key, mut extent) in changes {
                extent.closed |= over;
                if let Some(lines) = tail_lines {
                    // Even if no line follows, the client needs a position to resume from.
                    let offset = self.start_of_tail(key, &extent, lines).await?;
                    self.cursors.insert(key, Cursor { offset, mid_line: false });
                    self.send(key, offset, Bytes::new(), false, None).await?;
                }
                self.catch_up(key, &extent).await?;
            }
            if over || !self.follow {
                return Ok(());
            }
            let _ = index.changed().await;
        }
    }

    fn wants(&self, key: StreamKey) -> bool {
        self.kind.is_none_or(|kind| kind == key.kind)
            && (self.processes.is_empty() || self.processes.contains(&key.process))
    }

    /// Finds the offset where a stream's last `lines` lines start. It is zero if the store holds
    /// too few lines, so that the missing part is reported.
    async fn start_of_tail(
        &self,
        key: StreamKey,
        extent: &Extent,
        mut lines: u64,
    ) -> Result<u64, Status> {
        if lines == 0 {
            return Ok(extent.end);
        }
        for segment in extent.segments.iter().rev() {
            // A newline at the very end starts no line.
            let mut to = segment.end.min(extent.end.saturating_sub(1));
            while to > segment.start {
                let from = to.saturating_sub(READ_BYTES).max(segment.start);
                let data = self.store.read(self.job, key, segment.start, from..to).await?;
                for newline in memchr::memrchr_iter(b'\n', &data) {
                    lines -= 1;
                    if lines == 0 {
                        return Ok(from + newline as u64 + 1);
                    }
                }
                to = from;
            }
        }
        Ok(0)
    }

    /// Sends what is stored of a stream beyond its cursor.
    async fn catch_up(&mut self, key: StreamKey, extent: &Extent) -> Result<(), Status> {
        for segment in &extent.segments {
            let timestamps = match self.timestamps && self.cursor(key).offset < segment.end {
                true => self.store.timestamps(self.job, key, segment.start).await?,
                false => Vec::new(),
            };
            loop {
                let from = self.cursor(key).offset.max(segment.start);
                if from >= segment.end {
                    break;
                }
                let (before, after) = timestamps
                    .split_at(timestamps.partition_point(|timestamp| timestamp.offset <= from));
                let to = segment
                    .end
                    .min(from + READ_BYTES)
                    .min(after.first().map_or(u64::MAX, |next| next.offset));
                let mut data = self.store.read(self.job, key, segment.start, from..to).await?;
                if data.is_empty() {
                    break;
                }
                if to < segment.end
                    && let Some(newline) = memchr::memrchr(b'\n', &data)
                {
                    data.truncate(newline + 1);
                }
                let closed = extent.closed && from + data.len() as u64 == extent.end;
                self.send(key, from, data, closed, before.last().map(|timestamp| timestamp.at_ms))
                    .await?;
            }
        }
        let cursor = self.cursor(key);
        if cursor.offset < extent.end || (cursor.mid_line && extent.closed) {
            self.send(key, extent.end, Bytes::new(), extent.closed, None).await?;
        }
        Ok(())
    }

    fn cursor(&self, key: StreamKey) -> Cursor {
        self.cursors.get(&key).copied().unwrap_or_default()
    }

    /// Sends one piece and moves the cursor past it. Any bytes that it skips are reported as gone.
    async fn send(
        &mut self,
        key: StreamKey,
        offset: u64,
        data: Bytes,
        closed: bool,
        received_at_ms: Option<u64>,
    ) -> Result<(), Status> {
        let gone_bytes = offset.saturating_sub(self.cursor(key).offset);
        let mid_line = !closed && data.last().is_some_and(|last| *last != b'\n');
        self.cursors.insert(key, Cursor { offset: offset + data.len() as u64, mid_line });
        let process = Some(key.process.into());
        let piece = Some(pb::Piece {
            process,
            stream: key.kind.into(),
            offset,
            data,
            closed,
            lz4_length: None,
        });
        let (attempt, missing) = (key.attempt, String::new());
        let response = pb::LogsResponse { attempt, piece, gone_bytes, received_at_ms, missing };
        self.responses.send(Ok(response)).await.map_err(|_| Status::cancelled("the reader left"))
    }
}

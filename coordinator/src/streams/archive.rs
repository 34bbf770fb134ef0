//! Copies the stored output of a cluster for one job into its database, so that a successor has it too.
//!
//! Only output that no attached client takes needs this. Its shepherds keep it until the copy is made.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::TryStreamExt;
use mpictl_common::ids::{JobId, ProcessId};
use mpictl_common::{output, task};
use mpictl_proto::v1 as pb;
use prost::Message;
use tokio::sync::watch;
use tonic::Status;

use super::{LogStore, Streams};
use crate::database::Database;

/// Output waits this long for more to share its commit, unless there is much of it or a stream has ended.
const GATHER_TIME: Duration = Duration::from_secs(1);
const MUCH_BYTES: usize = 128 << 10;
/// Past this many parts or bytes, one part with all that the store holds replaces them.
const MAX_PARTS: usize = 1024;
const MAX_BYTES: usize = 12 << 20;

/// Counts the output that waits to be copied. Clones share the count.
#[derive(Clone, Default)]
pub struct Backlog(watch::Sender<Option<usize>>);

/// What the database holds.
#[derive(Default)]
struct Archive {
    /// How far each stream has been copied, by attempt, process and kind.
    offsets: HashMap<(u32, ProcessId, i32), u64>,
    parts: usize,
    bytes: usize,
}

impl Backlog {
    pub fn add(&self, pieces: &[pb::Piece]) {
        let weight =
            |piece: &pb::Piece| if piece.closed { MUCH_BYTES } else { output::length(piece) };
        self.0.send_modify(|bytes| {
            *bytes.get_or_insert(0) += pieces.iter().map(weight).sum::<usize>()
        });
    }

    /// Waits until a copy is due, and starts the count again.
    async fn take(&self) {
        let mut bytes = self.0.subscribe();
        let _ = bytes.wait_for(Option::is_some).await;
        let _ =
            tokio::time::timeout(GATHER_TIME, bytes.wait_for(|bytes| *bytes >= Some(MUCH_BYTES)))
                .await;
        self.0.send_replace(None);
    }
}

impl Streams {
    /// Makes the streams of a cluster whose one job is `job`, with the output that the database holds.
    pub async fn with_archive(job: JobId, database: Database) -> Result<Self, Status> {
        let backlog = Backlog::default();
        let streams = Self { backlog: Some(backlog.clone()), ..Self::new(LogStore::in_memory()) };
        let read = database.write_async(|db| {
            db.prepare("SELECT part FROM output ORDER BY rowid")?
                .query_map([], |row| row.get(0))?
                .collect()
        });
        let parts: Vec<Vec<u8>> =
            read.await.map_err(|error| Status::internal(error.to_string()))?;
        for part in parts {
            let part = pb::Remains::decode(&part[..])
                .map_err(|error| Status::data_loss(error.to_string()))?;
            streams.restore_all(job, part.logs).await?;
        }
        task::spawn(streams.clone().keep_archiving(job, database, backlog));
        Ok(streams)
    }

    async fn keep_archiving(self, job: JobId, database: Database, backlog: Backlog) {
        let mut archive = Archive::default();
        loop {
            backlog.take().await;
            let acknowledge = self.relay(job).map(super::Relay::acknowledgement);
            if archive.parts >= MAX_PARTS || archive.bytes > MAX_BYTES {
                archive = Archive::default();
            }
            // A job must not hang for its archive. The next copy makes up for this one.
            if let Err(status) = archive.extend(&self, job, &database).await {
                tracing::warn!(cause = status.message(), "cannot save the job's output");
                archive = Archive::default();
            }
            if let Some(acknowledge) = acknowledge {
                acknowledge();
            }
        }
    }
}

impl Archive {
    /// Adds a part with what is new in the store. A first part replaces any that the database holds.
    async fn extend(
        &mut self,
        streams: &Streams,
        job: JobId,
        database: &Database,
    ) -> Result<(), Status> {
        let position = |(&(attempt, process, stream), &offset): (&(_, ProcessId, _), _)| {
            pb::Position { attempt, process: Some(process.into()), stream, offset }
        };
        let request = pb::LogsRequest {
            resume: self.offsets.iter().map(position).collect(),
            timestamps: true,
            ..Default::default()
        };
        let logs: Vec<pb::LogsResponse> = streams.logs(job, request)?.try_collect().await?;
        for (attempt, piece) in logs.iter().filter_map(|it| Some((it.attempt, it.piece.as_ref()?)))
        {
            self.offsets.insert(
                (attempt, piece.process.into(), piece.stream),
                piece.offset + piece.data.len() as u64,
            );
        }
        if logs.is_empty() {
            return Ok(());
        }
        let (part, is_first) =
            (pb::Remains { status: None, logs }.encode_to_vec(), self.parts == 0);
        (self.parts, self.bytes) = (self.parts + 1, self.bytes + part.len());
        let written = database.write_async(move |db| {
            db.execute("DELETE FROM output WHERE ?1", [is_first])?;
            db.execute("INSERT INTO output VALUES (?1)", [part]).map(drop)
        });
        written.await.map_err(|error| Status::internal(error.to_string()))
    }
}

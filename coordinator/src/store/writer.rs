//! The one thread that writes `jobs.db`. Whatever arrives during one commit goes into the next, so
//! many jobs share each wait for the disk.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::task;
use mpictl_proto::v1 as pb;
use rusqlite::{Connection, ErrorCode};

use super::schema::{self, StoreError};
use crate::cluster::{Record, Time};

/// The write-ahead log is emptied after this long without a write. An ended job's environment stays
/// in the log until then, and emptying it costs as much as a few commits.
const ERASE_WHEN_QUIET: Duration = Duration::from_millis(100);
/// Under steady load, the write-ahead log is emptied this often.
const ERASE_AT_LEAST: Duration = Duration::from_secs(5);

/// One change to the database.
pub enum Write {
    SaveJob(JobId, Record),
    SaveNode(Box<pb::StoredNode>),
    DeleteNode(NodeName),
    /// Delete jobs that ended before this.
    Expire(Time),
}

/// What the engine needs to know about a commit.
pub enum WriteOutcome {
    Saved(JobId, Result<(), String>),
    Expired(JobId),
}

/// Starts the writer's thread, and returns its queue. The thread ends when every sender is dropped.
pub fn start(
    mut db: Connection,
    report: impl Fn(Vec<WriteOutcome>) + Send + 'static,
) -> std::io::Result<mpsc::Sender<Vec<Write>>> {
    let (sender, queue) = mpsc::channel::<Vec<Write>>();
    task::thread("store", move || {
        let mut unerased_since = Some(Instant::now());
        // Nobody retries a node's record, so one that could not be written joins the next commit.
        let mut batch = Vec::new();
        let mut failing = false;
        loop {
            let wait = if unerased_since.is_some() { ERASE_WHEN_QUIET } else { Duration::MAX };
            let quiet = match queue.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => true,
                Ok(first) => {
                    batch.extend(first.into_iter().chain(queue.try_iter().flatten()));
                    if batch.iter().any(|write| matches!(write, Write::SaveJob(..))) {
                        unerased_since.get_or_insert_with(Instant::now);
                    }
                    report(commit_or_fail(&mut db, &mut batch, &mut failing));
                    false
                }
            };
            if unerased_since.take_if(|since| quiet || since.elapsed() > ERASE_AT_LEAST).is_some()
                && let Err(error) = db.pragma_update(None, "wal_checkpoint", "TRUNCATE")
            {
                tracing::debug!(%error, "cannot empty the write-ahead log");
            }
        }
    })?;
    Ok(sender)
}

/// Makes the outcomes of a batch that could not be written.
pub fn failed(batch: &[Write], cause: &str) -> Vec<WriteOutcome> {
    let job = |write: &Write| match write {
        Write::SaveJob(id, _) => Some(WriteOutcome::Saved(*id, Err(cause.to_owned()))),
        Write::SaveNode(_) | Write::DeleteNode(_) | Write::Expire(_) => None,
    };
    batch.iter().filter_map(job).collect()
}

/// Commits a batch and empties it. After a failure, the changes to nodes stay in it for the next
/// try.
fn commit_or_fail(
    db: &mut Connection,
    batch: &mut Vec<Write>,
    failing: &mut bool,
) -> Vec<WriteOutcome> {
    let result = commit(db, batch);
    match (&result, std::mem::replace(failing, result.is_err())) {
        (Err(error), false) => {
            tracing::error!(%error, "cannot write the state directory; new jobs are refused")
        }
        (Ok(_), true) => tracing::info!("the state directory can be written again"),
        _ => {}
    }
    let outcomes = result.unwrap_or_else(|error| failed(batch, &error.to_string()));
    batch.retain(|write| *failing && matches!(write, Write::SaveNode(_) | Write::DeleteNode(_)));
    outcomes
}

fn commit(db: &mut Connection, batch: &[Write]) -> Result<Vec<WriteOutcome>, StoreError> {
    let transaction = db.transaction()?;
    let mut outcomes = Vec::new();
    for write in batch {
        match write {
            Write::SaveJob(id, record) => outcomes.push(WriteOutcome::Saved(
                *id,
                match schema::save_job(&transaction, record) {
                    Ok(_) => Ok(()),
                    Err(error)
                        if error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) =>
                    {
                        Err(error.to_string())
                    }
                    Err(error) => return Err(error.into()),
                },
            )),
            Write::SaveNode(node) => drop(schema::save_node(&transaction, node)?),
            Write::DeleteNode(node) => drop(schema::delete_node(&transaction, node)?),
            Write::Expire(cutoff) => outcomes.extend(
                schema::expire(&transaction, *cutoff)?.into_iter().map(WriteOutcome::Expired),
            ),
        }
    }
    transaction.commit()?;
    Ok(outcomes)
}

//! The one thread that writes jobs and nodes to the database. Whatever arrives during one commit goes into the next, so
//! many jobs share each wait for the disk.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::{task, verdict};
use mpictl_proto::v1 as pb;
use rusqlite::{Connection, ErrorCode};

use super::reserve::Reserve;
use super::{records, usage};
use crate::cluster::{Record, Time};
use crate::database::{Database, DatabaseError};

/// The write-ahead log is emptied after this long without a write. An ended job's environment stays
/// in the log until then, and emptying it costs as much as a few commits.
const ERASE_WHEN_QUIET: Duration = Duration::from_millis(100);
/// Under steady load, the write-ahead log is emptied this often.
const ERASE_AT_LEAST: Duration = Duration::from_secs(5);

/// Why new work is refused while the reserve is in use.
const DISK_FULL: &str = "its disk is full";
/// Why a job is refused whose request has made a job before.
pub const REPEATED: &str = "an earlier job has this request id";

/// One change to the database, or a question whose answer must follow the changes before it.
pub enum Write {
    LookUpEnd(JobId),
    SaveJob(JobId, Record),
    SaveNode(NodeName, Box<pb::StoredNode>),
    DeleteNode(NodeName),
    SaveEpoch(pb::StoredEpoch),
    SaveTerm(u64),
    /// Delete jobs that ended before this.
    Expire(Time),
}

/// What the engine needs to know about a commit.
pub enum WriteOutcome {
    Saved(JobId, Result<(), String>),
    NodeSaved(NodeName, Result<(), String>),
    TermSaved(u64),
    Expired(JobId),
    EndFound(JobId, Option<pb::Verdict>),
}

/// Starts the writer's thread, and returns its queue. The thread ends when every sender is dropped.
pub fn start(
    db: Database,
    mut reserve: Reserve,
    report: impl Fn(Vec<WriteOutcome>) + Send + 'static,
) -> std::io::Result<mpsc::Sender<Vec<Write>>> {
    let (sender, queue) = mpsc::channel::<Vec<Write>>();
    task::thread("store", move || {
        let mut unerased_since = Some(Instant::now());
        let mut failing = false;
        loop {
            let wait = if unerased_since.is_some() { ERASE_WHEN_QUIET } else { Duration::MAX };
            let quiet = match queue.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => true,
                Ok(first) => {
                    let batch = Vec::from_iter(first.into_iter().chain(queue.try_iter().flatten()));
                    if batch.iter().any(|write| matches!(write, Write::SaveJob(..))) {
                        unerased_since.get_or_insert_with(Instant::now);
                    }
                    let asked: Vec<_> = batch.iter().filter_map(Write::job_to_look_up).collect();
                    let mut outcomes = commit_what_fits(&db, &mut reserve, batch);
                    outcomes.extend(asked.into_iter().map(|job| look_up_end(&db, job)));
                    log_failures(&outcomes, &mut failing);
                    report(outcomes);
                    false
                }
            };
            if unerased_since.take_if(|since| quiet || since.elapsed() > ERASE_AT_LEAST).is_some() {
                match reserve.spend_on(|| db.erase_old_versions()) {
                    Ok(is_erased) => unerased_since = (!is_erased).then(Instant::now),
                    Err(error) => tracing::debug!(%error, "cannot empty the write-ahead log"),
                }
            }
        }
    })?;
    Ok(sender)
}

impl Write {
    /// Makes the outcome that the engine is owed for this write, if it is owed one.
    pub fn outcome(&self, result: Result<(), String>) -> Option<WriteOutcome> {
        match self {
            Self::SaveJob(id, _) => Some(WriteOutcome::Saved(*id, result)),
            Self::SaveNode(name, _) | Self::DeleteNode(name) => {
                Some(WriteOutcome::NodeSaved(name.clone(), result))
            }
            Self::SaveTerm(term) => result.is_ok().then_some(WriteOutcome::TermSaved(*term)),
            Self::SaveEpoch(_) | Self::Expire(_) | Self::LookUpEnd(_) => None,
        }
    }

    fn job_to_look_up(&self) -> Option<JobId> {
        if let Self::LookUpEnd(job) = self { Some(*job) } else { None }
    }

    fn begins_work(&self) -> bool {
        matches!(self, Self::SaveJob(_, record) if record.begins_work())
    }
}

/// Makes the outcomes of a batch that could not be written.
pub fn failed(batch: &[Write], cause: &str) -> Vec<WriteOutcome> {
    batch.iter().filter_map(|write| write.outcome(Err(cause.to_owned()))).collect()
}

/// Reads how a job has ended. A record that cannot be read counts as a failure.
fn look_up_end(db: &Database, job: JobId) -> WriteOutcome {
    let verdict =
        match db.write(|db| Ok(records::ended(db, job, false))).unwrap_or_else(|it| Err(it.into()))
        {
            Ok(summary) => summary.map(|summary| summary.verdict.unwrap_or_default()),
            Err(error) => Some(verdict::internal(error.to_string())),
        };
    WriteOutcome::EndFound(job, verdict)
}

/// Commits a batch. When room is short, the writes that begin work are refused and the others use the reserve.
fn commit_what_fits(db: &Database, reserve: &mut Reserve, batch: Vec<Write>) -> Vec<WriteOutcome> {
    let lack = if reserve.refill() { db.lack_of_room() } else { Some(DISK_FULL.to_owned()) };
    let mut cause = lack.clone().unwrap_or_default();
    if lack.is_none() {
        match commit(db, &batch) {
            Ok(outcomes) => return outcomes,
            Err(error) if error.may_be_full() => cause = error.to_string(),
            Err(error) => return failed(&batch, &error.to_string()),
        }
    }
    let (refused, others): (Vec<_>, Vec<_>) = batch.into_iter().partition(Write::begins_work);
    let committed = reserve.spend_on(|| commit(db, &others));
    let mut outcomes = committed.unwrap_or_else(|error| failed(&others, &error.to_string()));
    outcomes.extend(failed(&refused, &cause));
    outcomes
}

/// Logs when writes begin to fail, and when they stop failing.
fn log_failures(outcomes: &[WriteOutcome], failing: &mut bool) {
    let results = outcomes.iter().filter_map(|outcome| match outcome {
        WriteOutcome::Saved(_, result) | WriteOutcome::NodeSaved(_, result) => Some(result),
        WriteOutcome::TermSaved(_) | WriteOutcome::Expired(_) | WriteOutcome::EndFound(..) => None,
    });
    let mut results = results.filter(|it| !it.as_ref().is_err_and(|cause| cause == REPEATED));
    let Some(result) = results.clone().find(|it| it.is_err()).or(results.next()) else { return };
    match (result, std::mem::replace(failing, result.is_err())) {
        (Err(error), false) => tracing::error!(%error, "cannot write the state directory"),
        (Ok(()), true) => tracing::info!("a write to the state directory has succeeded again"),
        _ => {}
    }
}

fn commit(db: &Database, batch: &[Write]) -> Result<Vec<WriteOutcome>, DatabaseError> {
    db.write(|db| apply(db, batch))
}

fn apply(db: &Connection, batch: &[Write]) -> rusqlite::Result<Vec<WriteOutcome>> {
    let (mut outcomes, mut job_writes) = (Vec::new(), 0);
    for write in batch {
        let mut result = Ok(());
        match write {
            Write::SaveJob(_, record) => match records::save_job(db, record) {
                Ok(()) => job_writes += 1,
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) => {
                    result = Err(REPEATED.to_owned());
                }
                Err(error) => return Err(error),
            },
            Write::SaveNode(_, node) => drop(records::save_node(db, node)?),
            Write::DeleteNode(node) => drop(records::delete_node(db, node)?),
            Write::SaveEpoch(epoch) => drop(records::save_epoch(db, epoch)?),
            Write::SaveTerm(term) => drop(records::save_term(db, *term)?),
            Write::Expire(cutoff) => {
                let expired = records::expire(db, *cutoff)?;
                outcomes.extend(expired.into_iter().map(WriteOutcome::Expired));
                usage::merge_old(db, *cutoff)?;
            }
            Write::LookUpEnd(_) => {}
        }
        outcomes.extend(write.outcome(result));
    }
    if job_writes > 0 {
        records::count_writes(db, job_writes)?;
    }
    Ok(outcomes)
}

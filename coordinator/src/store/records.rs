//! The statements on the tables of jobs and nodes. Rows hold the messages of `stored.proto`.

use mpictl_common::ids::{JobId, NameError, NodeName, UserName};
use mpictl_proto::v1 as pb;
use prost::Message;
use rusqlite::{Connection, OptionalExtension, Params, params};

use super::usage;
use crate::cluster::{Change, EndedFrom, JobQuery, Part, Record, SavedState, Time};
use crate::database::DatabaseError;

/// The most jobs that one commit deletes, so that expiry never holds up a submission for long.
const EXPIRY_BATCH: u32 = 2000;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Open(#[from] DatabaseError),
    #[error("the database: {0}")]
    Sql(#[from] rusqlite::Error),
    #[error("the database holds a damaged record: {0}")]
    Record(#[from] prost::DecodeError),
    #[error("the database holds a damaged record: {0}")]
    Name(#[from] NameError),
    #[error("cannot keep room in reserve for the database: {0}")]
    Reserve(std::io::Error),
    #[error("cannot start the database writer: {0}")]
    Thread(#[from] std::io::Error),
}

pub fn load(db: &Connection) -> Result<SavedState, StoreError> {
    let mut jobs: Vec<pb::StoredJob> =
        messages(db, "SELECT live FROM jobs WHERE ended_at_ms IS NULL ORDER BY rowid", [])?;
    jobs.sort_by_key(|job| job.submitted_at_ms);
    let mut parts = db.prepare("SELECT part FROM job_parts WHERE job = ?1 ORDER BY key")?;
    for job in &mut jobs {
        for part in parts.query_map([job.id.clone()], |row| row.get::<_, Vec<u8>>(0))? {
            job.merge(part?.as_slice())?;
        }
    }
    let epoch =
        db.query_row("SELECT restores, writes, awaits_nodes, term FROM epoch", [], |row| {
            let (restores, writes, awaits_nodes, term): (_, i64, _, i64) = row.try_into()?;
            Ok(pb::StoredEpoch { restores, writes: writes as u64, awaits_nodes, term: term as u64 })
        })?;
    let nodes = messages(db, "SELECT node FROM nodes", [])?;
    Ok(SavedState { epoch, nodes, jobs, past_use: usage::recent(db)? })
}

pub fn ended(
    db: &Connection,
    id: JobId,
    with_shares: bool,
) -> Result<Option<pb::JobStatus>, StoreError> {
    let query =
        "SELECT iif(?2, status, summary) FROM jobs WHERE id = ?1 AND ended_at_ms IS NOT NULL";
    Ok(messages(db, query, params![id.to_string(), with_shares])?.pop())
}

/// Returns the summaries of the last jobs to end that a query asks for, and how many more there are.
pub fn latest_ended(
    db: &Connection,
    query: &JobQuery,
) -> Result<(Vec<pb::JobStatus>, u64), StoreError> {
    let (filter, most) = (query.filter(), query.request.ended_limit as usize);
    // Only a whole status names nodes.
    let (column, listed) =
        if query.lists_members() { ("status", "1") } else { ("summary", "NOT is_member") };
    let by_id = if filter.id_prefix.is_empty() { "?1 = ''" } else { "id BETWEEN ?1 AND ?1 || '~'" };
    let chosen = format!("FROM jobs WHERE ended_at_ms <= ?2 AND {listed} AND {by_id}");
    let mut select =
        db.prepare_cached(&format!("SELECT {column} {chosen} ORDER BY ended_at_ms DESC"))?;
    let EndedFrom { until, mut skip } = query.ended_from;
    let chosen_by = params![filter.id_prefix, until.map_or(i64::MAX, |until| until.0 as i64)];
    let (mut rows, mut latest, mut more) = (select.query(chosen_by)?, Vec::new(), 0);
    while let Some(row) = rows.next()? {
        if latest.len() == most && query.is_unfiltered() {
            let all: i64 =
                db.query_row(&format!("SELECT count(*) {chosen}"), chosen_by, |it| it.get(0))?;
            return Ok((
                latest,
                (all as u64).saturating_sub((query.ended_from.skip + most) as u64),
            ));
        }
        let job = pb::JobStatus::decode(row.get::<_, Vec<u8>>(0)?.as_slice())?;
        match query.passes_whole(&job) {
            true if skip > 0 => skip -= 1,
            // Each is cut as it is read, since earlier releases stored summaries of any size.
            true if latest.len() < most => latest.push(crate::summary::for_list(job)),
            true => more += 1,
            false => {}
        }
    }
    Ok((latest, more))
}

pub fn job_of_request(
    db: &Connection,
    user: &UserName,
    request_id: &str,
) -> Result<Option<JobId>, StoreError> {
    let mut query = db.prepare_cached("SELECT id FROM jobs WHERE user = ?1 AND request_id = ?2")?;
    let id: Option<String> =
        query.query_row([user.as_str(), request_id], |row| row.get(0)).optional()?;
    Ok(id.map(|id| id.parse()).transpose()?)
}

pub fn contains(db: &Connection, id: JobId) -> Result<bool, StoreError> {
    Ok(db.prepare_cached("SELECT 1 FROM jobs WHERE id = ?1")?.exists([id.to_string()])?)
}

/// Stores a job. It fails on a constraint, and changes nothing, if another job has the same request id.
pub fn save_job(db: &Connection, record: &Record) -> rusqlite::Result<()> {
    match record {
        Record::Live(change) => save_change(db, change),
        Record::Ended { request_id, status } => {
            let was_counted = db
                .prepare_cached("SELECT 1 FROM jobs WHERE id = ?1 AND ended_at_ms IS NOT NULL")?
                .exists([&status.id])?;
            db.prepare_cached(
                "INSERT INTO jobs (id, user, request_id, ended_at_ms, summary, status, is_member)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                 ON CONFLICT (id) DO UPDATE SET live = NULL, ended_at_ms = ?4, summary = ?5, status = ?6, is_member = ?7",
            )?
            .execute(params![
                status.id,
                status.user,
                request_id,
                status.ended_at_ms() as i64,
                summary(status).encode_to_vec(),
                status.encode_to_vec(),
                status.membership.is_some()
            ])?;
            if !was_counted {
                usage::add(db, status)?;
            }
            delete_parts_from(db, &status.id, &Part::Spec)
        }
    }
}

fn save_change(db: &Connection, change: &Change) -> rusqlite::Result<()> {
    let head = &change.head;
    db.prepare_cached(
        "INSERT INTO jobs (id, user, request_id, live) VALUES (?1, ?2, ?3, ?4)
         ON CONFLICT (id) DO UPDATE SET live = ?4",
    )?
    .execute(params![head.id, head.user, head.request_id, head.encode_to_vec()])?;
    if change.replaces_attempt() {
        delete_parts_from(db, &head.id, &Part::PLACEMENT)?;
    }
    for (part, value) in &change.parts {
        match value {
            Some(value) => db
                .prepare_cached("INSERT OR REPLACE INTO job_parts VALUES (?1, ?2, ?3)")?
                .execute(params![head.id, key_of(part), value.encode_to_vec()])?,
            None => db
                .prepare_cached("DELETE FROM job_parts WHERE job = ?1 AND key = ?2")?
                .execute(params![head.id, key_of(part)])?,
        };
    }
    Ok(())
}

/// Deletes a job's part, and all that sort after it.
fn delete_parts_from(db: &Connection, job: &str, first: &Part) -> rusqlite::Result<()> {
    let mut delete = db.prepare_cached("DELETE FROM job_parts WHERE job = ?1 AND key >= ?2")?;
    delete.execute(params![job, key_of(first)]).map(drop)
}

/// Makes the bytes that name a part. They sort as the parts do.
fn key_of(part: &Part) -> Vec<u8> {
    match part {
        Part::Spec => vec![10],
        Part::Notice(index) => [&[20][..], &index.to_be_bytes()].concat(),
        Part::Failures(number) => [&[25][..], &number.to_be_bytes()].concat(),
        Part::World(number) => [&[30][..], &number.to_be_bytes()].concat(),
        Part::Name(key) => [&[40][..], key].concat(),
        Part::Answer(share, number) => {
            [&[50][..], &share.to_be_bytes(), &number.to_be_bytes()].concat()
        }
    }
}

pub fn save_epoch(db: &Connection, epoch: &pb::StoredEpoch) -> rusqlite::Result<usize> {
    db.prepare_cached("UPDATE epoch SET restores = ?1, awaits_nodes = ?2")?
        .execute(params![epoch.restores, epoch.awaits_nodes])
}

pub fn save_term(db: &Connection, term: u64) -> rusqlite::Result<usize> {
    db.execute("UPDATE epoch SET term = max(term, ?1)", [term as i64])
}

/// Adds to the count of jobs' writes, which tells a backup from the state that it was copied from.
pub fn count_writes(db: &Connection, writes: u32) -> rusqlite::Result<usize> {
    db.prepare_cached("UPDATE epoch SET writes = writes + ?1")?.execute([writes])
}

pub fn save_node(db: &Connection, node: &pb::StoredNode) -> rusqlite::Result<usize> {
    db.prepare_cached("INSERT OR REPLACE INTO nodes VALUES (?1, ?2)")?
        .execute(params![node.name, node.encode_to_vec()])
}

pub fn delete_node(db: &Connection, node: &NodeName) -> rusqlite::Result<usize> {
    db.prepare_cached("DELETE FROM nodes WHERE name = ?1")?.execute([node.as_str()])
}

/// Deletes the oldest jobs that ended before `cutoff`, and returns their ids.
pub fn expire(db: &Connection, cutoff: Time) -> rusqlite::Result<Vec<JobId>> {
    let mut delete = db.prepare_cached(
        "DELETE FROM jobs WHERE rowid IN (SELECT rowid FROM jobs WHERE ended_at_ms < ?1 ORDER BY ended_at_ms LIMIT ?2)
         RETURNING id",
    )?;
    let ids =
        delete.query_map(params![cutoff.0 as i64, EXPIRY_BATCH], |row| row.get::<_, String>(0))?;
    // A row with a damaged id has no output to delete.
    ids.filter_map(|id| id.map(|id| id.parse().ok()).transpose()).collect()
}

/// Copies the summary of a status.
pub fn summary(status: &pb::JobStatus) -> pb::JobStatus {
    crate::summary::of(status.clone())
}

/// Runs a query whose first column holds protobuf messages, and decodes them.
fn messages<M: Message + Default>(
    db: &Connection,
    query: &str,
    params: impl Params,
) -> Result<Vec<M>, StoreError> {
    let mut query = db.prepare_cached(query)?;
    let rows = query.query_map(params, |row| row.get::<_, Vec<u8>>(0))?;
    rows.map(|bytes| Ok(M::decode(bytes?.as_slice())?)).collect()
}

//! The table `usage`, which has what each ended job booked and used, and outlasts the job's record. Old rows are
//! merged into one for each user and day, so the table stays small.

use std::ops::RangeInclusive;

use mpictl_common::ids::UserName;
use mpictl_proto::v1 as pb;
use rusqlite::{Connection, Row, params};

use super::StoreError;
use crate::cluster::{PastUse, Time};

const DAY_MS: i64 = 86_400_000;
/// How long after a job's record has expired its row is merged.
const MERGE_DELAY_MS: i64 = 7 * DAY_MS;
/// The most rows that one commit merges, unless more ended in the same millisecond.
const MERGE_BATCH: u32 = 2000;
/// Use that is older than this, counted from the last job's end, no longer matters to fair share.
const RECENT_MS: i64 = 70 * DAY_MS;

/// A user, with a count of jobs and their usage.
pub type UserUsage = (UserName, (u64, pb::Usage));

/// Adds the row of a job that has ended, if it ever had nodes.
pub fn add(db: &Connection, job: &pb::JobStatus) -> rusqlite::Result<()> {
    let usage = job.usage.unwrap_or_default();
    let (booked, used) = (usage.booked.unwrap_or_default(), usage.used.unwrap_or_default());
    if job.array.is_some() || (job.started_at_ms.is_none() && booked.core_seconds == 0.0) {
        return Ok(());
    }
    let started_at_ms = job.started_at_ms.unwrap_or(job.submitted_at_ms);
    let mut insert = db
        .prepare_cached("INSERT INTO usage VALUES (?1, NULL, 1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)")?;
    insert
        .execute(params![
            job.user,
            started_at_ms as i64,
            job.ended_at_ms() as i64,
            booked.core_seconds,
            booked.memory_byte_seconds,
            booked.gpu_seconds,
            used.core_seconds,
            used.memory_byte_seconds,
            used.gpu_seconds,
        ])
        .map(drop)
}

/// Merges the oldest rows of the jobs that ended well before `expired`.
pub fn merge_old(db: &Connection, expired: Time) -> rusqlite::Result<()> {
    let last: Option<i64> = db
        .prepare_cached(
            "SELECT max(ended_at_ms) FROM (
                SELECT ended_at_ms FROM usage WHERE day IS NULL AND ended_at_ms < ?1 ORDER BY ended_at_ms LIMIT ?2)",
        )?
        .query_row(params![expired.0 as i64 - MERGE_DELAY_MS, MERGE_BATCH], |row| row.get(0))?;
    let Some(last) = last else { return Ok(()) };
    db.execute(
        "INSERT INTO usage
         SELECT user, ended_at_ms / ?2, sum(jobs), min(started_at_ms), max(ended_at_ms), sum(booked_cores),
            sum(booked_memory), sum(booked_gpus), sum(used_cores), sum(used_memory), sum(used_gpus)
         FROM usage WHERE day IS NULL AND ended_at_ms <= ?1 GROUP BY 1, 2
         ON CONFLICT (user, day) WHERE day IS NOT NULL DO UPDATE SET jobs = jobs + excluded.jobs,
            started_at_ms = min(started_at_ms, excluded.started_at_ms),
            ended_at_ms = max(ended_at_ms, excluded.ended_at_ms),
            booked_cores = booked_cores + excluded.booked_cores,
            booked_memory = booked_memory + excluded.booked_memory,
            booked_gpus = booked_gpus + excluded.booked_gpus,
            used_cores = used_cores + excluded.used_cores,
            used_memory = used_memory + excluded.used_memory,
            used_gpus = used_gpus + excluded.used_gpus",
        [last, DAY_MS],
    )?;
    db.execute("DELETE FROM usage WHERE day IS NULL AND ended_at_ms <= ?1", [last]).map(drop)
}

/// Sums up the jobs that ended in a span. One that began before it counts in proportion.
pub fn by_user(db: &Connection, span: RangeInclusive<Time>) -> Result<Vec<UserUsage>, StoreError> {
    let mut query = db.prepare_cached(
        "SELECT user, sum(jobs), sum(part * booked_cores), sum(part * booked_memory), sum(part * booked_gpus),
            sum(part * used_cores), sum(part * used_memory), sum(part * used_gpus)
         FROM (SELECT *, iif(started_at_ms >= ?1, 1.0, (ended_at_ms - ?1) * 1.0 / (ended_at_ms - started_at_ms)) AS part
            FROM usage WHERE ended_at_ms BETWEEN ?1 AND ?2)
         GROUP BY user",
    )?;
    let amounts = |row: &Row<'_>, first: usize| {
        Ok::<_, StoreError>(Some(pb::ResourceTime {
            core_seconds: row.get(first)?,
            memory_byte_seconds: row.get(first + 1)?,
            gpu_seconds: row.get(first + 2)?,
        }))
    };
    let rows = query.query_and_then([span.start().0 as i64, span.end().0 as i64], |row| {
        let usage = pb::Usage { booked: amounts(row, 2)?, used: amounts(row, 5)? };
        Ok((row.get::<_, String>(0)?.parse()?, (row.get::<_, i64>(1)? as u64, usage)))
    })?;
    rows.collect()
}

/// Reads the recent use of each user, by the hour.
pub fn recent(db: &Connection) -> Result<Vec<PastUse>, StoreError> {
    let mut query = db.prepare(
        "SELECT user, max(ended_at_ms), sum(booked_cores) FROM usage
         WHERE ended_at_ms > (SELECT max(ended_at_ms) FROM usage) - ?1 GROUP BY user, ended_at_ms / 3600000",
    )?;
    let rows = query.query_and_then([RECENT_MS], |row| {
        let (user, at, core_seconds): (String, i64, _) = row.try_into()?;
        Ok(PastUse { user: user.parse()?, at: Time(at as u64), core_seconds })
    })?;
    rows.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_old_rows_changes_no_total_and_a_span_takes_its_part() {
        let dir = tempfile::tempdir().unwrap();
        let db = crate::database::Database::open(&dir.path().join("state.db"))
            .unwrap()
            .reader()
            .unwrap();
        let record = |started, ended| {
            let booked = Some(pb::ResourceTime { core_seconds: 8.0, ..Default::default() });
            let job = pb::JobStatus {
                user: "u".into(),
                started_at_ms: Some(started),
                ended_at_ms: Some(ended),
                usage: Some(pb::Usage { booked, used: None }),
                ..Default::default()
            };
            add(&db, &job).unwrap();
        };
        let since = |ms| {
            let (_, (jobs, usage)) = by_user(&db, Time(ms)..=Time(u64::MAX / 2)).unwrap().remove(0);
            (jobs, usage.booked.unwrap().core_seconds)
        };
        record(0, 1000);
        record(2000, 6000);
        assert_eq!([since(0), since(5000)], [(2, 16.0), (1, 2.0)]);
        for (more, total) in [(7000, (3, 24.0)), (8000, (4, 32.0))] {
            record(more, more + 1);
            merge_old(&db, Time(8 * DAY_MS as u64)).unwrap();
            assert_eq!(db.query_row("SELECT count(*) FROM usage", [], |row| row.get(0)), Ok(1));
            assert_eq!(since(0), total);
        }
        assert_eq!(recent(&db).unwrap()[0].core_seconds, 32.0);
    }
}

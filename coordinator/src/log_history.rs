//! Remembers which store of logs took the jobs' output at each time. A coordinator that has taken over from one with
//! another store, or has started from a backup without logs, can then say what it lacks.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use mpictl_common::state_dir::write_private;
use mpictl_common::trust::Address;
use mpictl_proto::v1 as pb;
use rusqlite::params;

use crate::cluster::Time;
use crate::database::Database;
use crate::server::OpenError;

/// The file that names a store. It lies among the logs, so that it is copied, shared and lost with them.
const ID_FILE: &str = ".id";
/// How many changes of store are remembered.
const MAX_CHANGES: u32 = 1000;

/// The times in which other stores took the output, in order. Clones share them.
#[derive(Clone, Default)]
pub struct LogHistory(Arc<[Elsewhere]>);

struct Elsewhere {
    since: u64,
    until: u64,
    address: String,
}

impl LogHistory {
    /// Records that from `now` on the output goes to the store in `logs`, which the coordinator at `address` serves.
    pub async fn open(
        database: &Database,
        logs: &Path,
        address: &Address,
        now: Time,
    ) -> Result<Self, OpenError> {
        let file = logs.join(ID_FILE);
        if !file.exists() {
            let id = getrandom::u64().map_err(OpenError::Random)?.to_string();
            write_private(&file, id.as_bytes()).map_err(OpenError::LogId)?;
        }
        let id = fs::read_to_string(file).map_err(OpenError::LogId)?;
        let (own, address) = (id.clone(), address.to_string());
        let record = move |db: &rusqlite::Connection| {
            db.execute(
                "INSERT INTO log_stores SELECT ?1, ?2, ?3 WHERE ?2 IS NOT (SELECT id FROM log_stores ORDER BY rowid DESC)",
                params![now.0 as i64, own, address],
            )?;
            db.execute(
                "DELETE FROM log_stores WHERE rowid <= (SELECT max(rowid) FROM log_stores) - ?1",
                [MAX_CHANGES],
            )?;
            let mut select =
                db.prepare("SELECT since_ms, id, address FROM log_stores ORDER BY rowid")?;
            select.query_map([], |row| <(i64, String, String)>::try_from(row))?.collect()
        };
        let stores: Vec<_> = database.write_async(record).await?;
        // The first store also has what came before there was a history.
        let periods =
            stores.array_windows().enumerate().filter(|(_, [(_, store, _), _])| *store != id);
        let periods = periods.map(|(number, [(since, _, address), (until, ..)])| Elsewhere {
            since: if number == 0 { 0 } else { *since as u64 },
            until: *until as u64,
            address: address.clone(),
        });
        Ok(Self(periods.collect()))
    }

    /// Tells the user of the last time in which this job ran and its output went to another store, if there was one.
    pub fn missing(&self, job: &pb::JobStatus) -> Option<String> {
        let (started, ended) = (job.started_at_ms?, job.ended_at_ms.unwrap_or(u64::MAX));
        let Elsewhere { until, address, .. } =
            self.0.iter().rfind(|it| it.since <= ended && started <= it.until)?;
        let until = jiff::Timestamp::from_second((until / 1000) as i64).unwrap_or_default();
        Some(format!(
            "output that job {} wrote before {until} may be missing: the coordinator at {address} stored it, and this one has no copy",
            job.id
        ))
    }
}

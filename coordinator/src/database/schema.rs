//! The tables of the database, as a list of migrations. `user_version` counts those that have been applied.

use rusqlite::Connection;

use super::DatabaseError;

/// The schema's history. Only add to its end. A job's row holds its head in `live` until the job ends,
/// and then `summary` and `status`. The rest of a live job is in `job_parts`.
pub const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE jobs (
        id TEXT NOT NULL UNIQUE,
        user TEXT NOT NULL,
        request_id TEXT NOT NULL,
        ended_at_ms INTEGER,
        summary BLOB,
        status BLOB,
        live BLOB,
        UNIQUE (user, request_id)
    ) STRICT;
    CREATE INDEX jobs_by_end ON jobs (ended_at_ms);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, node BLOB NOT NULL) STRICT;
",
    "
    CREATE TABLE job_parts (
        job TEXT NOT NULL,
        key BLOB NOT NULL,
        part BLOB NOT NULL,
        PRIMARY KEY (job, key)
    ) STRICT;
    CREATE TABLE epoch (
        restores INTEGER NOT NULL,
        writes INTEGER NOT NULL,
        awaits_nodes INTEGER NOT NULL
    ) STRICT;
    INSERT INTO epoch VALUES (0, 0, 0);
",
    "
    ALTER TABLE jobs ADD COLUMN is_member INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX listed_jobs ON jobs (ended_at_ms) WHERE NOT is_member;
    CREATE TABLE usage (
        user TEXT NOT NULL,
        -- Null in the row of one job. Otherwise the row sums up the jobs that ended on this day.
        day INTEGER,
        jobs INTEGER NOT NULL,
        started_at_ms INTEGER NOT NULL,
        ended_at_ms INTEGER NOT NULL,
        -- Each of these is multiplied by seconds.
        booked_cores REAL NOT NULL,
        booked_memory REAL NOT NULL,
        booked_gpus REAL NOT NULL,
        used_cores REAL NOT NULL,
        used_memory REAL NOT NULL,
        used_gpus REAL NOT NULL
    ) STRICT;
    CREATE INDEX usage_by_end ON usage (day, ended_at_ms);
    CREATE UNIQUE INDEX usage_by_day ON usage (user, day) WHERE day IS NOT NULL;
",
    "
    CREATE TABLE tokens (
        hash BLOB PRIMARY KEY,
        -- Names the token in listings, and tells nothing of its secret.
        id TEXT NOT NULL AS (lower(hex(substr(hash, 1, 6)))),
        user TEXT,
        -- Null when the coordinator's own process made it.
        creator TEXT,
        uses INTEGER NOT NULL,
        uses_left INTEGER NOT NULL,
        expires_at_ms INTEGER NOT NULL,
        admin INTEGER NOT NULL DEFAULT 0
    ) STRICT;
    CREATE TABLE enrolments (
        token BLOB NOT NULL,
        key BLOB NOT NULL,
        name TEXT NOT NULL,
        PRIMARY KEY (token, key, name)
    ) STRICT;
    CREATE TABLE node_keys (name TEXT PRIMARY KEY, key BLOB NOT NULL) STRICT;
    CREATE TABLE principals (
        role TEXT NOT NULL,
        name TEXT NOT NULL,
        key BLOB NOT NULL,
        expires_at_ms INTEGER NOT NULL,
        PRIMARY KEY (role, name, key)
    ) STRICT;
    ALTER TABLE epoch ADD COLUMN term INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE clock (history TEXT NOT NULL) STRICT;
    -- Which store of logs took the jobs' output from each time on, and the address of its coordinator.
    CREATE TABLE log_stores (since_ms INTEGER NOT NULL, id TEXT NOT NULL, address TEXT NOT NULL) STRICT;
    -- The output of a cluster for one job, as messages of the type Remains.
    CREATE TABLE output (part BLOB NOT NULL) STRICT;
",
];

pub fn version(db: &Connection) -> rusqlite::Result<usize> {
    db.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).map(|it| it as usize)
}

/// Applies the migrations that the database lacks. They share one transaction, so that a failed upgrade
/// leaves a file that the older version still opens.
pub fn migrate(db: &Connection, migrations: &[&str]) -> Result<(), DatabaseError> {
    let (found, known) = (version(db)?, migrations.len());
    let pending = migrations.get(found..).ok_or(DatabaseError::Newer { found, known })?;
    if !pending.is_empty() {
        let transaction = db.unchecked_transaction()?;
        pending.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        transaction.pragma_update(None, "user_version", known as i64)?;
        transaction.commit()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migrations_apply_once_wholly_and_only_forwards() {
        let db = Connection::open_in_memory().unwrap();
        let (create, insert) = ("CREATE TABLE t (a)", "INSERT INTO t VALUES (1)");
        migrate(&db, &[create]).unwrap();
        assert!(matches!(migrate(&db, &[create, insert, "nonsense"]), Err(DatabaseError::Sql(_))));
        for _ in 0..2 {
            migrate(&db, &[create, insert]).unwrap();
            assert_eq!(db.query_row("SELECT count(*) FROM t", [], |row| row.get(0)), Ok(1));
        }
        assert!(matches!(
            migrate(&db, &[create]),
            Err(DatabaseError::Newer { found: 2, known: 1 })
        ));
    }
}

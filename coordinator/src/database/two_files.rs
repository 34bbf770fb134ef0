//! Converts the layout of version 1, in which jobs and trust had a database each.

use std::path::Path;

use super::schema::MIGRATIONS;
use super::{DatabaseError, build, remove, rows};

/// In the order in which a first start made them.
pub const NAMES: [&str; 2] = ["trust.db", "jobs.db"];

/// Makes the database `path` from those of the two files that `dir` has, unless an earlier call has. Then it
/// deletes them.
pub fn merge(dir: &Path, path: &Path) -> Result<(), DatabaseError> {
    let [trust, jobs] = NAMES.map(|name| dir.join(name));
    if !path.exists() && (trust.exists() || jobs.exists()) {
        build(path, |db| {
            rows::load(db, rows::all(&super::connect(&jobs)?)?, MIGRATIONS)?;
            let old = super::connect(&trust)?;
            db.execute("ATTACH ?1 AS old", [trust.to_string_lossy()])?;
            for table in rows::tables(&old)? {
                let new_name = if table == "nodes" { "node_keys" } else { &table };
                let columns = rows::columns(&old, &table)?;
                db.execute(
                    &format!(
                        "INSERT INTO main.{new_name} ({columns}) SELECT {columns} FROM old.{table}"
                    ),
                    [],
                )?;
            }
            Ok(db.execute_batch("DETACH old")?)
        })?;
    }
    [trust, jobs, dir.join("jobs.reserve")].iter().try_for_each(|file| remove(file))
}

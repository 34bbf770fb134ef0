//! Converts the layout of version 1, in which jobs and trust had a database each.

use std::path::Path;

use super::schema::MIGRATIONS;
use super::{DatabaseError, build, remove, rows};

/// In the order in which a first start made them.
pub const NAMES: [&str; 2] = ["trust.db", "jobs.db"];

/// Makes the database `path` from the two files of `dir`, in place of any that is there.
pub fn merge(dir: &Path, path: &Path) -> Result<(), DatabaseError> {
    let [trust, jobs] = NAMES.map(|name| dir.join(name));
    // It only holds room on the disk, which the copy may need.
    remove(&dir.join("jobs.reserve"))?;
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
    })
}

/// Deletes the two files.
pub fn discard(dir: &Path) -> Result<(), DatabaseError> {
    NAMES.iter().try_for_each(|name| remove(&dir.join(name)))
}

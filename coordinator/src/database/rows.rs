//! Turns a database into rows and back, and finds the rows that a transaction has changed. It works for any schema.

use std::collections::{BTreeMap, HashMap};

use mpictl_proto::v1::stored_cell::Value;
use mpictl_proto::v1::{StoredCell, StoredRow};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, Result, params_from_iter};

use super::{DatabaseError, schema};

/// No real table has this name. Its one row holds the version of the schema, and comes after all others.
pub const VERSION_TABLE: &str = "~version";

/// Has the connection note each row that it changes from now on. A rollback undoes the notes too.
pub fn note_changes(db: &Connection) -> Result<()> {
    // Without recursive triggers, the rows that REPLACE deletes would go unnoticed.
    db.execute_batch(
        "PRAGMA temp_store = MEMORY; PRAGMA recursive_triggers = ON;
         CREATE TEMP TABLE changed (name TEXT, id INTEGER)",
    )?;
    for table in tables(db)? {
        for (event, row) in [("INSERT", "NEW"), ("UPDATE", "NEW"), ("DELETE", "OLD")] {
            db.execute_batch(&format!(
                "CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON main.{table}
                 BEGIN INSERT INTO changed VALUES ('{table}', {row}.rowid); END"
            ))?;
        }
    }
    Ok(())
}

/// Returns the rows that have changed since the last call, as they are now.
pub fn take_changes(db: &Connection) -> Result<Vec<StoredRow>> {
    let mut noted = db.prepare_cached("SELECT DISTINCT name, id FROM changed")?;
    let (mut rows, mut selects) = (Vec::new(), HashMap::new());
    for key in noted.query_map([], |row| <(String, i64)>::try_from(row))? {
        let (table, id) = key?;
        if !selects.contains_key(&table) {
            let select =
                format!("SELECT rowid, {} FROM {table} WHERE rowid = ?1", columns(db, &table)?);
            selects.insert(table.clone(), select);
        }
        let row = db
            .prepare_cached(&selects[&table])?
            .query_row([id], |row| read(&table, row))
            .optional()?;
        rows.push(row.unwrap_or(StoredRow { table, id, cells: Vec::new() }));
    }
    db.prepare_cached("DELETE FROM changed")?.execute([])?;
    Ok(rows)
}

/// Keeps only the last change of each row. The version stays at the end.
pub fn last_of_each(changes: Vec<StoredRow>) -> Vec<StoredRow> {
    let by_key = changes.into_iter().map(|row| ((row.table.clone(), row.id), row));
    let mut last = BTreeMap::new();
    last.extend(by_key);
    last.into_values().collect()
}

/// Passes every row to `take`.
pub fn each<E: From<DatabaseError>>(
    db: &Connection,
    mut take: impl FnMut(StoredRow) -> Result<(), E>,
) -> Result<(), E> {
    let failed = DatabaseError::Sql;
    for table in tables(db).map_err(failed)? {
        let select = format!("SELECT rowid, {} FROM {table}", columns(db, &table).map_err(failed)?);
        let mut select = db.prepare(&select).map_err(failed)?;
        for row in select.query_map([], |row| read(&table, row)).map_err(failed)? {
            take(row.map_err(failed)?)?;
        }
    }
    let value = Some(Value::Integer(schema::version(db).map_err(failed)? as i64));
    take(StoredRow { table: VERSION_TABLE.into(), id: 0, cells: vec![StoredCell { value }] })
}

/// Returns every row.
pub fn all(db: &Connection) -> Result<Vec<StoredRow>, DatabaseError> {
    let mut rows = Vec::new();
    let add = |row| {
        rows.push(row);
        Ok(())
    };
    each(db, add).map(|()| rows)
}

/// Returns the version of the schema that these rows belong to.
pub fn version_of(rows: &[StoredRow]) -> Option<usize> {
    match rows.iter().rfind(|row| row.table == VERSION_TABLE)?.cells.first()?.value {
        Some(Value::Integer(version)) => version.try_into().ok(),
        _ => None,
    }
}

/// Returns the epoch's counts of restores and of writes, which order two copies of one cluster.
pub fn progress_of(rows: &[StoredRow]) -> Vec<i64> {
    let cells = rows.iter().find(|row| row.table == "epoch").into_iter().flat_map(|row| &row.cells);
    cells.take(2).filter_map(|cell| value_of(cell).as_i64().ok()).collect()
}

/// Fills a new database with rows of any earlier schema, and brings it up to date. With no rows, it is a new cluster's.
pub fn load(
    db: &Connection,
    rows: Vec<StoredRow>,
    migrations: &[&str],
) -> Result<(), DatabaseError> {
    if let Some(found) = version_of(&rows) {
        let known = migrations.len();
        schema::migrate(db, migrations.get(..found).ok_or(DatabaseError::Newer { found, known })?)?;
        let (transaction, mut inserts) = (db.unchecked_transaction()?, HashMap::new());
        for table in tables(db)? {
            db.execute(&format!("DELETE FROM {table}"), [])?;
            let columns = columns(db, &table)?;
            let values = ", ?".repeat(columns.split(',').count());
            inserts.insert(
                table.clone(),
                db.prepare(&format!("INSERT INTO {table} (rowid, {columns}) VALUES (?{values})"))?,
            );
        }
        for row in rows.into_iter().filter(|row| row.table != VERSION_TABLE) {
            let unknown = || rusqlite::Error::InvalidColumnName(row.table.clone());
            let cells =
                [ValueRef::Integer(row.id)].into_iter().chain(row.cells.iter().map(value_of));
            inserts.get_mut(&row.table).ok_or_else(unknown)?.execute(params_from_iter(cells))?;
        }
        transaction.commit()?;
    }
    schema::migrate(db, migrations)
}

pub fn tables(db: &Connection) -> Result<Vec<String>> {
    db.prepare("SELECT name FROM main.sqlite_schema WHERE type = 'table'")?
        .query_map([], |row| row.get(0))?
        .collect()
}

/// Lists a table's columns with commas between, less those that SQLite computes.
pub fn columns(db: &Connection, table: &str) -> Result<String> {
    let query = "SELECT group_concat(name, ',' ORDER BY cid) FROM pragma_table_info(?1)";
    db.prepare_cached(query)?.query_row([table], |row| row.get(0))
}

/// Reads a result whose first column is the rowid.
fn read(table: &str, row: &rusqlite::Row<'_>) -> Result<StoredRow> {
    let cell = |column| {
        let value = match row.get_ref(column)? {
            ValueRef::Null => None,
            ValueRef::Integer(integer) => Some(Value::Integer(integer)),
            ValueRef::Real(real) => Some(Value::Real(real)),
            ValueRef::Text(_) => Some(Value::Text(row.get(column)?)),
            ValueRef::Blob(blob) => Some(Value::Blob(blob.to_vec().into())),
        };
        Ok(StoredCell { value })
    };
    let cells = (1..row.as_ref().column_count()).map(cell).collect::<Result<_>>()?;
    Ok(StoredRow { table: table.to_owned(), id: row.get(0)?, cells })
}

fn value_of(cell: &StoredCell) -> ValueRef<'_> {
    match &cell.value {
        None => ValueRef::Null,
        Some(Value::Integer(integer)) => ValueRef::Integer(*integer),
        Some(Value::Real(real)) => ValueRef::Real(*real),
        Some(Value::Text(text)) => ValueRef::Text(text.as_bytes()),
        Some(Value::Blob(blob)) => ValueRef::Blob(blob),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEMA: [&str; 2] = [
        "CREATE TABLE t (k TEXT PRIMARY KEY, n INTEGER, hidden AS (n + 1), r REAL, b BLOB); INSERT INTO t (k) VALUES ('first')",
        "ALTER TABLE t ADD COLUMN later INTEGER NOT NULL DEFAULT 7",
    ];

    fn loaded(rows: Vec<StoredRow>, migrations: &[&str]) -> Connection {
        let db = Connection::open_in_memory().unwrap();
        load(&db, rows, migrations).unwrap();
        db
    }

    fn all(db: &Connection) -> Vec<StoredRow> {
        super::all(db).unwrap()
    }

    #[test]
    fn the_changes_keep_a_copy_equal_whatever_statements_made_them() {
        for seed in 0..30 {
            let (db, mut random) = (loaded(Vec::new(), &SCHEMA), fastrand::Rng::with_seed(seed));
            let mut copy = all(&db);
            note_changes(&db).unwrap();
            for step in 0..60 {
                let key = random.u8(..6);
                let statements = [
                    format!(
                        "INSERT OR REPLACE INTO t (k, n, r, b) VALUES ('{key}', {step}, 0.5, x'00ff')"
                    ),
                    format!(
                        "INSERT INTO t (k, b) VALUES ('{key}', x'') ON CONFLICT DO UPDATE SET n = -{step}"
                    ),
                    format!("DELETE FROM t WHERE k >= '{key}'"),
                    "DELETE FROM t".to_owned(),
                    "SAVEPOINT s; UPDATE t SET n = 0; ROLLBACK TO s; RELEASE s".to_owned(),
                ];
                db.execute_batch(&random.choice(statements).unwrap()).unwrap();
                if random.bool() {
                    copy = last_of_each([copy, take_changes(&db).unwrap()].concat());
                    copy.retain(|row| !row.cells.is_empty());
                    assert_eq!(copy, all(&db), "seed {seed}");
                }
            }
            assert_eq!(all(&loaded(all(&db), &SCHEMA)), all(&db), "seed {seed}");
        }
    }

    #[test]
    fn rows_of_an_earlier_schema_are_migrated_and_those_of_a_later_one_refused() {
        let db = loaded(all(&loaded(Vec::new(), &SCHEMA[..1])), &SCHEMA);
        assert_eq!(db.query_row("SELECT sum(later) FROM t", [], |row| row.get(0)), Ok(7));
        let older = Connection::open_in_memory().unwrap();
        assert!(matches!(load(&older, all(&db), &SCHEMA[..1]), Err(DatabaseError::Newer { .. })));
    }
}

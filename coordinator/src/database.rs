//! Opens the coordinator's SQLite files: private, durable at each commit, and at the newest schema.
//!
//! A schema is a list of migrations that is only ever added to. `user_version` counts those applied.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error("cannot create the database {path:?}: {cause}")]
    Create { path: PathBuf, cause: io::Error },
    #[error("cannot open the database {path:?}: {cause}")]
    Open { path: PathBuf, cause: rusqlite::Error },
    #[error(
        "a newer mpictl wrote {path:?} (schema {found}, and this one knows {known}); upgrade mpictl"
    )]
    Newer { path: PathBuf, found: u32, known: usize },
}

/// Opens or creates a database that only its owner can read, and applies the migrations that it
/// lacks.
pub fn open(path: &Path, migrations: &[&str]) -> Result<Connection, DatabaseError> {
    // SQLite would follow the umask. It gives its side files the mode of this one.
    if let Err(cause) = File::options().write(true).create_new(true).mode(0o600).open(path)
        && cause.kind() != io::ErrorKind::AlreadyExists
    {
        return Err(DatabaseError::Create { path: path.to_owned(), cause });
    }
    let connection = Connection::open(path).and_then(|connection| {
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        Ok(connection)
    });
    migrate(connection, path, migrations)
}

/// Makes a database with the same schema that touches no file.
pub fn in_memory(migrations: &[&str]) -> Result<Connection, DatabaseError> {
    migrate(Connection::open_in_memory(), Path::new(":memory:"), migrations)
}

fn migrate(
    connection: rusqlite::Result<Connection>,
    path: &Path,
    migrations: &[&str],
) -> Result<Connection, DatabaseError> {
    let failed = |cause| DatabaseError::Open { path: path.to_owned(), cause };
    let mut connection = connection.map_err(failed)?;
    let found: u32 =
        connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    let known = migrations.len();
    match migrations.get(found as usize..) {
        None => return Err(DatabaseError::Newer { path: path.to_owned(), found, known }),
        Some([]) => {}
        Some(pending) => apply(&mut connection, pending, known).map_err(failed)?,
    }
    Ok(connection)
}

/// Applies migrations in one transaction, so that a failed upgrade leaves a file that the older
/// version still opens.
fn apply(connection: &mut Connection, pending: &[&str], version: usize) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    pending.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
    transaction.pragma_update(None, "user_version", version as i64)?;
    transaction.commit()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn migrations_apply_once_wholly_and_only_forwards() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("test.db");
        let (create, insert) = ("CREATE TABLE t (a)", "INSERT INTO t VALUES (1)");
        open(&path, &[create]).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert!(matches!(
            open(&path, &[create, insert, "nonsense"]),
            Err(DatabaseError::Open { .. })
        ));
        for _ in 0..2 {
            let db = open(&path, &[create, insert]).unwrap();
            assert_eq!(db.query_row("SELECT count(*) FROM t", [], |row| row.get(0)), Ok(1));
        }
        assert!(matches!(
            open(&path, &[create]),
            Err(DatabaseError::Newer { found: 2, known: 1, .. })
        ));
    }
}

//! The one database of a coordinator, which holds its jobs, its nodes and its trust.
//!
//! SQLite answers every query. Either its file is the lasting copy, or a [`Mirror`] is, so that a coordinator on
//! another machine can carry on. A transaction then counts only once the mirror has the rows that it changed, and the
//! file is rebuilt from the mirror at each start. A backup holds the same rows.
//!
//! Every call may block, so async code must make it on another thread.

mod folder;
mod mirror;
mod rows;
mod schema;
pub mod two_files;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mpictl_common::task::{self, TaskError};
use mpictl_proto::v1::StoredRow;
use rusqlite::{Connection, ErrorCode};
use tokio::runtime::Handle;

pub use self::folder::FolderMirror;
pub use self::mirror::{Cipher, Mirror};
pub use self::rows::{VERSION_TABLE, progress_of};
use self::schema::MIGRATIONS;

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error("cannot use {path:?}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error("a newer mpictl wrote it (schema {found}, and this one knows {known}); upgrade mpictl")]
    Newer { found: usize, known: usize },
    #[error("{0}")]
    Mirror(String),
    #[error(transparent)]
    Thread(#[from] TaskError),
}

/// A handle to the database. Clones share it.
#[derive(Clone)]
pub struct Database(Arc<Shared>);

struct Shared {
    path: PathBuf,
    writer: Mutex<Connection>,
    /// With the runtime that its calls need.
    mirror: Option<(Arc<dyn Mirror>, Handle)>,
    /// Each open [`Snapshot`] holds a clone.
    snapshots: Arc<()>,
}

/// The rows as they were at one moment. Writes go on meanwhile.
pub struct Snapshot {
    reader: Connection,
    _open: Arc<()>,
}

impl DatabaseError {
    /// Whether more room might cure the error. SQLite reports a full quota as a failure of I/O.
    pub fn may_be_full(&self) -> bool {
        let Self::Sql(error) = self else { return false };
        matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
    }

    fn in_file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::File { path: path.to_owned(), cause }
    }
}

impl Database {
    /// Opens or creates a database whose file is the lasting copy.
    pub fn open(path: &Path) -> Result<Self, DatabaseError> {
        let writer = connect(path)?;
        schema::migrate(&writer, MIGRATIONS)?;
        Ok(Self::new(path, writer, None))
    }

    /// Makes a database that ends with the process, and that has no readers.
    pub fn in_memory() -> Result<Self, DatabaseError> {
        let writer = Connection::open_in_memory()?;
        schema::migrate(&writer, MIGRATIONS)?;
        Ok(Self::new(Path::new(""), writer, None))
    }

    /// Makes a database's file from the rows of a backup. It appears whole or not at all.
    pub fn create(path: &Path, rows: Vec<StoredRow>) -> Result<(), DatabaseError> {
        build(path, |db| rows::load(db, rows, MIGRATIONS))
    }

    /// Takes over the state that a mirror holds, and begins a new term. `held` are the mirror's rows. If there are
    /// none, it is given the rows of `seed`, or else those of a new cluster. `path` is for the working copy.
    pub async fn take_over(
        path: PathBuf,
        mirror: Arc<dyn Mirror>,
        held: Vec<StoredRow>,
        seed: Vec<StoredRow>,
    ) -> Result<Self, DatabaseError> {
        let runtime = Handle::current();
        task::blocking(move || Self::begin_term(&path, mirror, runtime, held, seed)).await?
    }

    fn begin_term(
        path: &Path,
        mirror: Arc<dyn Mirror>,
        runtime: Handle,
        held: Vec<StoredRow>,
        seed: Vec<StoredRow>,
    ) -> Result<Self, DatabaseError> {
        remove(path)?;
        let writer = connect(path)?;
        writer.pragma_update(None, "synchronous", "OFF")?;
        let is_current = rows::version_of(&held) == Some(MIGRATIONS.len());
        let mut changes = Vec::new();
        if !is_current {
            changes.extend(held.iter().map(|row| StoredRow { cells: Vec::new(), ..row.clone() }));
        }
        rows::load(&writer, if held.is_empty() { seed } else { held }, MIGRATIONS)?;
        rows::note_changes(&writer)?;
        writer.execute("UPDATE epoch SET term = term + 1", [])?;
        changes.extend(rows::take_changes(&writer)?);
        if !is_current {
            changes.extend(rows::all(&writer)?);
        }
        runtime
            .block_on(mirror.commit(rows::last_of_each(changes)))
            .map_err(DatabaseError::Mirror)?;
        Ok(Self::new(path, writer, Some((mirror, runtime))))
    }

    fn new(path: &Path, writer: Connection, mirror: Option<(Arc<dyn Mirror>, Handle)>) -> Self {
        let (path, writer) = (path.to_owned(), Mutex::new(writer));
        Self(Arc::new(Shared { path, writer, mirror, snapshots: Arc::default() }))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Runs `work` in one transaction, and returns once that is stored for good. After an error, nothing has changed.
    pub fn write<T>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, DatabaseError> {
        let mut writer = self.writer();
        let transaction = writer.transaction()?;
        let result = work(&transaction)?;
        let Some((mirror, runtime)) = &self.0.mirror else {
            transaction.commit()?;
            return Ok(result);
        };
        let changes = rows::take_changes(&transaction)?;
        if !changes.is_empty() {
            // This finds a full disk while the transaction can still be given up.
            transaction.cache_flush()?;
            runtime.block_on(mirror.commit(changes)).map_err(DatabaseError::Mirror)?;
        }
        if let Err(error) = transaction.commit() {
            task::fatal(format!("cannot write the working copy {:?}: {error}", self.path()));
        }
        Ok(result)
    }

    /// Does the same on another thread.
    pub async fn write_async<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, DatabaseError> {
        let database = self.clone();
        task::blocking(move || database.write(work)).await?
    }

    /// Returns the term of the cluster's epoch.
    pub async fn term(&self) -> Result<u64, DatabaseError> {
        self.write_async(|db| {
            db.query_row("SELECT term FROM epoch", [], |row| Ok(row.get::<_, i64>(0)? as u64))
        })
        .await
    }

    /// Opens a connection for reading, which never waits for a commit.
    pub fn reader(&self) -> Result<Connection, DatabaseError> {
        connect(self.path())
    }

    /// Returns every row.
    pub fn rows(&self) -> Result<Vec<StoredRow>, DatabaseError> {
        rows::all(&self.writer())
    }

    pub fn snapshot(&self) -> Result<Snapshot, DatabaseError> {
        let snapshot = Snapshot { _open: Arc::clone(&self.0.snapshots), reader: self.reader()? };
        // A transaction takes its moment from its first read.
        snapshot.reader.execute_batch("BEGIN")?;
        schema::version(&snapshot.reader)?;
        Ok(snapshot)
    }

    /// Overwrites the old versions of rows, which hold the environments of ended jobs. Returns false if a
    /// snapshot still needs them.
    pub fn erase_old_versions(&self) -> Result<bool, DatabaseError> {
        let is_free = Arc::strong_count(&self.0.snapshots) == 1;
        if is_free {
            self.writer().pragma_update(None, "wal_checkpoint", "TRUNCATE")?;
        }
        Ok(is_free)
    }

    /// Whether no other coordinator can have taken over by now. It does not block.
    pub fn is_ours(&self) -> bool {
        self.0.mirror.as_ref().is_none_or(|(mirror, _)| mirror.is_ours())
    }

    /// Says why the mirror should be given no new work, if it is nearly full. It does not block.
    pub fn lack_of_room(&self) -> Option<String> {
        self.0.mirror.as_ref()?.0.lack_of_room()
    }

    fn writer(&self) -> MutexGuard<'_, Connection> {
        self.0.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Snapshot {
    /// Passes every row to `take`.
    pub fn each<E: From<DatabaseError>>(
        &self,
        take: impl FnMut(StoredRow) -> Result<(), E>,
    ) -> Result<(), E> {
        rows::each(&self.reader, take)
    }
}

/// Opens or creates a file that only its owner can read, and that is durable at each commit.
fn connect(path: &Path) -> Result<Connection, DatabaseError> {
    // SQLite would follow the umask. It gives its side files the mode of this one.
    if let Err(cause) = File::options().write(true).create_new(true).mode(0o600).open(path)
        && cause.kind() != io::ErrorKind::AlreadyExists
    {
        return Err(DatabaseError::in_file(path)(cause));
    }
    let db = Connection::open(path)?;
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;",
    )?;
    db.set_prepared_statement_cache_capacity(64);
    Ok(db)
}

/// Fills a new database under another name, and then gives it its own.
fn build(
    path: &Path,
    fill: impl FnOnce(&Connection) -> Result<(), DatabaseError>,
) -> Result<(), DatabaseError> {
    let draft = path.with_added_extension("new");
    remove(&draft)?;
    let db = connect(&draft)?;
    fill(&db)?;
    db.pragma_update(None, "wal_checkpoint", "TRUNCATE")?;
    db.close().map_err(|(_, error)| error)?;
    remove(path)?;
    let publish =
        || fs::rename(&draft, path).and_then(|()| File::open(path.with_file_name(""))?.sync_all());
    publish().map_err(DatabaseError::in_file(path))
}

/// Deletes a database with its side files, if it is there.
pub fn remove(path: &Path) -> Result<(), DatabaseError> {
    for ending in ["", "-wal", "-shm"] {
        let mut file = path.as_os_str().to_owned();
        file.push(ending);
        match fs::remove_file(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed.map_err(DatabaseError::in_file(Path::new(&file)))?,
        }
    }
    Ok(())
}

//! Reads and writes the places that URIs name, through the one trait [`Storage`].
//!
//! A caller parses text into a [`Uri`], and asks its [`Storages`] for the storage that holds it.
//! Results are written as a [`Draft`], which is then committed, and may be undone until it is
//! discarded. [`Storages::undo`] and [`Storages::recover`] work on all the results of an attempt.
//!
//! To add a scheme, write one file that implements [`Storage`] and defines a `Scheme`, and add that
//! to `SCHEMES` below. Then run the tests in `tests/contract/suite.rs` against it.

mod cached_file;
mod claim;
mod draft;
mod error;
pub mod glob;
mod hadoop_site;
mod hdfs;
mod local;
mod remote;
mod removal;
mod renaming;
mod s3;
pub mod tree;
mod undo;
mod uri;

use std::ffi::OsStr;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

pub use self::cached_file::CachedFile;
pub use self::claim::Claim;
pub use self::draft::Draft;
pub use self::error::{Error, ErrorKind};
pub use self::removal::remove_tree;
pub use self::tree::{Entry, ListError};
pub use self::undo::UndoError;
pub use self::uri::{Uri, UriError};

/// Every kind of storage that nodes reach themselves. A URI with no scheme is a local path.
const SCHEMES: &[Scheme] = &[hdfs::SCHEME, s3::SCHEME];

/// Describes one kind of storage: how its URIs are written, and how to open it.
struct Scheme {
    /// What its URIs start with, in lower case.
    names: &'static [&'static str],
    /// The ways to write its URIs, for messages. The help shows the first.
    forms: &'static [&'static str],
    /// Makes the storage, without any I/O. The argument is that of [`Storages::new`].
    open: fn(Duration) -> Box<dyn Storage>,
}

/// Holds one storage of each kind.
pub struct Storages {
    local: local::Local,
    /// These are in the order of `SCHEMES`.
    remote: Vec<Box<dyn Storage>>,
}

impl Storages {
    /// Makes storages that retry a temporary failure for `retry_for`. None of them reads its
    /// configuration or connects until it is used.
    pub fn new(retry_for: Duration) -> Self {
        let remote = SCHEMES.iter().map(|scheme| (scheme.open)(retry_for)).collect();
        Self { local: local::Local, remote }
    }

    /// Returns the storage that holds `uri`.
    pub fn of(&self, uri: &Uri) -> &dyn Storage {
        match uri.scheme_index() {
            Some(index) => &*self.remote[index],
            None => &self.local,
        }
    }
}

/// The names and values of environment variables.
pub type Variables = Vec<(String, String)>;

/// Takes a piece of a file with its offset in the file. An error ends the read.
pub type Sink<'a> = dyn FnMut(u64, &[u8]) -> Result<(), String> + 'a;

/// Opens the content of a file that is to be written. Each try at the write calls it again.
pub type Source<'a> = dyn Fn() -> io::Result<Box<dyn Read + 'a>> + 'a;

/// A place that holds a job's inputs and results.
///
/// Every call blocks, so async code must make it on a blocking thread. An implementation retries
/// temporary failures itself, and overwrites nothing outside a draft, except in
/// [`Storage::replace`].
///
/// # Making a result
///
/// ```text
/// begin ──▶ create_dir, write ──▶ commit ─────────────────▶ discard    the result is final
///                  │                 └──▶ withdraw ──┐
///                  └──▶ cancel ──────────────────────┴────▶ discard    nothing is left
/// ```
///
/// Several processes may write one draft, and each calls `begin` first. When all have finished, one
/// process commits. That need not be a rename, or even one step: an object store may keep each file
/// as an unfinished multipart upload, complete those in `commit`, and delete them in `withdraw`.
///
/// An implementation keeps all that the later steps need in the storage, and none of it in memory.
/// It keeps that under the hidden names of `draft.rs`, where [`Storages::recover`] looks for it. So
/// after a crash, any process can repeat or undo what another began.
pub trait Storage: Send {
    /// Returns variables with which a process on another host, which lacks this user's files of
    /// settings, uses the storage as this one does. They may hold secrets.
    fn variables_for_nodes(&self) -> Result<Variables, Error> {
        Ok(Vec::new())
    }

    /// Describes a file or a directory, in an entry with an empty path. Links are followed.
    fn stat(&self, uri: &Uri) -> Result<Entry, Error>;

    /// Lists a directory's own entries whose names are `wanted`, in any order, and stops at `limit`
    /// of them. [`tree::list`] builds on this to list all depths.
    fn list(
        &self,
        dir: &Uri,
        limit: usize,
        wanted: &dyn Fn(&OsStr) -> bool,
    ) -> Result<Vec<Entry>, ListError>;

    /// Gives `sink` the bytes of `range`, in order and in pieces of bounded size. The part of the
    /// range that lies past the end of the file is left out. If `expected_size` is given, a file of
    /// another size is an error.
    fn read(
        &self,
        file: &Uri,
        range: Range<u64>,
        expected_size: Option<u64>,
        sink: &mut Sink,
    ) -> Result<(), Error>;

    /// Checks that this user could make a file or a directory at `uri`. The check leaves nothing behind.
    fn check_writable(&self, uri: &Uri) -> Result<(), Error>;

    /// Checks that nothing is at `destination`, and that this user could make a result there.
    fn check_destination(&self, destination: &Uri) -> Result<(), Error>;

    /// Writes a file at `uri`, with its missing parents, in place of any file that is
    /// there. A reader finds the old content or the new, and never a part. `file` gives the size and
    /// the mode. If `source` fails at any point, the old content stays.
    fn replace(&self, uri: &Uri, file: &Entry, source: &Source) -> Result<(), Error>;

    /// Removes a file or an empty directory. It is no error if nothing is there.
    fn remove(&self, uri: &Uri) -> Result<(), Error>;

    /// Prepares for writing a draft. It keeps what has been written to the draft already.
    fn begin(&self, draft: &Draft) -> Result<(), Error>;

    /// Makes a directory in a draft, with its missing parents. An empty path is the result itself.
    /// It is no error if the directory exists.
    fn create_dir(&self, draft: &Draft, path: &Path) -> Result<(), Error>;

    /// Writes a whole file in a draft, with its missing parents. Fails with
    /// [`ErrorKind::AlreadyExists`] if the draft has that file, as when another node wrote it.
    fn write(&self, draft: &Draft, file: &Entry, source: &Source) -> Result<(), Error>;

    /// Writes one piece of a file in a draft. Pieces may come in any order, and more than once.
    ///
    /// This is how results arrive at the client, so only the storage of a URI that is not
    /// [reached by nodes](Uri::is_reached_by_nodes) has to offer it.
    fn write_piece(
        &self,
        _draft: &Draft,
        _path: &Path,
        _mode: u32,
        _offset: u64,
        _data: &[u8],
    ) -> Result<(), Error> {
        Err(Error::other("this storage takes only whole files"))
    }

    /// Puts the draft at its destination, in a way that `withdraw` can undo. Fails with
    /// [`ErrorKind::AlreadyExists`] if something else is there, and then keeps the draft. A repeat
    /// finishes an interrupted commit, and succeeds after a complete one.
    fn commit(&self, draft: &Draft) -> Result<(), Error>;

    /// Makes sure that a draft that is not committed never will be, even by a process that is trying
    /// at this moment. Returns false if the draft is committed, or was never begun.
    fn cancel(&self, draft: &Draft) -> Result<bool, Error>;

    /// Takes away what a commit of this draft has put at the destination, and never anything else.
    /// If someone has changed the result since, it stays, and the error is
    /// [`ErrorKind::AlreadyExists`]. It is no error if there is nothing to take away.
    fn withdraw(&self, draft: &Draft) -> Result<(), Error>;

    /// Removes all that the draft has beside its destination. A result that is at the destination
    /// stays there for good. It is no error if the draft was never begun, or is gone.
    fn discard(&self, draft: &Draft) -> Result<(), Error>;
}

//! Commits a draft, and takes that back, in a storage that can rename.
//!
//! ```text
//! .NAME.mpictl-ID ──commit──▶ NAME ──withdraw──▶ .NAME.mpictl-ID.undone
//!        └──────────────────cancel─────────────────────▲
//! ```
//!
//! Each move is one rename, so of two processes that race only one succeeds. Before a commit renames,
//! it makes the directory `.NAME.mpictl-ID.commit/SEAL`. The seal is a checksum of the names, sizes and
//! times in the result. It lets any process tell later whether the destination holds that result and
//! nothing else.

use std::path::Path;

use mpictl_common::files::Hasher;

use crate::draft::Hidden;
use crate::{Draft, Error, ErrorKind, Uri};

/// What a storage must be able to do.
pub trait Renaming {
    /// Returns who owns the thing of this name, or `None` if nothing has the name.
    fn owner(&self, uri: &Uri) -> Result<Option<String>, Error>;

    /// Renames in one step, and replaces nothing.
    fn rename(&self, from: &Uri, to: &Uri) -> Result<(), Error>;

    /// Makes a directory with its missing parents. It is no error if it exists.
    fn mkdirs(&self, uri: &Uri) -> Result<(), Error>;

    /// Deletes a file, or a directory with all that it holds. It is no error if nothing is there.
    fn delete(&self, uri: &Uri) -> Result<(), Error>;

    /// Computes the seal of a file, or of all that lies beneath a directory.
    fn seal(&self, uri: &Uri) -> Result<Seal, Error>;

    fn exists(&self, uri: &Uri) -> Result<bool, Error> {
        Ok(self.owner(uri)?.is_some())
    }
}

/// A checksum of a result's entries, which may be added in any order.
#[derive(Default)]
pub struct Seal(u128);

impl Seal {
    /// Adds an entry by its path in the result. A file also has its size and its time of writing.
    pub fn add(&mut self, path: &[u8], file: Option<(u64, i128)>) {
        let mut hasher = Hasher::default();
        hasher.update(path);
        hasher.update(format!("\0{file:?}").as_bytes());
        let digest = hasher.finish().to_bytes();
        self.0 ^= digest.iter().take(16).fold(0, |all, byte| all << 8 | u128::from(*byte));
    }

    /// Returns the directory whose existence says that a commit of `draft` had this seal.
    fn record(&self, draft: &Draft) -> Uri {
        draft.beside(Hidden::Commit).join(Path::new(&format!("{:032x}", self.0)))
    }
}

/// What a draft's destination holds.
#[derive(PartialEq, Eq)]
enum Found {
    /// The draft, as it was committed.
    Committed,
    /// The draft was committed, but something has changed there since.
    Changed,
    /// Nothing of the draft.
    Other,
}

fn inspect(storage: &impl Renaming, draft: &Draft) -> Result<Found, Error> {
    let Some(committer) = storage.owner(&draft.beside(Hidden::Commit))? else {
        return Ok(Found::Other);
    };
    // Another user's record must not make us remove anything.
    if storage.owner(&draft.destination)? != Some(committer)
        || storage.exists(&draft.hidden())?
        || storage.exists(&draft.beside(Hidden::Undone))?
    {
        return Ok(Found::Other);
    }
    // The record is read last, since a discard removes it first.
    match storage.seal(&draft.destination) {
        Ok(seal) if storage.exists(&seal.record(draft))? => Ok(Found::Committed),
        Ok(_) if storage.exists(&draft.beside(Hidden::Commit))? => Ok(Found::Changed),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(Found::Other),
    }
}

pub fn commit(storage: &impl Renaming, draft: &Draft) -> Result<(), Error> {
    let hidden = draft.hidden();
    let renamed = storage.seal(&hidden).and_then(|seal| {
        storage.mkdirs(&seal.record(draft))?;
        storage.rename(&hidden, &draft.destination)
    });
    match renamed {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::Temporary => Err(error),
        // An earlier call, or a try whose answer was lost, has made the commit.
        Err(_) if inspect(storage, draft)? == Found::Committed => Ok(()),
        Err(_) if storage.exists(&draft.destination)? => Err(Error::destination_exists()),
        Err(error) => Err(error),
    }
}

pub fn cancel(storage: &impl Renaming, draft: &Draft) -> Result<bool, Error> {
    let (hidden, undone) = (draft.hidden(), draft.beside(Hidden::Undone));
    match storage.rename(&hidden, &undone) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Temporary => Err(error),
        // It was cancelled before, and a late writer may have begun it again.
        Err(_) if storage.exists(&undone)? => storage.delete(&hidden).map(|()| true),
        Err(_) if !storage.exists(&hidden)? => Ok(false),
        Err(error) => Err(error),
    }
}

pub fn withdraw(storage: &impl Renaming, draft: &Draft) -> Result<(), Error> {
    match inspect(storage, draft)? {
        Found::Other => Ok(()),
        Found::Changed => Err(Error::result_changed()),
        Found::Committed => match storage.rename(&draft.destination, &draft.withdrawn_to()) {
            // Another process has withdrawn it meanwhile.
            Err(_) if inspect(storage, draft)? == Found::Other => Ok(()),
            renamed => renamed,
        },
    }
}

pub fn discard(storage: &impl Renaming, draft: &Draft) -> Result<(), Error> {
    let all = [Hidden::Commit, Hidden::Content, Hidden::Undone];
    all.into_iter().try_for_each(|kind| storage.delete(&draft.beside(kind)))
}

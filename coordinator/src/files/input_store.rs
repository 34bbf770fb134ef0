//! Keeps the files that users have uploaded, by user and checksum. No user can read another's file,
//! or learn that it is there. Every call may block on the disk.
//!
//! With a state directory, each file is `files/USER/SHA256`, and the least recently used are
//! deleted to make room. Without one, all lie in one temporary file, the pack. It has no name, so
//! it cannot outlive the process. A copy that is found to be damaged is dropped.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use mpictl_common::files::{self, CHUNK_BYTES, Digest, Hasher};
use mpictl_common::ids::UserName;
use mpictl_common::spec::Spec;
use mpictl_common::units::Size;
use tempfile::{NamedTempFile, TempPath};

use super::stored_file::{Location, StoredFile};
use super::user_files::UserFiles;

/// The most content that is read to check it while a client waits to hear what is missing. The rest is
/// checked if a node finds it wrong.
const MAX_CHECKED_BYTES: u64 = 64 << 20;

/// Why an input could not be stored or read. The client puts the file's name before the message.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error(
        "the coordinator keeps {0} of files for each user, and your jobs need more; \
         raise its --cache-size, or read from HDFS"
    )]
    OverLimit(Size),
    #[error("it changed while it was being sent")]
    Mismatch,
    #[error("it has changed since the job was submitted")]
    Changed,
    #[error(
        "the coordinator's copy of it was damaged or removed; submit the job again to send a new one"
    )]
    Gone,
    #[error("the coordinator cannot write to {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
    #[error("the coordinator cannot read it: {0}")]
    Read(io::Error),
}

/// A handle to the uploaded files. Clones share them. The default value has no directory and no
/// limit.
#[derive(Clone, Default)]
pub struct InputStore(Arc<Mutex<Inner>>);

#[derive(Default)]
struct Inner {
    /// The directory and the limit for each user, if there is a state directory.
    directory: Option<(PathBuf, Size)>,
    /// The pack, and how many of its bytes have been handed out.
    pack: Option<(Arc<File>, u64)>,
    users: HashMap<UserName, UserFiles<Arc<StoredFile>>>,
}

/// An upload in progress. Dropping it leaves no trace.
pub struct PartialUpload {
    reservation: Reservation,
    written: u64,
    hasher: Hasher,
    dir: PathBuf,
    file: Arc<File>,
    start: u64,
    name: Option<TempPath>,
}

/// A part of a user's limit that an upload holds. Dropping it gives that back.
struct Reservation {
    store: InputStore,
    user: UserName,
    digest: Digest,
    size: u64,
}

/// A job that is being submitted. Once this is dropped, its content stays only if it is a live job.
pub struct Submitting {
    store: InputStore,
    user: UserName,
    content: HashSet<Digest>,
}

impl InputStore {
    /// Finds the files in `dir`, and removes the partial uploads that a crash left.
    pub fn open(dir: PathBuf, limit: Size) -> Self {
        let mut inner = Inner { directory: Some((dir.clone(), limit)), ..Inner::default() };
        let list = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
        for user_dir in list(dir) {
            let Ok(user) = user_dir.file_name().to_string_lossy().parse() else { continue };
            let mut all = Vec::new();
            for entry in list(user_dir.path()) {
                match (entry.file_name().to_string_lossy().parse(), entry.metadata()) {
                    (Ok(digest), Ok(found)) => all.push((digest, found, entry.path())),
                    _ => drop(fs::remove_file(entry.path())),
                }
            }
            all.sort_by_key(|(_, found, _)| found.modified().unwrap_or(SystemTime::UNIX_EPOCH));
            for (digest, found, path) in all {
                inner.insert(&user, StoredFile::new(digest, found.len(), Location::Own(path)));
            }
        }
        Self(Arc::new(Mutex::new(inner)))
    }

    /// Returns those of a job's files that must be uploaded, and keeps the others for it. `size` is
    /// the job's total, which must be within the limit.
    pub fn missing(
        &self,
        user: &UserName,
        mut wanted: Vec<Digest>,
        size: u64,
    ) -> Result<Vec<Digest>, InputError> {
        let mut inner = self.lock();
        if let Some((_, limit)) = inner.directory.as_ref().filter(|(_, limit)| size > limit.0) {
            return Err(InputError::OverLimit(*limit));
        }
        inner.user_files(user).expect_job(wanted.iter().copied().collect());
        drop(inner);
        let mut budget = MAX_CHECKED_BYTES;
        wanted.retain(|digest| {
            let Ok(file) = self.find(user, *digest) else { return true };
            let is_damaged = !file.seems_sound(&mut budget);
            if is_damaged {
                self.drop_copy(user, &file);
            }
            is_damaged
        });
        Ok(wanted)
    }

    /// Notes that a job is being submitted. Keep the result until the engine has taken or refused it.
    pub fn submitting(&self, user: &UserName, spec: &Spec) -> Option<Submitting> {
        // Empty files are never uploaded.
        let empty = Hasher::default().finish();
        let content: HashSet<_> =
            files::digests(spec.message()).filter(|it| *it != empty).collect();
        (!content.is_empty()).then(|| Submitting {
            store: self.clone(),
            user: user.clone(),
            content,
        })
    }

    /// Serves a file from where it lies. This does nothing if there is a state directory.
    pub fn lend(&self, user: &UserName, digest: Digest, path: PathBuf, range: Range<u64>) {
        let mut inner = self.lock();
        if inner.directory.is_none() {
            let location = Location::Lent(path, range.start);
            inner.insert(user, StoredFile::new(digest, range.end - range.start, location));
        }
    }

    /// Starts an upload. In one step, it makes room within the user's limit and reserves it. `needed`
    /// is the content of the user's live jobs. Without it, no room is made.
    pub fn begin(
        &self,
        user: &UserName,
        digest: Digest,
        size: u64,
        needed: Option<&HashSet<Digest>>,
    ) -> Result<PartialUpload, InputError> {
        let mut inner = self.lock();
        let limit = inner.directory.as_ref().map_or(Size(u64::MAX), |(_, limit)| *limit);
        let dropped = inner.user_files(user).reserve((digest, size), limit.0, needed);
        // The lock is still held, so no new copy can have taken one of these names.
        dropped.ok_or(InputError::OverLimit(limit))?.iter().for_each(|file| file.delete());
        let (dir, opened) = match inner.directory.clone() {
            Some((dir, _)) => {
                let dir = dir.join(user.as_str());
                let made = fs::create_dir_all(&dir).and_then(|()| NamedTempFile::new_in(&dir));
                let parts = made.map(NamedTempFile::into_parts);
                (dir, parts.map(|(file, name)| (Arc::new(file), 0, Some(name))))
            }
            None => (std::env::temp_dir(), inner.extend_pack(size)),
        };
        drop(inner);
        let reservation = Reservation { store: self.clone(), user: user.clone(), digest, size };
        let (file, start, name) = opened.map_err(|e| InputError::Write(dir.clone(), e))?;
        let hasher = Hasher::default();
        Ok(PartialUpload { reservation, written: 0, hasher, dir, file, start, name })
    }

    /// Reads the chunk at `offset`, or the rest, of a file that a job lists with this `size`.
    pub fn read(
        &self,
        user: &UserName,
        digest: Digest,
        size: u64,
        offset: u64,
    ) -> Result<Bytes, InputError> {
        let file = self.find(user, digest)?;
        let mut data = vec![0; size.saturating_sub(offset).min(CHUNK_BYTES as u64) as usize];
        let asked_at = Instant::now();
        match file.read_at(&mut data, offset) {
            Ok(()) => Ok(data.into()),
            Err(error) => self.check(user, digest, asked_at).and(Err(InputError::Read(error))),
        }
    }

    /// Reads a whole file to check it, unless that has been done `since`. A damaged copy is dropped.
    pub fn check(&self, user: &UserName, digest: Digest, since: Instant) -> Result<(), InputError> {
        let file = self.find(user, digest)?;
        match file.is_sound(since).map_err(InputError::Read)? {
            true => Ok(()),
            false if file.is_lent() => Err(InputError::Changed),
            false => {
                self.drop_copy(user, &file);
                Err(InputError::Gone)
            }
        }
    }

    pub fn has(&self, user: &UserName, digest: Digest) -> bool {
        self.find(user, digest).is_ok()
    }

    fn find(&self, user: &UserName, digest: Digest) -> Result<Arc<StoredFile>, InputError> {
        self.lock().user_files(user).get(digest).cloned().ok_or(InputError::Gone)
    }

    /// Drops a damaged copy, unless a new one has replaced it.
    fn drop_copy(&self, user: &UserName, file: &Arc<StoredFile>) {
        let mut inner = self.lock();
        let user_files = inner.user_files(user);
        if user_files.get(file.digest).is_some_and(|present| Arc::ptr_eq(present, file)) {
            tracing::warn!(%user, sha256 = %file.digest, "dropping an upload that is damaged or gone");
            user_files.remove(file.digest);
            file.delete();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    fn user_files(&mut self, user: &UserName) -> &mut UserFiles<Arc<StoredFile>> {
        self.users.entry(user.clone()).or_default()
    }

    fn insert(&mut self, user: &UserName, file: StoredFile) {
        self.user_files(user).insert(file.digest, file.size, Arc::new(file));
    }

    /// Reserves `size` bytes at the end of the pack, and returns the pack and their offset.
    fn extend_pack(&mut self, size: u64) -> io::Result<(Arc<File>, u64, Option<TempPath>)> {
        let (file, start) = match self.pack.take() {
            Some(pack) => pack,
            None => (Arc::new(tempfile::tempfile()?), 0),
        };
        self.pack = Some((Arc::clone(&file), start.saturating_add(size)));
        Ok((file, start, None))
    }
}

impl PartialUpload {
    pub fn write(&mut self, data: &[u8]) -> Result<(), InputError> {
        if self.reservation.size - self.written < data.len() as u64 {
            return Err(InputError::Mismatch);
        }
        let written = self.file.write_all_at(data, self.start.saturating_add(self.written));
        written.map_err(|error| InputError::Write(self.dir.clone(), error))?;
        self.hasher.update(data);
        self.written += data.len() as u64;
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.written == self.reservation.size
    }

    /// Checks the size and the checksum, and makes the file available to nodes.
    pub fn commit(self) -> Result<(), InputError> {
        let Self { reservation, written, hasher, dir, file, start, name } = self;
        let Reservation { store, user, digest, size } = &reservation;
        if written != *size || hasher.finish() != *digest {
            return Err(InputError::Mismatch);
        }
        let unwritable = |error| InputError::Write(dir.clone(), error);
        if name.is_some() {
            file.sync_data().map_err(unwritable)?;
        }
        // The lock keeps the dropping of an older copy from deleting this one.
        let mut inner = store.lock();
        let location = match name {
            Some(name) => {
                let path = dir.join(digest.to_string());
                name.persist(&path).map_err(|error| unwritable(error.into()))?;
                Location::Own(path)
            }
            None => Location::Packed(file, start),
        };
        inner.insert(user, StoredFile::just_written(*digest, *size, location));
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.store.lock().user_files(&self.user).release(self.digest, self.size);
    }
}

impl Drop for Submitting {
    fn drop(&mut self) {
        self.store.lock().user_files(&self.user).submitted(&self.content);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::user_files::SMALLEST_CHARGE;

    fn digest(data: &[u8]) -> Digest {
        Digest::of(data, drop).unwrap()
    }

    /// Uploads a file while a live job needs `a`.
    fn put(inputs: &InputStore, user: &UserName, data: &[u8]) {
        let needed = [digest(b"a")].into();
        let mut upload =
            inputs.begin(user, digest(data), data.len() as u64, Some(&needed)).unwrap();
        upload.write(data).unwrap();
        upload.commit().unwrap();
    }

    #[test]
    fn content_is_whole_and_its_users_own_with_a_directory_or_without() {
        let dir = tempfile::tempdir().unwrap();
        let [ada, u2]: [UserName; 2] = ["ada", "u2"].map(|name| name.parse().unwrap());
        for inputs in [InputStore::default(), InputStore::open(dir.path().into(), Size(1 << 20))] {
            let mut wrong = inputs.begin(&ada, digest(b"three"), 5, None).unwrap();
            for data in [b"one", b"two"] {
                put(&inputs, &ada, data);
            }
            wrong.write(b"seven").unwrap();
            assert!(matches!(wrong.commit(), Err(InputError::Mismatch)));
            assert_eq!(inputs.read(&ada, digest(b"two"), 3, 1).unwrap(), "wo");
            assert!(matches!(inputs.read(&u2, digest(b"two"), 3, 0), Err(InputError::Gone)));
            let wanted = vec![digest(b"one"), digest(b"three")];
            assert_eq!(inputs.missing(&ada, wanted.clone(), 8).unwrap(), wanted[1..]);
            assert_eq!(inputs.missing(&u2, wanted.clone(), 8).unwrap(), wanted);
        }
        assert_eq!(dir.path().join("ada").read_dir().unwrap().count(), 2);
    }

    #[test]
    fn the_oldest_content_that_no_job_needs_makes_room() {
        let (dir, ada) = (tempfile::tempdir().unwrap(), "ada".parse().unwrap());
        let open = || InputStore::open(dir.path().into(), Size(3 * SMALLEST_CHARGE));
        let (inputs, all) = (open(), [b"a", b"b", b"c", b"d"]);
        all.iter().for_each(|data| put(&inputs, &ada, *data));
        assert!(matches!(inputs.begin(&ada, digest(b"e"), 1, None), Err(InputError::OverLimit(_))));
        let missing = open().missing(&ada, all.map(|data| digest(data)).into(), 4);
        assert_eq!(missing.unwrap(), [digest(b"b")]);
    }

    #[test]
    fn a_lent_file_that_has_changed_is_blamed_and_never_deleted() {
        let (file, ada) = (NamedTempFile::new().unwrap(), "ada".parse().unwrap());
        let inputs = InputStore::default();
        inputs.lend(&ada, digest(b"one"), file.path().into(), 0..3);
        assert!(matches!(inputs.read(&ada, digest(b"one"), 3, 0), Err(InputError::Changed)));
        assert!(file.path().exists());
    }
}

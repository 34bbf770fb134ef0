//! Keeps the files that users have uploaded, by user and checksum. No user can read another's file,
//! or learn that it is there. Every call may block on the disk.
//!
//! With a state directory, each file is `files/USER/SHA256`, and the least recently used are
//! deleted to make room. Without one, all lie in one temporary file, the pack. It has no name, so
//! it cannot outlive the process.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use bytes::Bytes;
use mpictl_common::files::{CHUNK_BYTES, Digest, Hasher};
use mpictl_common::ids::UserName;
use mpictl_common::units::Size;
use tempfile::{NamedTempFile, TempPath};

/// The least that a file counts towards its user's limit. This also bounds the number of files.
const SMALLEST_CHARGE: u64 = 4096;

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
    #[error("the coordinator no longer holds it; submit the job again")]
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
    users: HashMap<UserName, UserFiles>,
}

#[derive(Default)]
struct UserFiles {
    by_digest: HashMap<Digest, StoredFile>,
    /// The bytes that count towards the user's limit: stored files and uploads in progress.
    charged: u64,
}

struct StoredFile {
    location: Location,
    size: u64,
    used: SystemTime,
}

#[derive(Clone)]
enum Location {
    Named(PathBuf),
    /// A part of the pack, which starts at this offset.
    Packed(Arc<File>, u64),
}

/// An upload in progress. Dropping it leaves no trace.
pub struct PartialUpload {
    reservation: Reservation,
    digest: Digest,
    size: u64,
    written: u64,
    hasher: Hasher,
    dir: PathBuf,
    file: Arc<File>,
    start: u64,
    name: Option<TempPath>,
}

/// A part of a user's limit that an upload holds. Dropping it gives `bytes` back.
struct Reservation {
    store: InputStore,
    user: UserName,
    bytes: u64,
}

fn charge(size: u64) -> u64 {
    size.max(SMALLEST_CHARGE)
}

impl InputStore {
    /// Finds the files in `dir`, and removes the partial uploads that a crash left.
    pub fn open(dir: PathBuf, limit: Size) -> Self {
        let mut users = HashMap::<UserName, UserFiles>::new();
        let list = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
        for user_dir in list(dir.clone()) {
            let Ok(user) = user_dir.file_name().to_string_lossy().parse() else { continue };
            let user_files = users.entry(user).or_default();
            for entry in list(user_dir.path()) {
                let digest = entry.file_name().to_string_lossy().parse();
                let (Ok(digest), Ok(found)) = (digest, entry.metadata()) else {
                    let _ = fs::remove_file(entry.path());
                    continue;
                };
                let (size, used) =
                    (found.len(), found.modified().unwrap_or(SystemTime::UNIX_EPOCH));
                user_files.charged += charge(size);
                user_files.by_digest.insert(
                    digest,
                    StoredFile { location: Location::Named(entry.path()), size, used },
                );
            }
        }
        Self(Arc::new(Mutex::new(Inner { directory: Some((dir, limit)), pack: None, users })))
    }

    /// Returns those of a job's files that must be uploaded, and marks the others as used now.
    /// `size` is the job's total, which must be within the limit.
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
        let by_digest = &mut inner.user_files(user).by_digest;
        // An admin may have deleted files to free space.
        let is_there = |stored: &&mut StoredFile| !matches!(&stored.location, Location::Named(it) if !it.exists());
        wanted.retain(|digest| {
            let Some(stored) = by_digest.get_mut(digest).filter(is_there) else { return true };
            stored.used = SystemTime::now();
            false
        });
        Ok(wanted)
    }

    /// Serves a file from where it lies. This does nothing if there is a state directory.
    pub fn lend(&self, user: &UserName, digest: Digest, path: PathBuf, size: u64) {
        let stored = StoredFile { location: Location::Named(path), size, used: SystemTime::now() };
        let mut inner = self.lock();
        if inner.directory.is_none() {
            inner.user_files(user).charged += charge(size);
            inner.user_files(user).add(digest, stored);
        }
    }

    /// Says whether a file of this size fits within the user's limit now.
    pub fn has_room(&self, user: &UserName, size: u64) -> bool {
        let mut inner = self.lock();
        let wanted = inner.user_files(user).charged.saturating_add(charge(size));
        inner.directory.as_ref().is_none_or(|(_, limit)| wanted <= limit.0)
    }

    /// Deletes the least recently used files that are not `needed`, until `size` fits or none is
    /// left.
    pub fn make_room(&self, user: &UserName, size: u64, needed: &HashSet<Digest>) {
        let mut inner = self.lock();
        let Some((_, Size(limit))) = inner.directory else { return };
        let user_files = inner.user_files(user);
        let unneeded = user_files.by_digest.iter().filter(|(digest, _)| !needed.contains(digest));
        let mut unneeded: Vec<_> =
            unneeded.map(|(digest, stored)| (stored.used, *digest)).collect();
        unneeded.sort_by_key(|(used, _)| *used);
        for (_, digest) in unneeded {
            if user_files.charged.saturating_add(charge(size)) <= limit {
                break;
            }
            if let Some(StoredFile { location: Location::Named(path), size, .. }) =
                user_files.by_digest.remove(&digest)
            {
                user_files.charged -= charge(size);
                let _ = fs::remove_file(path);
            }
        }
    }

    /// Starts an upload, and reserves its size within the user's limit.
    pub fn begin(
        &self,
        user: &UserName,
        digest: Digest,
        size: u64,
    ) -> Result<PartialUpload, InputError> {
        let mut inner = self.lock();
        let charged = inner.user_files(user).charged.saturating_add(charge(size));
        let (dir, opened) = match inner.directory.clone() {
            Some((_, limit)) if charged > limit.0 => return Err(InputError::OverLimit(limit)),
            Some((dir, _)) => {
                let dir = dir.join(user.as_str());
                let made = fs::create_dir_all(&dir).and_then(|()| NamedTempFile::new_in(&dir));
                let parts = made.map(NamedTempFile::into_parts);
                (dir, parts.map(|(file, name)| (Arc::new(file), 0, Some(name))))
            }
            None => (std::env::temp_dir(), inner.extend_pack(size)),
        };
        let (file, start, name) = opened.map_err(|e| InputError::Write(dir.clone(), e))?;
        inner.user_files(user).charged = charged;
        let (reservation, hasher) = (
            Reservation { store: self.clone(), user: user.clone(), bytes: charge(size) },
            Hasher::default(),
        );
        Ok(PartialUpload { reservation, digest, size, written: 0, hasher, dir, file, start, name })
    }

    /// Reads the chunk at `offset`, or the rest of the file if that is less.
    pub fn read(&self, user: &UserName, digest: Digest, offset: u64) -> Result<Bytes, InputError> {
        let found = self
            .lock()
            .user_files(user)
            .by_digest
            .get(&digest)
            .map(|it| (it.location.clone(), it.size));
        let (location, size) = found.ok_or(InputError::Gone)?;
        let mut data = vec![0; size.saturating_sub(offset).min(CHUNK_BYTES as u64) as usize];
        let read = match location {
            Location::Named(path) => {
                File::open(path).and_then(|it| it.read_exact_at(&mut data, offset))
            }
            Location::Packed(file, start) => {
                file.read_exact_at(&mut data, start.saturating_add(offset))
            }
        };
        read.map(|()| data.into()).map_err(InputError::Read)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    fn user_files(&mut self, user: &UserName) -> &mut UserFiles {
        self.users.entry(user.clone()).or_default()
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

impl UserFiles {
    /// Adds a file that is already counted in `charged`. If it replaces a copy, that copy's charge
    /// ends.
    fn add(&mut self, digest: Digest, stored: StoredFile) {
        self.charged -= self.by_digest.insert(digest, stored).map_or(0, |old| charge(old.size));
    }
}

impl PartialUpload {
    pub fn write(&mut self, data: &[u8]) -> Result<(), InputError> {
        if self.size - self.written < data.len() as u64 {
            return Err(InputError::Mismatch);
        }
        let written = self.file.write_all_at(data, self.start.saturating_add(self.written));
        written.map_err(|error| InputError::Write(self.dir.clone(), error))?;
        self.hasher.update(data);
        self.written += data.len() as u64;
        Ok(())
    }

    /// Checks the size and the checksum, and makes the file available to nodes.
    pub fn commit(self) -> Result<(), InputError> {
        let Self { mut reservation, digest, size, written, hasher, dir, file, start, name } = self;
        if written != size || hasher.finish() != digest {
            return Err(InputError::Mismatch);
        }
        let location = match name {
            Some(name) => {
                let path = dir.join(digest.to_string());
                let named = file.sync_data().and_then(|()| Ok(name.persist(&path)?));
                named.map_err(|error| InputError::Write(dir, error))?;
                Location::Named(path)
            }
            None => Location::Packed(file, start),
        };
        reservation
            .store
            .lock()
            .user_files(&reservation.user)
            .add(digest, StoredFile { location, size, used: SystemTime::now() });
        reservation.bytes = 0;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut inner = self.store.lock();
        let user_files = inner.user_files(&self.user);
        user_files.charged = user_files.charged.saturating_sub(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(data: &[u8]) -> Digest {
        Digest::of(data, drop).unwrap()
    }

    fn put(inputs: &InputStore, user: &UserName, data: &[u8]) -> Result<(), InputError> {
        let mut upload = inputs.begin(user, digest(data), data.len() as u64)?;
        upload.write(data)?;
        upload.commit()
    }

    #[test]
    fn content_is_whole_and_its_users_own_with_a_directory_or_without() {
        let dir = tempfile::tempdir().unwrap();
        let [ada, u2]: [UserName; 2] = ["ada", "u2"].map(|name| name.parse().unwrap());
        for inputs in [InputStore::default(), InputStore::open(dir.path().into(), Size(1 << 20))] {
            let mut wrong = inputs.begin(&ada, digest(b"three"), 5).unwrap();
            for data in [b"one", b"two"] {
                put(&inputs, &ada, data).unwrap();
            }
            wrong.write(b"seven").unwrap();
            assert!(matches!(wrong.commit(), Err(InputError::Mismatch)));
            assert_eq!(inputs.read(&ada, digest(b"two"), 1).unwrap(), "wo");
            assert!(matches!(inputs.read(&u2, digest(b"two"), 0), Err(InputError::Gone)));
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
        all[..3].iter().for_each(|data| put(&inputs, &ada, *data).unwrap());
        assert!(matches!(put(&inputs, &ada, b"d"), Err(InputError::OverLimit(_))));
        inputs.make_room(&ada, 1, &[digest(b"a")].into());
        put(&inputs, &ada, b"d").unwrap();
        let missing = open().missing(&ada, all.map(|data| digest(data)).into(), 4);
        assert_eq!(missing.unwrap(), [digest(b"b")]);
    }
}

//! The content that users have uploaded, by user and checksum. No user can read another's, or learn
//! that it is there. Every call may block on the disk.
//!
//! With a state directory it lies in `files/USER/SHA256`, and what was used longest ago makes room.
//! Without one it lies in one file that has no name, and so cannot outlive the process.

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

/// The least that a file counts for, which also bounds how many a user can keep.
const SMALLEST_CHARGE: u64 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ContentError {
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

#[derive(Clone, Default)]
pub struct Contents(Arc<Mutex<Inner>>);

#[derive(Default)]
struct Inner {
    /// The directory, and the limit for each user.
    kept: Option<(PathBuf, Size)>,
    /// The nameless file, and how much of it is spoken for.
    pack: Option<(Arc<File>, u64)>,
    shelves: HashMap<UserName, Shelf>,
}

#[derive(Default)]
struct Shelf {
    blobs: HashMap<Digest, Blob>,
    /// For its blobs and its drafts.
    charged: u64,
}

struct Blob {
    place: Place,
    size: u64,
    used: SystemTime,
}

#[derive(Clone)]
enum Place {
    Named(PathBuf),
    Packed(Arc<File>, u64),
}

/// An upload in progress. Dropping it leaves no trace.
pub struct Draft {
    room: Room,
    digest: Digest,
    size: u64,
    written: u64,
    hasher: Hasher,
    dir: PathBuf,
    file: Arc<File>,
    start: u64,
    name: Option<TempPath>,
}

/// A part of a user's limit, which is given back unless it is emptied first.
struct Room(Contents, UserName, u64);

fn charge(size: u64) -> u64 {
    size.max(SMALLEST_CHARGE)
}

impl Contents {
    /// Also removes the drafts that a crash left.
    pub fn open(dir: PathBuf, limit: Size) -> Self {
        let mut shelves = HashMap::<UserName, Shelf>::new();
        let list = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
        for user_dir in list(dir.clone()) {
            let Ok(user) = user_dir.file_name().to_string_lossy().parse() else { continue };
            let shelf = shelves.entry(user).or_default();
            for entry in list(user_dir.path()) {
                let digest = entry.file_name().to_string_lossy().parse();
                let (Ok(digest), Ok(found)) = (digest, entry.metadata()) else {
                    let _ = fs::remove_file(entry.path());
                    continue;
                };
                let (size, used) =
                    (found.len(), found.modified().unwrap_or(SystemTime::UNIX_EPOCH));
                shelf.charged += charge(size);
                shelf.blobs.insert(digest, Blob { place: Place::Named(entry.path()), size, used });
            }
        }
        Self(Arc::new(Mutex::new(Inner { kept: Some((dir, limit)), pack: None, shelves })))
    }

    /// Those of a job's contents that must be uploaded. The others count as used now.
    pub fn missing(
        &self,
        user: &UserName,
        mut wanted: Vec<Digest>,
        size: u64,
    ) -> Result<Vec<Digest>, ContentError> {
        let mut inner = self.lock();
        if let Some((_, limit)) = inner.kept.as_ref().filter(|(_, limit)| size > limit.0) {
            return Err(ContentError::OverLimit(*limit));
        }
        let blobs = &mut inner.shelf(user).blobs;
        // An admin may have deleted files to make room.
        let is_there = |blob: &&mut Blob| !matches!(&blob.place, Place::Named(it) if !it.exists());
        wanted.retain(|digest| {
            blobs.get_mut(digest).filter(is_there).map(|it| it.used = SystemTime::now()).is_none()
        });
        Ok(wanted)
    }

    /// Serves a file from where it is. Only for a coordinator without a state directory.
    pub fn lend(&self, user: &UserName, digest: Digest, path: PathBuf, size: u64) {
        let blob = Blob { place: Place::Named(path), size, used: SystemTime::now() };
        let mut inner = self.lock();
        if inner.kept.is_none() {
            inner.shelf(user).charged += charge(size);
            inner.shelf(user).add(digest, blob);
        }
    }

    pub fn has_room(&self, user: &UserName, size: u64) -> bool {
        let mut inner = self.lock();
        let wanted = inner.shelf(user).charged.saturating_add(charge(size));
        inner.kept.as_ref().is_none_or(|(_, limit)| wanted <= limit.0)
    }

    /// Drops the oldest content that is not `needed`, until `size` fits or none is left.
    pub fn make_room(&self, user: &UserName, size: u64, needed: &HashSet<Digest>) {
        let mut inner = self.lock();
        let Some((_, Size(limit))) = inner.kept else { return };
        let shelf = inner.shelf(user);
        let spare = shelf.blobs.iter().filter(|(digest, _)| !needed.contains(digest));
        let mut spare: Vec<_> = spare.map(|(digest, blob)| (blob.used, *digest)).collect();
        spare.sort_by_key(|(used, _)| *used);
        for (_, digest) in spare {
            if shelf.charged.saturating_add(charge(size)) <= limit {
                break;
            }
            if let Some(Blob { place: Place::Named(path), size, .. }) = shelf.blobs.remove(&digest)
            {
                shelf.charged -= charge(size);
                let _ = fs::remove_file(path);
            }
        }
    }

    pub fn begin(&self, user: &UserName, digest: Digest, size: u64) -> Result<Draft, ContentError> {
        let mut inner = self.lock();
        let charged = inner.shelf(user).charged.saturating_add(charge(size));
        let (dir, opened) = match inner.kept.clone() {
            Some((_, limit)) if charged > limit.0 => return Err(ContentError::OverLimit(limit)),
            Some((dir, _)) => {
                let dir = dir.join(user.as_str());
                let made = fs::create_dir_all(&dir).and_then(|()| NamedTempFile::new_in(&dir));
                let parts = made.map(NamedTempFile::into_parts);
                (dir, parts.map(|(file, name)| (Arc::new(file), 0, Some(name))))
            }
            None => (std::env::temp_dir(), inner.extend_pack(size)),
        };
        let (file, start, name) = opened.map_err(|e| ContentError::Write(dir.clone(), e))?;
        inner.shelf(user).charged = charged;
        let (room, hasher) = (Room(self.clone(), user.clone(), charge(size)), Hasher::default());
        Ok(Draft { room, digest, size, written: 0, hasher, dir, file, start, name })
    }

    /// The chunk at `offset`, or the rest if that is less.
    pub fn read(
        &self,
        user: &UserName,
        digest: Digest,
        offset: u64,
    ) -> Result<Bytes, ContentError> {
        let found =
            self.lock().shelf(user).blobs.get(&digest).map(|it| (it.place.clone(), it.size));
        let (place, size) = found.ok_or(ContentError::Gone)?;
        let mut data = vec![0; size.saturating_sub(offset).min(CHUNK_BYTES as u64) as usize];
        let read = match place {
            Place::Named(path) => {
                File::open(path).and_then(|it| it.read_exact_at(&mut data, offset))
            }
            Place::Packed(file, start) => {
                file.read_exact_at(&mut data, start.saturating_add(offset))
            }
        };
        read.map(|()| data.into()).map_err(ContentError::Read)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    fn shelf(&mut self, user: &UserName) -> &mut Shelf {
        self.shelves.entry(user.clone()).or_default()
    }

    fn extend_pack(&mut self, size: u64) -> io::Result<(Arc<File>, u64, Option<TempPath>)> {
        let (file, start) = match self.pack.take() {
            Some(pack) => pack,
            None => (Arc::new(tempfile::tempfile()?), 0),
        };
        self.pack = Some((Arc::clone(&file), start.saturating_add(size)));
        Ok((file, start, None))
    }
}

impl Shelf {
    /// It must be charged for already.
    fn add(&mut self, digest: Digest, blob: Blob) {
        self.charged -= self.blobs.insert(digest, blob).map_or(0, |old| charge(old.size));
    }
}

impl Draft {
    pub fn write(&mut self, data: &[u8]) -> Result<(), ContentError> {
        if self.size - self.written < data.len() as u64 {
            return Err(ContentError::Mismatch);
        }
        let written = self.file.write_all_at(data, self.start.saturating_add(self.written));
        written.map_err(|error| ContentError::Write(self.dir.clone(), error))?;
        self.hasher.update(data);
        self.written += data.len() as u64;
        Ok(())
    }

    pub fn commit(self) -> Result<(), ContentError> {
        let Self { mut room, digest, size, written, hasher, dir, file, start, name } = self;
        if written != size || hasher.finish() != digest {
            return Err(ContentError::Mismatch);
        }
        let place = match name {
            Some(name) => {
                let path = dir.join(digest.to_string());
                let named = file.sync_data().and_then(|()| Ok(name.persist(&path)?));
                named.map_err(|error| ContentError::Write(dir, error))?;
                Place::Named(path)
            }
            None => Place::Packed(file, start),
        };
        room.0.lock().shelf(&room.1).add(digest, Blob { place, size, used: SystemTime::now() });
        room.2 = 0;
        Ok(())
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut inner = self.0.lock();
        let shelf = inner.shelf(&self.1);
        shelf.charged = shelf.charged.saturating_sub(self.2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(data: &[u8]) -> Digest {
        Digest::of(data, drop).unwrap()
    }

    fn put(contents: &Contents, user: &UserName, data: &[u8]) -> Result<(), ContentError> {
        let mut draft = contents.begin(user, digest(data), data.len() as u64)?;
        draft.write(data)?;
        draft.commit()
    }

    #[test]
    fn content_is_whole_and_its_users_own_with_a_directory_or_without() {
        let dir = tempfile::tempdir().unwrap();
        let [ada, u2]: [UserName; 2] = ["ada", "u2"].map(|name| name.parse().unwrap());
        for contents in [Contents::default(), Contents::open(dir.path().into(), Size(1 << 20))] {
            let mut wrong = contents.begin(&ada, digest(b"three"), 5).unwrap();
            for data in [b"one", b"two"] {
                put(&contents, &ada, data).unwrap();
            }
            wrong.write(b"seven").unwrap();
            assert!(matches!(wrong.commit(), Err(ContentError::Mismatch)));
            assert_eq!(contents.read(&ada, digest(b"two"), 1).unwrap(), "wo");
            assert!(matches!(contents.read(&u2, digest(b"two"), 0), Err(ContentError::Gone)));
            let wanted = vec![digest(b"one"), digest(b"three")];
            assert_eq!(contents.missing(&ada, wanted.clone(), 8).unwrap(), wanted[1..]);
            assert_eq!(contents.missing(&u2, wanted.clone(), 8).unwrap(), wanted);
        }
        assert_eq!(dir.path().join("ada").read_dir().unwrap().count(), 2);
    }

    #[test]
    fn the_oldest_content_that_no_job_needs_makes_room() {
        let (dir, ada) = (tempfile::tempdir().unwrap(), "ada".parse().unwrap());
        let open = || Contents::open(dir.path().into(), Size(3 * SMALLEST_CHARGE));
        let (contents, all) = (open(), [b"a", b"b", b"c", b"d"]);
        all[..3].iter().for_each(|data| put(&contents, &ada, *data).unwrap());
        assert!(matches!(put(&contents, &ada, b"d"), Err(ContentError::OverLimit(_))));
        contents.make_room(&ada, 1, &[digest(b"a")].into());
        put(&contents, &ada, b"d").unwrap();
        let missing = open().missing(&ada, all.map(|data| digest(data)).into(), 4);
        assert_eq!(missing.unwrap(), [digest(b"b")]);
    }
}

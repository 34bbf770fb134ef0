//! Commits a draft in S3, which cannot rename, and takes that back.
//!
//! Each file is an upload to its final key that is not completed, so no reader sees it. A commit
//! completes the uploads, and that of the marker last. A cancel aborts them. The server allows only one
//! of the two for each upload, so the marker decides between a commit and a cancel that race.
//!
//! | Object beside the destination | Says |
//! |---|---|
//! | `.NAME.mpictl-ID/CHECKSUM` | Which upload holds the file whose key has this checksum |
//! | `.NAME.mpictl-ID/directory` | The result is a directory, even if it holds no file |
//! | `.NAME.mpictl-ID.commit` | A commit has begun, and can be withdrawn |
//! | `.NAME.mpictl-ID.undone` | The draft was cancelled or withdrawn |
//!
//! Every object of a result names its attempt in its metadata, so that an undo removes no other.

use mpictl_common::files::{Hasher, PARTIAL_MARKER, SUCCESS_MARKER};
use object_store::PutMode;

use super::bucket::{Bucket, Key, Upload};
use super::key_of;
use crate::draft::Hidden;
use crate::{Draft, Entry, Error, ErrorKind, Source};

const DIRECTORY_RECORD: &str = "directory";

/// A draft in its bucket.
pub struct PendingResult<'a> {
    pub bucket: &'a Bucket,
    pub draft: &'a Draft,
}

/// Who wrote the objects at a destination.
#[derive(Default)]
struct Objects {
    own: Vec<Key>,
    has_others: bool,
}

impl PendingResult<'_> {
    pub fn make_directory(&self) -> Result<(), Error> {
        self.bucket.put(&self.record_key(DIRECTORY_RECORD)?, Vec::new(), PutMode::Overwrite)
    }

    pub fn write(&self, file: &Entry, source: &Source) -> Result<(), Error> {
        let key = key_of(&self.draft.destination.join(&file.path))?;
        self.upload(&key, file.size, source).map(drop)
    }

    pub fn commit(&self) -> Result<(), Error> {
        self.require_not_undone()?;
        let records = self.records()?;
        if !self.is_whole()? {
            if records.is_empty() {
                return Err(Error::new(ErrorKind::NotFound, "its unfinished files are gone"));
            }
            self.complete(self.uploads(&records)?)?;
        }
        self.bucket.delete(&self.records()?)
    }

    pub fn cancel(&self) -> Result<bool, Error> {
        if self.is_whole()? {
            return Ok(false);
        }
        if self.records()?.is_empty() {
            return self.has(Hidden::Undone);
        }
        // A commit records its marker and then looks for this. So it stops, or its marker is listed here.
        self.set(Hidden::Undone)?;
        self.bucket.abort(&self.uploads(&self.records()?)?)?;
        let is_whole = self.is_whole()?;
        if is_whole {
            self.clear(Hidden::Undone)?;
        }
        Ok(!is_whole)
    }

    pub fn withdraw(&self) -> Result<(), Error> {
        if !self.has(Hidden::Commit)? {
            return Ok(());
        }
        let Objects { own, has_others } = self.objects()?;
        if has_others && self.is_whole()? && !self.has(Hidden::Undone)? {
            return Err(Error::result_changed());
        }
        self.set(Hidden::Undone)?;
        let markers = self.markers()?;
        let (first, rest): (Vec<_>, Vec<_>) =
            own.into_iter().partition(|key| markers.contains(key));
        self.bucket.delete(&first)?;
        self.bucket.delete(&rest)
    }

    pub fn discard(&self) -> Result<(), Error> {
        self.clear(Hidden::Commit)?;
        let records = self.records()?;
        self.bucket.abort(&self.uploads(&records)?)?;
        self.bucket.delete(&records)?;
        self.clear(Hidden::Undone)
    }

    /// Begins an upload, records it, and sends its content. Fails if the key has a record already.
    fn upload(&self, key: &Key, size: u64, source: &Source) -> Result<Upload, Error> {
        let mut hasher = Hasher::default();
        hasher.update(key.as_ref().as_bytes());
        let record = self.record_key(&hasher.finish().to_string())?;
        let save = |upload: &Upload, mode| {
            self.bucket.put(&record, serde_json::to_vec(upload).map_err(Error::other)?, mode)
        };
        let mut upload = self.bucket.begin_upload(key, &self.writer())?;
        // The record comes before the content, so that any process can free the parts after a crash.
        if let Err(error) = save(&upload, PutMode::Create) {
            // A try whose answer was lost may have made the record.
            let is_own = error.kind() == ErrorKind::AlreadyExists
                && self.uploads(std::slice::from_ref(&record))?.contains(&upload);
            if !is_own {
                if error.kind() != ErrorKind::Temporary {
                    self.bucket.abort(&[upload])?;
                }
                return Err(error);
            }
        }
        self.bucket.send_parts(&mut upload, size, source)?;
        save(&upload, PutMode::Overwrite)?;
        Ok(upload)
    }

    /// Completes the draft's uploads, and then that of its marker, which is made if there is none.
    fn complete(&self, mut uploads: Vec<Upload>) -> Result<(), Error> {
        if self.objects()?.has_others {
            return Err(Error::destination_exists());
        }
        let markers = self.markers()?;
        let position = |key: &Key| uploads.iter().position(|upload| upload.key == key.as_ref());
        let mut marker = match markers.iter().find_map(position) {
            Some(index) => uploads.swap_remove(index),
            None => self.upload(&markers[2], 0, &|| Ok(Box::new(std::io::empty())))?,
        };
        // A commit that died may have begun the marker and not sent it.
        if marker.parts.is_empty() && marker.key == markers[2].as_ref() {
            self.bucket.send_parts(&mut marker, 0, &|| Ok(Box::new(std::io::empty())))?;
        }
        if uploads.iter().chain([&marker]).any(|upload| upload.parts.is_empty()) {
            return Err(Error::other("a file of it was not uploaded whole"));
        }
        // Ranks may have written `_SUCCESS` in a result that is partial.
        let untrue: Vec<_> = uploads.extract_if(.., |it| it.key == markers[2].as_ref()).collect();
        self.bucket.abort(&untrue)?;
        self.set(Hidden::Commit)?;
        self.require_not_undone()?;
        for uploads in [uploads, vec![marker]] {
            // An earlier call, or a try whose answer was lost, may have completed an upload.
            for writer in self.bucket.writers(&self.bucket.complete_new(&uploads)?)? {
                match writer {
                    Some(writer) if writer == self.writer() => {}
                    Some(_) => return Err(Error::destination_exists()),
                    None => return Err(Error::other("its upload was aborted")),
                }
            }
        }
        Ok(())
    }

    /// Returns the keys that may be a result's last object: that of a result which is one file, the
    /// marker of a partial result, and the marker of a whole one.
    fn markers(&self) -> Result<[Key; 3], Error> {
        let key = |name: &str| key_of(&self.draft.destination.join(name.as_ref()));
        Ok([key("")?, key(PARTIAL_MARKER)?, key(SUCCESS_MARKER)?])
    }

    /// Tells whether the draft is committed, and not yet discarded.
    fn is_whole(&self) -> Result<bool, Error> {
        Ok(self.has(Hidden::Commit)?
            && self.bucket.writers(&self.markers()?)?.contains(&Some(self.writer())))
    }

    fn objects(&self) -> Result<Objects, Error> {
        let destination = key_of(&self.draft.destination)?;
        let mut keys = self.bucket.keys_beneath(&destination)?;
        keys.push(destination);
        let mut objects = Objects::default();
        for (writer, key) in self.bucket.writers(&keys)?.into_iter().zip(keys) {
            match writer {
                Some(writer) if writer == self.writer() => objects.own.push(key),
                Some(_) => objects.has_others = true,
                None => {}
            }
        }
        Ok(objects)
    }

    fn records(&self) -> Result<Vec<Key>, Error> {
        self.bucket.keys_beneath(&key_of(&self.draft.hidden())?)
    }

    /// Reads the uploads that these records name. Any that is not to this draft's destination is an error.
    fn uploads(&self, records: &[Key]) -> Result<Vec<Upload>, Error> {
        let destination = key_of(&self.draft.destination)?;
        let parse = |content: Vec<u8>| {
            let upload = serde_json::from_slice::<Upload>(&content).ok();
            let upload =
                upload.filter(|it| it.key().is_ok_and(|key| key.prefix_matches(&destination)));
            upload.ok_or_else(|| {
                Error::other(format!("a record in {} is damaged", self.draft.hidden()))
            })
        };
        let contents = self.bucket.get_each(records)?.into_iter().flatten();
        contents.filter(|content| !content.is_empty()).map(parse).collect()
    }

    fn record_key(&self, name: &str) -> Result<Key, Error> {
        key_of(&self.draft.hidden().join(name.as_ref()))
    }

    fn require_not_undone(&self) -> Result<(), Error> {
        match self.has(Hidden::Undone)? {
            true => Err(Error::other("its upload was cancelled")),
            false => Ok(()),
        }
    }

    fn has(&self, flag: Hidden) -> Result<bool, Error> {
        Ok(self.bucket.head(&key_of(&self.draft.beside(flag))?)?.is_some())
    }

    fn set(&self, flag: Hidden) -> Result<(), Error> {
        self.bucket.put(&key_of(&self.draft.beside(flag))?, Vec::new(), PutMode::Overwrite)
    }

    fn clear(&self, flag: Hidden) -> Result<(), Error> {
        self.bucket.delete(&[key_of(&self.draft.beside(flag))?])
    }

    fn writer(&self) -> String {
        self.draft.attempt.to_string()
    }
}

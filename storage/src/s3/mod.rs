//! Implements [`Storage`] for S3 and the servers that speak its protocol. A directory is the keys that
//! start with its path, so an empty one does not exist. `pending` describes how a draft is committed.

mod bucket;
mod failure;
mod pending;
mod settings;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use object_store::ObjectMeta;

use self::bucket::{Bucket, Depth, Key};
use self::pending::PendingResult;
use self::settings::Settings;
use crate::{
    Draft, Entry, Error, ErrorKind, ListError, Scheme, Sink, Source, Storage, Uri, Variables,
};

pub const SCHEME: Scheme = Scheme {
    names: &["s3", "s3a"],
    forms: &["s3://BUCKET/PATH"],
    open: |retry_for| Box::new(S3::new(retry_for)),
};

/// The longest key that S3 allows.
const MAX_KEY_BYTES: usize = 1024;

/// Every bucket that this process can reach.
struct S3 {
    retry_for: Duration,
    /// The settings, which are read when they are first needed.
    settings: LazyLock<Result<Arc<Settings>, Error>>,
    buckets: RefCell<HashMap<String, Arc<Bucket>>>,
    /// The directories that `check_writable` has found writable, so that it tries each once.
    writable: RefCell<HashSet<Uri>>,
}

impl Storage for S3 {
    fn variables_for_nodes(&self) -> Result<Variables, Error> {
        self.settings.clone()?.variables()
    }

    fn stat(&self, uri: &Uri) -> Result<Entry, Error> {
        let (bucket, key) = self.resolve(uri)?;
        let is_root = key.as_ref().is_empty();
        // An answer to HEAD has no words, so a listing explains a refusal better.
        let object = if is_root { Ok(None) } else { bucket.head(&key) };
        match object {
            Ok(Some(object)) => Ok(file_entry("", &object)),
            Err(error) if error.kind() == ErrorKind::Temporary => Err(error),
            _ if bucket.has_keys_beneath(&key)? || is_root => Ok(directory_entry("")),
            Err(error) => Err(error),
            Ok(None) => Err(Error::new(ErrorKind::NotFound, "it does not exist")),
        }
    }

    fn list(
        &self,
        dir: &Uri,
        limit: usize,
        wanted: &dyn Fn(&OsStr) -> bool,
    ) -> Result<Vec<Entry>, ListError> {
        let ((bucket, dir), mut entries) = (self.resolve(dir)?, Vec::new());
        bucket.list(&dir, Depth::OneLevel, None, |page| {
            // Some tools keep an empty object for the directory itself.
            let files = page.objects.iter().filter(|it| it.location != dir);
            let files = files.filter_map(|it| Some(file_entry(it.location.filename()?, it)));
            let dirs = page.common_prefixes.iter().filter_map(Key::filename).map(directory_entry);
            entries.extend(files.chain(dirs).filter(|it| wanted(it.path.as_os_str())));
            if entries.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        entries.truncate(limit);
        Ok(entries)
    }

    fn read(
        &self,
        file: &Uri,
        range: Range<u64>,
        expected_size: Option<u64>,
        sink: &mut Sink,
    ) -> Result<(), Error> {
        // S3 refuses a range that starts past the end, so the size must be known first.
        let size = match expected_size {
            Some(size) if range.start < range.end.min(size) => size,
            _ => self.stat(file)?.size,
        };
        if expected_size.is_some_and(|expected| expected != size) {
            return Err(Error::size_changed());
        }
        let (bucket, key) = self.resolve(file)?;
        bucket.read(&key, range.start..range.end.min(size), size, sink)
    }

    fn check_writable(&self, uri: &Uri) -> Result<(), Error> {
        let dir = uri.parent().ok_or_else(|| Error::other("name a path within the bucket"))?;
        if !self.writable.borrow().contains(&dir) {
            // Only trying shows whether a key may be written, and an upload that is aborted makes none.
            let (bucket, key) = self.resolve(&Draft::of_no_job(uri)?.hidden())?;
            bucket.abort(&[bucket.begin_upload(&key, "none")?])?;
            self.writable.borrow_mut().insert(dir);
        }
        Ok(())
    }

    fn check_destination(&self, destination: &Uri) -> Result<(), Error> {
        match bucket::if_found(self.stat(destination))? {
            Some(_) => Err(Error::destination_exists()),
            None => self.check_writable(destination),
        }
    }

    fn replace(&self, uri: &Uri, file: &Entry, source: &Source) -> Result<(), Error> {
        let (bucket, key) = self.resolve(uri)?;
        bucket.replace(&key, file.size, source)
    }

    fn remove(&self, uri: &Uri) -> Result<(), Error> {
        let (bucket, key) = self.resolve(uri)?;
        bucket.delete(&[key])
    }

    fn begin(&self, _draft: &Draft) -> Result<(), Error> {
        Ok(())
    }

    fn create_dir(&self, draft: &Draft, path: &Path) -> Result<(), Error> {
        match path.as_os_str().is_empty() {
            true => self.with_pending(draft, |result| result.make_directory()),
            false => Ok(()),
        }
    }

    fn write(&self, draft: &Draft, file: &Entry, source: &Source) -> Result<(), Error> {
        self.with_pending(draft, |result| result.write(file, source))
    }

    fn commit(&self, draft: &Draft) -> Result<(), Error> {
        self.with_pending(draft, |result| result.commit())
    }

    fn cancel(&self, draft: &Draft) -> Result<bool, Error> {
        self.with_pending(draft, |result| result.cancel())
    }

    fn withdraw(&self, draft: &Draft) -> Result<(), Error> {
        self.with_pending(draft, |result| result.withdraw())
    }

    fn discard(&self, draft: &Draft) -> Result<(), Error> {
        self.with_pending(draft, |result| result.discard())
    }
}

impl S3 {
    fn new(retry_for: Duration) -> Self {
        let read: fn() -> _ = || {
            let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
                Some((name.into_string().ok()?, value.into_string().ok()?))
            };
            Settings::read(std::env::vars_os().filter_map(as_text)).map(Arc::new)
        };
        let (buckets, writable) = Default::default();
        Self { retry_for, settings: LazyLock::new(read), buckets, writable }
    }

    /// Returns the bucket that holds a URI, and the key there.
    fn resolve(&self, uri: &Uri) -> Result<(Arc<Bucket>, Key), Error> {
        let name = uri.authority();
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_plain) {
            return Err(Error::other(
                "write s3://BUCKET/PATH, and name a server in AWS_ENDPOINT_URL",
            ));
        }
        let mut buckets = self.buckets.borrow_mut();
        if !buckets.contains_key(name) {
            let bucket = Bucket::open(name, self.settings.clone()?, self.retry_for)?;
            buckets.insert(name.to_owned(), Arc::new(bucket));
        }
        Ok((Arc::clone(&buckets[name]), key_of(uri)?))
    }

    fn with_pending<T>(
        &self,
        draft: &Draft,
        step: impl FnOnce(PendingResult) -> Result<T, Error>,
    ) -> Result<T, Error> {
        step(PendingResult { bucket: &self.resolve(&draft.destination)?.0, draft })
    }
}

fn key_of(uri: &Uri) -> Result<Key, Error> {
    let key = uri.path().to_str().and_then(|text| Key::parse(text).ok());
    key.filter(|key| key.as_ref().len() <= MAX_KEY_BYTES).ok_or_else(|| {
        Error::other(format!(
            "a path in S3 must be UTF-8 with no control character, of at most {MAX_KEY_BYTES} bytes"
        ))
    })
}

fn file_entry(name: &str, object: &ObjectMeta) -> Entry {
    let version = object.e_tag.clone().unwrap_or_else(|| object.last_modified.to_string());
    Entry { path: name.into(), directory: false, size: object.size, mode: 0o644, version }
}

fn directory_entry(name: &str) -> Entry {
    Entry { path: name.into(), directory: true, mode: 0o755, ..Entry::default() }
}

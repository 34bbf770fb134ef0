//! Makes the requests to one bucket, and retries those that fail temporarily.

use std::io::Read;
use std::ops::{ControlFlow, Range};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
pub use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, GetOptions, HeaderMap, HeaderValue, ListResult, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, PutMultipartOptions, PutPayload,
};
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use crate::remote::{retry, wait};
use crate::{Error, ErrorKind, Sink, Source};

/// How many small requests are open at once.
const REQUESTS_AT_ONCE: usize = 16;
/// How many parts of a file are in memory and on their way at once.
const PARTS_AT_ONCE: usize = 4;
/// The size of a part, unless the file would then have more than S3 allows.
const PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
/// The most keys that S3 deletes in one request.
const MAX_DELETED: usize = 1000;
/// The metadata that names the attempt which wrote an object.
const WRITER: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("mpictl-attempt"));

pub struct Bucket {
    name: String,
    settings: Arc<Settings>,
    retry_for: Duration,
    client: AmazonS3,
    /// A client whose requests fail if their object exists. The library has no other way to ask that
    /// of the completion of an upload.
    creator: OnceLock<AmazonS3>,
}

/// An upload in parts. Its object does not exist until the upload is completed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upload {
    pub key: String,
    pub id: String,
    /// The server's tag for each part. It is empty until all have been sent.
    pub parts: Vec<String>,
}

/// How far down a listing goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    OneLevel,
    All,
}

impl Upload {
    pub fn key(&self) -> Result<Key, Error> {
        Key::parse(&self.key).map_err(Error::other)
    }

    fn part_ids(&self) -> Vec<PartId> {
        self.parts.iter().map(|tag| PartId { content_id: tag.clone() }).collect()
    }
}

/// Turns the error for something that does not exist into `None`.
pub fn if_found<T>(outcome: Result<T, impl Into<Error>>) -> Result<Option<T>, Error> {
    match outcome.map_err(Into::into) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Bucket {
    pub fn open(name: &str, settings: Arc<Settings>, retry_for: Duration) -> Result<Self, Error> {
        let client = settings.client(name, HeaderMap::new())?;
        Ok(Self { name: name.to_owned(), settings, retry_for, client, creator: OnceLock::new() })
    }

    pub fn head(&self, key: &Key) -> Result<Option<ObjectMeta>, Error> {
        self.call(async || if_found(self.client.head(key).await))
    }

    /// Returns the attempt that wrote each of these objects. That is `None` if the object is missing,
    /// and empty if something else wrote it.
    pub fn writers(&self, keys: &[Key]) -> Result<Vec<Option<String>>, Error> {
        self.call_each(keys, async |key| {
            let options = GetOptions { head: true, ..GetOptions::default() };
            let found = if_found(self.client.get_opts(key, options).await)?;
            Ok(found.map(|it| it.attributes.get(&WRITER).map_or("", AsRef::as_ref).to_owned()))
        })
    }

    /// Gives `take` each page of what lies beneath `dir`, until it breaks.
    pub fn list(
        &self,
        dir: &Key,
        depth: Depth,
        max_keys: Option<usize>,
        mut take: impl FnMut(ListResult) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let prefix = (!dir.as_ref().is_empty()).then(|| format!("{dir}/"));
        let delimiter = (depth == Depth::OneLevel).then(|| "/".into());
        let mut options = PaginatedListOptions { delimiter, max_keys, ..Default::default() };
        loop {
            let ask =
                async || Ok(self.client.list_paginated(prefix.as_deref(), options.clone()).await?);
            let page = self.call(ask)?;
            options.page_token = page.page_token;
            if take(page.result).is_break() || options.page_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Lists the keys at all depths beneath `dir`.
    pub fn keys_beneath(&self, dir: &Key) -> Result<Vec<Key>, Error> {
        let mut keys = Vec::new();
        self.list(dir, Depth::All, None, |page| {
            keys.extend(page.objects.into_iter().map(|object| object.location));
            ControlFlow::Continue(())
        })?;
        Ok(keys)
    }

    pub fn has_keys_beneath(&self, dir: &Key) -> Result<bool, Error> {
        let mut has_some = false;
        self.list(dir, Depth::All, Some(1), |page| {
            has_some = !page.objects.is_empty();
            if has_some { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(has_some)
    }

    /// Gives `sink` a range that is not empty and lies within an object of `size` bytes. After a
    /// failure it goes on from where it was, in the same version of the object.
    pub fn read(
        &self,
        key: &Key,
        mut range: Range<u64>,
        size: u64,
        sink: &mut Sink,
    ) -> Result<(), Error> {
        let mut version = None;
        let mut read_rest = |range: &mut Range<u64>| {
            let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
            let answer = wait(async { Ok(self.client.get_opts(key, options).await?) })?;
            let ObjectMeta { e_tag, size: found, .. } = &answer.meta;
            if *found != size || version.get_or_insert_with(|| e_tag.clone()) != e_tag {
                return Err(Error::size_changed());
            }
            let mut pieces = answer.into_stream();
            while !range.is_empty() {
                let piece = wait(async { Ok(pieces.try_next().await?) })?;
                let piece =
                    piece.ok_or_else(|| Error::new(ErrorKind::Temporary, "it came cut short"))?;
                sink(range.start, &piece).map_err(Error::other)?;
                range.start += piece.len() as u64;
            }
            Ok(())
        };
        while !range.is_empty() {
            let start = range.start;
            // A try that got further starts the time for retries anew.
            retry(self.retry_for, || match read_rest(&mut range) {
                Err(error) if error.kind() == ErrorKind::Temporary && range.start > start => Ok(()),
                outcome => outcome,
            })?;
        }
        Ok(())
    }

    /// Reads small objects whole. One that is missing gives `None`.
    pub fn get_each(&self, keys: &[Key]) -> Result<Vec<Option<Vec<u8>>>, Error> {
        self.call_each(keys, async |key| match if_found(self.client.get(key).await)? {
            Some(found) => Ok(Some(found.bytes().await?.into())),
            None => Ok(None),
        })
    }

    /// Writes a small object whole.
    pub fn put(&self, key: &Key, content: Vec<u8>, mode: PutMode) -> Result<(), Error> {
        let content = PutPayload::from(content);
        self.call(async || {
            Ok(self.client.put_opts(key, content.clone(), mode.clone().into()).await?)
        })
        .map(drop)
    }

    pub fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        keys.chunks(MAX_DELETED).try_for_each(|keys| {
            self.call(async || {
                let keys = stream::iter(keys.to_vec()).map(Ok).boxed();
                self.client.delete_stream(keys).map(if_found).try_for_each(async |_| Ok(())).await
            })
        })
    }

    /// Begins an upload, whose object will name `writer`.
    pub fn begin_upload(&self, key: &Key, writer: &str) -> Result<Upload, Error> {
        let attributes = Attributes::from_iter([(WRITER, writer.to_owned())]);
        let options = PutMultipartOptions { attributes, ..PutMultipartOptions::default() };
        let id = self
            .call(async || Ok(self.client.create_multipart_opts(key, options.clone()).await?))?;
        Ok(Upload { key: key.to_string(), id, parts: Vec::new() })
    }

    /// Sends all that `source` holds, which is about `size` bytes, as the parts of an upload.
    pub fn send_parts(&self, upload: &mut Upload, size: u64, source: &Source) -> Result<(), Error> {
        let (key, part_bytes) = (upload.key()?, PART_BYTES.max(size.div_ceil(MAX_PARTS)));
        let (mut content, mut is_all_read) = (source().map_err(Error::other)?, false);
        let mut tags = Vec::new();
        while !is_all_read {
            let mut parts = Vec::new();
            while !is_all_read && parts.len() < PARTS_AT_ONCE {
                let mut data = Vec::with_capacity(part_bytes.min(size) as usize);
                let read = content.by_ref().take(part_bytes).read_to_end(&mut data);
                is_all_read = (read.map_err(Error::other)? as u64) < part_bytes;
                let index = tags.len() + parts.len();
                // An upload needs one part, even if its file is empty.
                if index == 0 || !data.is_empty() {
                    parts.push((index, PutPayload::from(data)));
                }
            }
            tags.extend(self.call_each(&parts, async |(index, data)| {
                Ok(self.client.put_part(&key, &upload.id, *index, data.clone()).await?.content_id)
            })?);
        }
        upload.parts = tags;
        Ok(())
    }

    /// Writes an object of about `size` bytes, in place of any with its key.
    pub fn replace(&self, key: &Key, size: u64, source: &Source) -> Result<(), Error> {
        if size <= PART_BYTES {
            let mut content = Vec::new();
            source().and_then(|mut it| it.read_to_end(&mut content)).map_err(Error::other)?;
            return self.put(key, content, PutMode::Overwrite);
        }
        let mut upload = self.begin_upload(key, "none")?;
        let completed = self.send_parts(&mut upload, size, source).and_then(|()| {
            self.call(async || {
                Ok(self.client.complete_multipart(key, &upload.id, upload.part_ids()).await?)
            })
        });
        let abort = async { Ok(self.client.abort_multipart(key, &upload.id).await?) };
        completed.map(drop).inspect_err(|_| drop(wait(abort)))
    }

    /// Completes uploads where no object is. Returns the keys of those that met an object, or that
    /// are no longer open.
    pub fn complete_new(&self, uploads: &[Upload]) -> Result<Vec<Key>, Error> {
        if self.creator.get().is_none() {
            let mut headers = HeaderMap::new();
            headers.insert("if-none-match", HeaderValue::from_static("*"));
            let _ = self.creator.set(self.settings.client(&self.name, headers)?);
        }
        let creator = self.creator.get().unwrap_or(&self.client);
        let refused = self.call_each(uploads, async |upload| {
            let key = upload.key()?;
            match creator
                .complete_multipart(&key, &upload.id, upload.part_ids())
                .await
                .map_err(Error::from)
            {
                Err(it) if matches!(it.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {
                    Ok(Some(key))
                }
                completed => completed.map(|_| None),
            }
        })?;
        Ok(refused.into_iter().flatten().collect())
    }

    /// Makes sure that uploads which are still open can never be completed, and frees their parts.
    pub fn abort(&self, uploads: &[Upload]) -> Result<(), Error> {
        let abort =
            async |it: &Upload| if_found(self.client.abort_multipart(&it.key()?, &it.id).await);
        self.call_each(uploads, abort).map(drop)
    }

    fn call<T>(&self, request: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
        retry(self.retry_for, || wait(request()))
    }

    /// Makes a request for each item, several at once. Each must be harmless to repeat.
    fn call_each<I, T>(
        &self,
        items: &[I],
        request: impl AsyncFn(&I) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let mut answers = Vec::new();
        for some in items.chunks(REQUESTS_AT_ONCE) {
            answers
                .extend(self.call(async || try_join_all(some.iter().map(|it| request(it))).await)?);
        }
        Ok(answers)
    }
}

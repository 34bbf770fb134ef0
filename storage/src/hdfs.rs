//! Implements [`Storage`] for HDFS and viewfs. A draft is a hidden directory beside its destination,
//! and a commit renames it.
//!
//! It speaks Hadoop's protocols directly, with the configuration and the credentials that this
//! process's environment names.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::future::ready;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use hdfs_native::client::FileStatus;
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use mpictl_common::files::CHUNK_BYTES;
use tokio::runtime::{Builder, Runtime};

use crate::hadoop_site::{self, Settings};
use crate::renaming::{self, Renaming, Seal};
use crate::{Draft, Entry, Error, ErrorKind, ListError, Scheme, Sink, Source, Storage, Uri};

pub const SCHEME: Scheme = Scheme {
    names: &["hdfs", "viewfs"],
    forms: &["hdfs:///PATH", "hdfs://NAMESERVICE/PATH"],
    open: |retry_for| Box::new(Hdfs::new(retry_for)),
};

/// How much is asked of a DataNode at once, which bounds what is read ahead.
const READ_BYTES: u64 = 8 << 20;
/// How long to wait for any one answer. Passing it is a temporary failure.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const DEFAULT_PORT: u16 = 8020;

/// Runs the client library. It has a thread, to renew leases while the caller is busy with a disk.
static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

/// Every name service that this process can reach.
struct Hdfs {
    /// How long a temporary failure is retried.
    retry_for: Duration,
    /// The configuration, which is read when it is first needed.
    settings: LazyLock<Result<Settings, String>>,
    /// A client for each authority that has been used.
    clients: RefCell<HashMap<String, Client>>,
    /// The directories that `check_destination` has found writable, so that it tries each once.
    writable: RefCell<HashSet<Uri>>,
}

impl Storage for Hdfs {
    fn stat(&self, uri: &Uri) -> Result<Entry, Error> {
        let (client, path) = self.resolve(uri)?;
        self.retry(|| wait(client.get_file_info(&path))).map(|status| entry("", &status))
    }

    fn list(
        &self,
        dir: &Uri,
        limit: usize,
        wanted: &dyn Fn(&OsStr) -> bool,
    ) -> Result<Vec<Entry>, ListError> {
        let (client, path) = self.resolve(dir)?;
        let named = |it: FileStatus| entry(it.path.rsplit('/').next().unwrap_or_default(), &it);
        Ok(self.retry(|| {
            let all = client.list_status_iter(&path, false).into_stream().map_ok(named);
            wait(all.try_filter(|it| ready(wanted(it.path.as_os_str()))).take(limit).try_collect())
        })?)
    }

    fn read(
        &self,
        file: &Uri,
        range: Range<u64>,
        expected_size: Option<u64>,
        sink: &mut Sink,
    ) -> Result<(), Error> {
        let (client, path) = self.resolve(file)?;
        let (mut offset, mut open) = (range.start, None);
        // Reads the next stretch, and tells whether more is left. After a failure, the next call
        // opens the file again and carries on from `offset`.
        let mut read_stretch = || {
            let file = open.take().map_or_else(|| wait(client.read(&path)), Ok)?;
            let size = file.file_length() as u64;
            if expected_size.is_some_and(|expected| expected != size) {
                return Err(Error::size_changed());
            }
            let end = range.end.min(size);
            if offset >= end {
                return Ok(false);
            }
            let stretch_end = end.min(offset + READ_BYTES);
            let (start, length) = (offset as usize, (stretch_end - offset) as usize);
            let mut pieces = wait(async { Ok(Box::pin(file.read_range_stream(start, length))) })?;
            while offset < stretch_end {
                let piece = wait(pieces.try_next())?;
                let piece = piece.ok_or_else(|| Error::other("a block of it is missing"))?;
                sink(offset, &piece).map_err(Error::other)?;
                offset += piece.len() as u64;
            }
            open = Some(file);
            Ok(offset < end)
        };
        while self.retry(&mut read_stretch)? {}
        Ok(())
    }

    fn check_destination(&self, destination: &Uri) -> Result<(), Error> {
        if self.exists(destination)? {
            return Err(Error::destination_exists());
        }
        for dir in std::iter::successors(destination.parent(), Uri::parent) {
            if self.writable.borrow().contains(&dir) {
                break;
            }
            if self.exists(&dir)? {
                // Only trying shows whether a directory may be written to.
                let name = format!(".mpictl-{:016x}", getrandom::u64().map_err(Error::other)?);
                let probe = dir.join(name.as_ref());
                self.mkdirs(&probe)?;
                self.delete(&probe)?;
                self.writable.borrow_mut().insert(dir);
                break;
            }
        }
        Ok(())
    }

    fn begin(&self, draft: &Draft) -> Result<(), Error> {
        // The first write makes the hidden name, because the result may be a single file.
        draft.destination.parent().map_or(Ok(()), |parent| self.mkdirs(&parent))
    }

    fn create_dir(&self, draft: &Draft, path: &Path) -> Result<(), Error> {
        self.mkdirs(&draft.hidden().join(path))
    }

    fn write(&self, draft: &Draft, file: &Entry, source: &Source) -> Result<(), Error> {
        let (client, path) = self.resolve(&draft.hidden().join(&file.path))?;
        // A retry may overwrite the file only if an earlier try of ours created it.
        let mut created = false;
        self.retry(|| {
            let mut content = source().map_err(Error::other)?;
            let options = WriteOptions::default().permission(file.mode).overwrite(created);
            let mut writer = wait(client.create(&path, options))?;
            created = true;
            loop {
                let mut data = Vec::with_capacity(CHUNK_BYTES);
                let read = content.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data);
                if read.map_err(Error::other)? == 0 {
                    return wait(writer.close());
                }
                wait(writer.write_bytes(data.into()))?;
            }
        })
    }

    fn commit(&self, draft: &Draft) -> Result<(), Error> {
        renaming::commit(self, draft)
    }

    fn cancel(&self, draft: &Draft) -> Result<bool, Error> {
        renaming::cancel(self, draft)
    }

    fn withdraw(&self, draft: &Draft) -> Result<(), Error> {
        renaming::withdraw(self, draft)
    }

    fn discard(&self, draft: &Draft) -> Result<(), Error> {
        renaming::discard(self, draft)
    }
}

impl Renaming for Hdfs {
    fn owner(&self, uri: &Uri) -> Result<Option<String>, Error> {
        let (client, path) = self.resolve(uri)?;
        match self.retry(|| wait(client.get_file_info(&path))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(|status| Some(status.owner)),
        }
    }

    fn rename(&self, from: &Uri, to: &Uri) -> Result<(), Error> {
        let ((client, from), (_, to)) = (self.resolve(from)?, self.resolve(to)?);
        self.retry(|| wait(client.rename(&from, &to, false)))
    }

    fn mkdirs(&self, uri: &Uri) -> Result<(), Error> {
        let (client, path) = self.resolve(uri)?;
        self.retry(|| wait(client.mkdirs(&path, 0o755, true)))
    }

    fn delete(&self, uri: &Uri) -> Result<(), Error> {
        let (client, path) = self.resolve(uri)?;
        self.retry(|| wait(client.delete(&path, true))).map(drop)
    }

    fn seal(&self, uri: &Uri) -> Result<Seal, Error> {
        let (client, root) = self.resolve(uri)?;
        self.retry(|| {
            let mut seal = Seal::default();
            let mut all = std::pin::pin!(client.list_status_iter(&root, true).into_stream());
            while let Some(found) = wait(all.try_next())? {
                let path = found.path.strip_prefix(&root).unwrap_or(&found.path);
                let file = (found.length as u64, found.modification_time.into());
                seal.add(path.as_bytes(), (!found.isdir).then_some(file));
            }
            Ok(seal)
        })
    }
}

impl Hdfs {
    fn new(retry_for: Duration) -> Self {
        let read: fn() -> _ = || hadoop_site::read(&hadoop_site::conf_dir());
        let (clients, writable) = Default::default();
        Self { retry_for, settings: LazyLock::new(read), clients, writable }
    }

    /// Returns the client of the name service that holds a URI, and the path in that service.
    fn resolve(&self, uri: &Uri) -> Result<(Client, String), Error> {
        let settings = self.settings.as_ref().map_err(Error::other)?;
        let uri = follow_mount(with_default_authority(uri, settings)?, settings)?;
        Ok((self.client(uri.authority(), settings)?, path_of(&uri)?.to_owned()))
    }

    /// Returns the client of a name service or of a single NameNode, and makes it if need be.
    fn client(&self, authority: &str, settings: &Settings) -> Result<Client, Error> {
        if let Some(client) = self.clients.borrow().get(authority) {
            return Ok(client.clone());
        }
        let is_service = settings.contains_key(&format!("dfs.ha.namenodes.{authority}"));
        let url = match settings.get(&format!("dfs.namenode.rpc-address.{authority}")) {
            _ if is_service || authority.contains(':') => format!("hdfs://{authority}"),
            Some(address) => format!("hdfs://{address}"),
            None => format!("hdfs://{authority}:{DEFAULT_PORT}"),
        };
        let mut settings = settings.clone();
        // The library would retry for minutes. Keep that short, so that `retry_for` decides.
        settings.entry("dfs.client.failover.max.attempts".into()).or_insert_with(|| "3".into());
        let client =
            wait(async { ClientBuilder::new().with_config(settings).with_url(url).build() })?;
        self.clients.borrow_mut().insert(authority.to_owned(), client.clone());
        Ok(client)
    }

    /// Repeats `work` while it fails temporarily, for `retry_for` from its first failure.
    fn retry<T>(&self, mut work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        let mut failing_since = None;
        loop {
            match work() {
                Err(error)
                    if error.kind() == ErrorKind::Temporary
                        && failing_since.get_or_insert_with(Instant::now).elapsed()
                            < self.retry_for =>
                {
                    std::thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }
}

/// Gives a URI that has no authority the one of `fs.defaultFS`. If that is a viewfs, the URI becomes
/// a viewfs URI too.
fn with_default_authority(uri: &Uri, settings: &Settings) -> Result<Uri, Error> {
    if !uri.authority().is_empty() {
        return Ok(uri.clone());
    }
    match settings.get("fs.defaultFS").and_then(|default| default.parse::<Uri>().ok()) {
        Some(default) if [uri.scheme(), "viewfs"].contains(&default.scheme()) => {
            Ok(default.with_path(uri.path().to_owned()))
        }
        _ if uri.scheme() == "viewfs" => Ok(uri.clone()),
        _ => Err(not_configured("fs.defaultFS that names an HDFS")),
    }
}

/// Replaces a viewfs URI with the HDFS URI that its mount table gives. Any other stays as it is.
fn follow_mount(uri: Uri, settings: &Settings) -> Result<Uri, Error> {
    if uri.scheme() != "viewfs" {
        return Ok(uri);
    }
    let table = if uri.authority().is_empty() { "default" } else { uri.authority() };
    let target = hadoop_site::mounted(settings, table, path_of(&uri)?)
        .filter(|target| target.starts_with("hdfs://"))
        .ok_or_else(|| not_configured(&format!("HDFS mounted there in the table {table}")))?;
    target.parse().map_err(Error::other)
}

fn not_configured(what: &str) -> Error {
    let dir = hadoop_site::conf_dir();
    Error::other(format!("{} has no {what}; set HADOOP_CONF_DIR", dir.display()))
}

fn path_of(uri: &Uri) -> Result<&str, Error> {
    uri.path().to_str().ok_or_else(|| Error::other("names in HDFS must be UTF-8"))
}

/// Blocks until a call of the client library has ended, or [`ANSWER_TIMEOUT`] has passed.
fn wait<T>(call: impl Future<Output = Result<T, HdfsError>>) -> Result<T, Error> {
    let runtime = RUNTIME
        .as_ref()
        .map_err(|error| Error::other(format!("cannot start a thread: {error}")))?;
    let answer = runtime.block_on(async { tokio::time::timeout(ANSWER_TIMEOUT, call).await });
    answer.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into())).map_err(explain)
}

/// Turns an error of the client library into a short cause, with a remedy where one is known.
fn explain(error: HdfsError) -> Error {
    use ErrorKind::{Other, Temporary};
    use HdfsError::*;
    let exists = || (ErrorKind::AlreadyExists, "it already exists".to_owned());
    let (kind, cause) = match error {
        FileNotFound(_) => (ErrorKind::NotFound, "it does not exist".to_owned()),
        AlreadyExists(_) => exists(),
        RPCError(class, _) if class.ends_with("AlreadyBeingCreatedException") => exists(),
        IOError(error) => (Temporary, format!("{error}; check that HDFS is up and reachable")),
        // The NameNode sends a whole Java stack trace, whose first line says enough.
        RPCError(class, trace) | FatalRPCError(class, trace) => {
            let temporary = ["StandbyException", "RetriableException", "SafeModeException"];
            let kind = if temporary.iter().any(|name| class.ends_with(name)) {
                Temporary
            } else if class.ends_with("FileNotFoundException") {
                ErrorKind::NotFound
            } else {
                Other
            };
            (kind, trace.lines().next().unwrap_or(&class).to_owned())
        }
        DataTransferError(cause) | BlocksNotFound(cause) => (Temporary, cause),
        ChecksumError => (Temporary, "a block failed its checksum".to_owned()),
        InvalidArgument(cause) => (Other, format!("{cause}; check HADOOP_CONF_DIR")),
        InvalidPath(cause) | OperationFailed(cause) | SASLError(cause) => (Other, cause),
        GSSAPIError(_, _, cause) => (Other, format!("{cause}; run kinit")),
        other => (Other, other.to_string()),
    };
    Error::new(kind, cause)
}

fn entry(name: &str, status: &FileStatus) -> Entry {
    let (directory, size) = (status.isdir, status.length as u64);
    Entry { path: name.into(), directory, size, mode: u32::from(status.permission) & 0o777 }
}

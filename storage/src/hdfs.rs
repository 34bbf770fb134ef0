//! Implements [`Storage`] for HDFS and viewfs. A draft is a hidden directory beside its destination,
//! and a commit renames it.
//!
//! It speaks Hadoop's protocols directly, with the configuration and the credentials that this
//! process's environment names.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::future::ready;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use hdfs_native::client::FileStatus;
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use mpictl_common::files::CHUNK_BYTES;

use crate::hadoop_site::{self, Settings};
use crate::renaming::{self, Renaming, Seal};
use crate::{
    Draft, Entry, Error, ErrorKind, ListError, Scheme, Sink, Source, Storage, Uri, Variables,
    remote,
};

pub const SCHEME: Scheme = Scheme {
    names: &["hdfs", "viewfs"],
    forms: &["hdfs:///PATH", "hdfs://NAMESERVICE/PATH"],
    open: |retry_for| Box::new(Hdfs::new(retry_for)),
};

/// How much is asked of a DataNode at once, which bounds what is read ahead.
const READ_BYTES: u64 = 8 << 20;
const DEFAULT_PORT: u16 = 8020;
const UMASK_KEY: &str = "fs.permissions.umask-mode";
/// Gives nodes the submitter's value of [`UMASK_KEY`].
const UMASK_VARIABLE: &str = "MPICTL_HDFS_UMASK";

/// Every name service that this process can reach.
struct Hdfs {
    /// How long a temporary failure is retried.
    retry_for: Duration,
    /// The configuration, which is read when it is first needed.
    settings: LazyLock<Result<Settings, String>>,
    /// A client for each authority that has been used.
    clients: RefCell<HashMap<String, Client>>,
    /// The directories that `check_writable` has found writable, so that it tries each once.
    writable: RefCell<HashSet<Uri>>,
}

impl Storage for Hdfs {
    fn variables_for_nodes(&self) -> Result<Variables, Error> {
        self.umask()?;
        let umask = self.settings.iter().filter_map(|settings| settings.get(UMASK_KEY));
        Ok(umask.map(|text| (UMASK_VARIABLE.to_owned(), text.clone())).collect())
    }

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
        mut expected_size: Option<u64>,
        sink: &mut Sink,
    ) -> Result<(), Error> {
        let (client, path) = self.resolve(file)?;
        let (mut offset, mut open) = (range.start, None);
        // Reads the next stretch, and tells whether more is left. After a failure, the next call
        // opens the file again and carries on from `offset`.
        let mut read_stretch = || {
            let file = open.take().map_or_else(|| wait(client.read(&path)), Ok)?;
            let size = file.file_length() as u64;
            if *expected_size.get_or_insert(size) != size {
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

    fn check_writable(&self, uri: &Uri) -> Result<(), Error> {
        for dir in std::iter::successors(uri.parent(), Uri::parent) {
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

    fn check_destination(&self, destination: &Uri) -> Result<(), Error> {
        if self.exists(destination)? {
            return Err(Error::destination_exists());
        }
        self.check_writable(destination)
    }

    fn replace(&self, uri: &Uri, file: &Entry, source: &Source) -> Result<(), Error> {
        let draft = Draft::of_no_job(uri)?;
        let hidden = draft.hidden();
        let ((client, from), (_, to)) = (self.resolve(&hidden)?, self.resolve(uri)?);
        self.begin(&draft)?;
        let written = self.create(&hidden, file.mode, true, source);
        let renamed = written.and_then(|()| self.retry(|| wait(client.rename(&from, &to, true))));
        renamed.inspect_err(|_| drop(wait(client.delete(&from, false))))
    }

    fn remove(&self, uri: &Uri) -> Result<(), Error> {
        let (client, path) = self.resolve(uri)?;
        self.retry(|| wait(client.delete(&path, false))).map(drop)
    }

    fn begin(&self, draft: &Draft) -> Result<(), Error> {
        // The first write makes the hidden name, because the result may be a single file.
        draft.destination.parent().map_or(Ok(()), |parent| self.mkdirs(&parent))
    }

    fn create_dir(&self, draft: &Draft, path: &Path) -> Result<(), Error> {
        self.mkdirs(&draft.hidden().join(path))
    }

    fn write(&self, draft: &Draft, file: &Entry, source: &Source) -> Result<(), Error> {
        self.create(&draft.hidden().join(&file.path), file.mode, false, source)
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
        let mode = 0o777 & !self.umask()?;
        self.retry(|| wait(client.mkdirs(&path, mode, true)))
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
    fn retry<T>(&self, work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        remote::retry(self.retry_for, work)
    }

    /// Returns the permission bits that nothing new may have.
    fn umask(&self) -> Result<u32, Error> {
        let settings = self.settings.as_ref().map_err(Error::other)?;
        let text = std::env::var(UMASK_VARIABLE).ok().or_else(|| settings.get(UMASK_KEY).cloned());
        let text = text.unwrap_or_else(|| "022".to_owned());
        hadoop_site::parse_umask(&text).ok_or_else(|| {
            Error::other(format!("{UMASK_KEY} is {text:?}; write it as 027 or u=rwx,g=rx,o="))
        })
    }

    /// Writes a whole file. It fails if the file exists, unless `overwrite` is set.
    fn create(
        &self,
        uri: &Uri,
        mode: u32,
        mut overwrite: bool,
        source: &Source,
    ) -> Result<(), Error> {
        let (client, path) = self.resolve(uri)?;
        // Those who may read the file on the node may also write it, if the umask allows that.
        let writers = if mode & 0o200 == 0 { 0 } else { (mode & 0o044) >> 1 };
        let mode = (mode | writers) & !self.umask()?;
        self.retry(|| {
            let mut content = source().map_err(Error::other)?;
            let options = WriteOptions::default().permission(mode).overwrite(overwrite);
            let mut writer = wait(client.create(&path, options))?;
            // The file is ours now, so a retry may overwrite it.
            overwrite = true;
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

/// Blocks until a call of the client library has ended.
fn wait<T>(call: impl Future<Output = Result<T, HdfsError>>) -> Result<T, Error> {
    remote::wait(async { call.await.map_err(explain) })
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
    let (mode, version) =
        (u32::from(status.permission) & 0o777, status.modification_time.to_string());
    Entry { path: name.into(), directory, size, mode, version }
}

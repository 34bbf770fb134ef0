//! HDFS and viewfs, spoken directly, with the configuration and credentials that this process's
//! environment names. Every call blocks, and tries again while that may help. Nothing overwrites.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use hdfs_native::client::FileStatus;
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use mpictl_common::files::CHUNK_BYTES;
use tokio::runtime::{Builder, Runtime};

use super::hadoop_site::{self, Settings};
use super::tree::Found;

/// How much is asked of a DataNode at once, which bounds what is read ahead.
const READ_BYTES: usize = 8 << 20;
/// For any one answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const DEFAULT_PORT: u16 = 8020;
const EXISTS: &str = "it already exists";

/// Its thread renews leases while the caller is busy with a disk.
static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

/// A cause, which the caller puts after the URI.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Trouble {
    cause: String,
    transient: bool,
}

impl Trouble {
    pub fn is_collision(&self) -> bool {
        self.cause == EXISTS
    }
}

impl From<String> for Trouble {
    fn from(cause: String) -> Self {
        Self { cause, transient: false }
    }
}

impl From<Trouble> for io::Error {
    fn from(trouble: Trouble) -> Self {
        Self::other(trouble)
    }
}

impl From<HdfsError> for Trouble {
    fn from(error: HdfsError) -> Self {
        use HdfsError::*;
        let (cause, transient) = match error {
            FileNotFound(_) => ("it does not exist".to_owned(), false),
            AlreadyExists(_) => (EXISTS.to_owned(), false),
            RPCError(class, _) if class.ends_with("AlreadyBeingCreatedException") => {
                (EXISTS.to_owned(), false)
            }
            IOError(error) => (format!("{error}; check that HDFS is up and reachable"), true),
            // The NameNode sends a whole Java stack trace.
            RPCError(class, trace) | FatalRPCError(class, trace) => {
                let passing = ["StandbyException", "RetriableException", "SafeModeException"];
                let transient = passing.iter().any(|name| class.ends_with(name));
                (trace.lines().next().unwrap_or(&class).to_owned(), transient)
            }
            DataTransferError(cause) | BlocksNotFound(cause) => (cause, true),
            ChecksumError => ("a block failed its checksum".to_owned(), true),
            InvalidArgument(cause) => (format!("{cause}; check HADOOP_CONF_DIR"), false),
            InvalidPath(cause) | OperationFailed(cause) | SASLError(cause) => (cause, false),
            GSSAPIError(_, _, cause) => (format!("{cause}; run kinit"), false),
            other => (other.to_string(), false),
        };
        Self { cause, transient }
    }
}

/// A URI's scheme, authority and path. The path is taken as written, as `hadoop fs` takes it.
pub fn parse(uri: &str) -> Result<(String, &str, String), String> {
    let parts = || {
        let (scheme, rest) = uri.split_once(':')?;
        let (authority, path) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
            None => ("", rest.strip_prefix('/')?),
        };
        let names: Vec<&str> = path.split('/').filter(|name| !name.is_empty()).collect();
        let plain = names.iter().all(|name| !matches!(*name, "." | ".."));
        plain.then(|| (scheme.to_ascii_lowercase(), authority, format!("/{}", names.join("/"))))
    };
    parts().ok_or_else(|| "write hdfs:///PATH or hdfs://NAMESERVICE/PATH, with no . or ..".into())
}

/// Reads the configuration when it is first used.
pub struct Hdfs {
    /// How long a failure that may pass is put up with.
    patience: Duration,
    settings: LazyLock<Result<Settings, String>>,
    clients: RefCell<HashMap<String, Client>>,
}

impl Hdfs {
    pub fn new(patience: Duration) -> Self {
        let read: fn() -> _ = || hadoop_site::read(&hadoop_site::conf_dir());
        Self { patience, settings: LazyLock::new(read), clients: RefCell::default() }
    }

    /// With an empty path.
    pub fn stat(&self, uri: &str) -> Result<Option<Found>, Trouble> {
        let (client, path) = self.resolve(uri)?;
        let stat = async || match client.get_file_info(&path).await {
            Err(HdfsError::FileNotFound(_)) => Ok(None),
            status => Ok(Some(found("", &status?))),
        };
        self.retry(|| wait(stat()))
    }

    /// At most `limit` of a directory's own entries.
    pub fn list(&self, uri: &str, limit: usize) -> Result<Vec<Found>, Trouble> {
        let (client, path) = self.resolve(uri)?;
        let named = |it: FileStatus| found(it.path.rsplit('/').next().unwrap_or_default(), &it);
        let listing = || client.list_status_iter(&path, false).into_stream().take(limit);
        self.retry(|| wait(listing().map_ok(named).try_collect()))
    }

    /// Gives `take` each piece in turn, with its offset. The file must still be of this size.
    pub fn read(
        &self,
        uri: &str,
        size: u64,
        mut take: impl FnMut(u64, &[u8]) -> Result<(), String>,
    ) -> Result<(), Trouble> {
        let (client, path) = self.resolve(uri)?;
        let (mut offset, mut open) = (0, None);
        loop {
            self.retry(|| {
                let file = open.take().map_or_else(|| wait(client.read(&path)), Ok)?;
                if file.file_length() as u64 != size {
                    return Err("it has changed since the job was submitted".to_owned().into());
                }
                let length = READ_BYTES.min(file.file_length() - offset);
                let end = offset + length;
                let start = async { Ok(Box::pin(file.read_range_stream(offset, length))) };
                let mut pieces = wait(start)?;
                while offset < end {
                    let piece = wait(pieces.try_next())?;
                    let piece = piece.ok_or_else(|| "a block of it is missing".to_owned())?;
                    take(offset as u64, &piece)?;
                    offset += piece.len();
                }
                open = Some(file);
                Ok(())
            })?;
            if offset as u64 >= size {
                return Ok(());
            }
        }
    }

    /// Makes missing parents too. Each try reads what `open` gives from its start.
    pub fn write<R: Read>(
        &self,
        uri: &str,
        mode: u32,
        mut open: impl FnMut() -> io::Result<R>,
    ) -> Result<(), Trouble> {
        let (client, path) = self.resolve(uri)?;
        let mut own = false;
        self.retry(|| {
            let mut source = open().map_err(|error| error.to_string())?;
            let options = WriteOptions::default().permission(mode).overwrite(own);
            let mut file = wait(client.create(&path, options))?;
            own = true;
            loop {
                let mut data = Vec::with_capacity(CHUNK_BYTES);
                let read = source.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data);
                if read.map_err(|error| error.to_string())? == 0 {
                    return wait(file.close());
                }
                wait(file.write_bytes(data.into()))?;
            }
        })
    }

    pub fn mkdirs(&self, uri: &str) -> Result<(), Trouble> {
        let (client, path) = self.resolve(uri)?;
        self.retry(|| wait(client.mkdirs(&path, 0o755, true)))
    }

    /// Within one directory. It is no error if this has been done already.
    pub fn rename(&self, from: &str, to: &str) -> Result<(), Trouble> {
        let ((client, old), (_, new)) = (self.resolve(from)?, self.resolve(to)?);
        match self.retry(|| wait(client.rename(&old, &new, false))) {
            Err(_) if self.stat(from)?.is_none() && self.stat(to)?.is_some() => Ok(()),
            renamed => renamed,
        }
    }

    /// With everything beneath it. What is already gone is no error.
    pub fn delete(&self, uri: &str) -> Result<(), Trouble> {
        let (client, path) = self.resolve(uri)?;
        self.retry(|| wait(client.delete(&path, true))).map(drop)
    }

    /// The client of the name service that holds a URI, and the path there.
    fn resolve(&self, uri: &str) -> Result<(Client, String), Trouble> {
        let settings = self.settings.as_ref().map_err(String::clone)?;
        let unknown = |what: &str| {
            let dir = hadoop_site::conf_dir();
            format!("{} has no {what}; set HADOOP_CONF_DIR", dir.display())
        };
        let (mut scheme, mut authority, mut path) = parse(uri)?;
        if authority.is_empty() {
            match settings.get("fs.defaultFS").and_then(|default| parse(default).ok()) {
                Some((own, name, _)) if own == scheme || own == "viewfs" => {
                    (scheme, authority) = (own, name);
                }
                _ if scheme == "viewfs" => {}
                _ => return Err(unknown("fs.defaultFS that names an HDFS").into()),
            }
        }
        let target;
        if scheme == "viewfs" {
            let table = if authority.is_empty() { "default" } else { authority };
            target = hadoop_site::mounted(settings, table, &path)
                .filter(|target| target.starts_with("hdfs://"))
                .ok_or_else(|| unknown(&format!("HDFS mounted there in the table {table}")))?;
            (_, authority, path) = parse(&target)?;
        }
        if let Some(client) = self.clients.borrow().get(authority) {
            return Ok((client.clone(), path));
        }
        let is_service = settings.contains_key(&format!("dfs.ha.namenodes.{authority}"));
        let url = match settings.get(&format!("dfs.namenode.rpc-address.{authority}")) {
            _ if is_service || authority.contains(':') => format!("hdfs://{authority}"),
            Some(address) => format!("hdfs://{address}"),
            None => format!("hdfs://{authority}:{DEFAULT_PORT}"),
        };
        let mut settings = settings.clone();
        // Our own patience takes the place of the library's minutes.
        settings.entry("dfs.client.failover.max.attempts".into()).or_insert_with(|| "3".into());
        let client =
            wait(async { ClientBuilder::new().with_config(settings).with_url(url).build() })?;
        self.clients.borrow_mut().insert(authority.to_owned(), client.clone());
        Ok((client, path))
    }

    fn retry<T>(&self, mut work: impl FnMut() -> Result<T, Trouble>) -> Result<T, Trouble> {
        let mut failing_since = None;
        loop {
            match work() {
                Err(Trouble { transient: true, .. })
                    if failing_since.get_or_insert_with(Instant::now).elapsed() < self.patience =>
                {
                    std::thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }
}

fn wait<T>(call: impl Future<Output = Result<T, HdfsError>>) -> Result<T, Trouble> {
    let runtime = RUNTIME.as_ref().map_err(|error| format!("cannot start a thread: {error}"))?;
    let answer = runtime.block_on(async { tokio::time::timeout(ANSWER_TIMEOUT, call).await });
    Ok(answer.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()))?)
}

fn found(name: &str, status: &FileStatus) -> Found {
    let (directory, size) = (status.isdir, status.length as u64);
    Found { path: name.into(), directory, size, mode: u32::from(status.permission) & 0o777 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_uri_names_the_same_file() {
        for text in ["hdfs:///a/b c", "HDFS:/a//b c/"] {
            assert_eq!(parse(text), Ok(("hdfs".into(), "", "/a/b c".into())));
        }
        assert_eq!(parse("viewfs://all"), Ok(("viewfs".into(), "all", "/".into())));
        for bad in ["hdfs:a", "/local", "hdfs:///a/../b"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}

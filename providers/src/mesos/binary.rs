//! How the mpictl binary reaches a task, and is checked there before it runs.
//!
//! By default a task downloads it from this process by itself. Mesos's fetcher takes one URL, and
//! we cannot know which of this host's addresses an agent can reach.

use std::io;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use mpictl_common::task;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::config::{Config, Source};
use crate::runtime::OpenPort;
use crate::start_failure::{PHRASES, StartFailure};

const SCRIPT: &str = include_str!("start.sh");
const IN_SANDBOX: &str = "./mpictl";
/// Further connections wait in the listener's queue.
const MAX_DOWNLOADS: usize = 128;
const ASKING_TIMEOUT: Duration = Duration::from_secs(5);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(600);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The binary that tasks run, and the server that they download it from. Dropping this closes the
/// server's port.
pub struct Binary {
    source: Source,
    checksum: String,
    /// The server's addresses, each as `HOST/PORT`, which is how bash names them beneath /dev/tcp.
    servers: Vec<String>,
    server: JoinSet<()>,
}

impl Binary {
    /// Works out the checksum, and starts the server on `port`. Only [`Source::Served`] has a port.
    pub async fn prepare(config: &Config, port: Option<OpenPort>) -> io::Result<Self> {
        let mut binary = Self {
            source: config.binary.clone(),
            checksum: config.checksum.clone().unwrap_or_default(),
            servers: Vec::new(),
            server: JoinSet::new(),
        };
        if config.checksum.is_some() || matches!(config.binary, Source::Installed(_)) {
            return Ok(binary);
        }
        let own = task::blocking(|| {
            let bytes = std::fs::read("/proc/self/exe")?;
            io::Result::Ok((hex::encode(digest(&SHA256, &bytes)), Bytes::from(bytes)))
        });
        let (checksum, bytes) = own.await??;
        if let Some(OpenPort { listener, port, address }) = port {
            binary.servers = address.names().map(|host| format!("{host}/{port}")).collect();
            binary.server.spawn(serve(listener, format!("{checksum}\n").into(), bytes));
        }
        Ok(Self { checksum, ..binary })
    }

    /// Builds the `CommandInfo` that runs mpictl with these arguments. No shell interprets them.
    pub(super) fn command(&self, arguments: Vec<String>) -> Value {
        let (path, uris) = match &self.source {
            Source::Served => (IN_SANDBOX, json!([])),
            Source::Installed(path) => (path.as_str(), json!([])),
            // The script makes it executable, once it has been checked.
            Source::Fetched(uri) => {
                (IN_SANDBOX, json!([{ "value": uri, "extract": false, "output_file": "mpictl" }]))
            }
        };
        let failures = PHRASES.map(|(phrase, cause)| format!("{} {phrase}", cause.exit_code()));
        let (servers, failures) = (self.servers.join(" "), failures.join("|"));
        let start = ["sh", "-c", SCRIPT, "start.sh", path, &self.checksum, &servers, &failures];
        let arguments: Vec<String> =
            start.map(str::to_owned).into_iter().chain(arguments).collect();
        json!({ "shell": false, "value": "/bin/sh", "arguments": arguments, "uris": uris })
    }
}

/// Gives the cause and the remedy for an exit code of the script, or of the agent after it.
pub fn explain_exit(code: u8) -> String {
    if let Some(failure) = StartFailure::of_exit_code(code) {
        return failure.explain("mesos.binary");
    }
    let advice = match code {
        91 => {
            "the task could not download mpictl from this host: \
             check coordinator.advertise and coordinator.ports, or set mesos.binary"
        }
        92 => {
            "mesos.binary has the wrong checksum and was not run: \
             make it a copy of this program, or set mesos.binary-sha256"
        }
        126 | 127 => "the mpictl binary is missing there or cannot run: check mesos.binary",
        _ => "see stderr in the task's sandbox",
    };
    advice.to_owned()
}

/// Sends the file to each peer that asks for it by its checksum.
async fn serve(listener: TcpListener, request: Bytes, file: Bytes) {
    let mut downloads = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = downloads.join_next() => {}
            accepted = listener.accept(), if downloads.len() < MAX_DOWNLOADS => match accepted {
                Ok((peer, _)) => drop(downloads.spawn(send(peer, request.clone(), file.clone()))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

async fn send(mut peer: TcpStream, request: Bytes, file: Bytes) -> io::Result<()> {
    let mut asked = vec![0; request.len()];
    timeout(ASKING_TIMEOUT, peer.read_exact(&mut asked)).await??;
    if asked == request {
        timeout(DOWNLOAD_TIMEOUT, peer.write_all(&file)).await??;
    }
    Ok(())
}

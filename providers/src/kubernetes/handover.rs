//! Gives a new pod the mpictl binary and its instructions, through its standard input.
//!
//! So no registry needs an image of mpictl, and no key or token is in any object of the API.
//!
//! 1. Unless the image has mpictl, the sender writes the binary. `start.sh` stores it, and prints a line.
//! 2. The sender writes one line of JSON. mpictl reads it, and prints a line.
//!
//! The input closes when the sender goes, so a pod whose handover broke exits by itself.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use kube::api::AttachedProcess;
use mpictl_common::task;
use mpictl_common::units::Size;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use crate::ProviderError;

/// Where a pod keeps the binary that it was sent.
pub const SENT_BINARY: &str = "/.mpictl/mpictl";
/// The exit code of `start.sh` when only a part of the binary came.
pub const EXIT_CUT_SHORT: i32 = 75;
/// How long a pod waits for each step. `start.sh` has the same limit.
pub const HANDOVER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the sender waits to hear that the instructions have been read. The runtime may miss a line
/// that comes at once, so a silence is no failure.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BINARY: Size = Size(512 << 20);
/// The longest line of instructions. It holds a pod's manifest, which the API limits to less.
const MAX_LINE_BYTES: u64 = 4 << 20;

/// Returns the command of a container that is sent a binary of this size, and runs it as `command`.
pub fn start_command(size: u64, command: &str) -> Vec<String> {
    let is_code = |line: &&str| !line.is_empty() && !line.starts_with('#');
    let script: Vec<_> = include_str!("start.sh").lines().filter(is_code).collect();
    ["sh", "-c", &script.join("\n"), "start.sh", &size.to_string(), SENT_BINARY, command]
        .map(str::to_owned)
        .into()
}

/// Reads the binary that is to be sent.
pub async fn read_binary(path: &Path) -> Result<Bytes, ProviderError> {
    let file = path.to_owned();
    let read = move || {
        let mut bytes = Vec::new();
        std::fs::File::open(file)?.take(MAX_BINARY.0 + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    match task::blocking(read).await.map_err(io::Error::from).flatten() {
        Ok(bytes) if bytes.len() as u64 <= MAX_BINARY.0 => Ok(bytes.into()),
        Ok(_) => Err(ProviderError::usage(format!(
            "{path:?} is larger than {MAX_BINARY}, so it is not mpictl"
        ))),
        Err(error) => Err(ProviderError::usage(format!("cannot read {path:?}: {error}"))),
    }
}

/// Hands over to an attached pod. It reports nothing, since the pod's own end says more about a failure.
pub async fn send(mut pod: AttachedProcess, binary: Option<Bytes>, instructions: &impl Serialize) {
    let (Some(mut input), Some(output)) = (pod.stdin(), pod.stdout()) else { return };
    let mut lines = BufReader::new(output).lines();
    if let Some(binary) = binary {
        // A write to a connection that has closed would wait for ever, and only the output shows that.
        let write = async {
            let _ = input.write_all(&binary).await;
            std::future::pending().await
        };
        let receipt = tokio::select! { line = lines.next_line() => line, never = write => never };
        let Ok(Some(_)) = receipt else { return };
    }
    let mut line = serde_json::to_vec(instructions).unwrap_or_default();
    line.push(b'\n');
    let _ =
        timeout(RECEIPT_TIMEOUT, async { tokio::join!(input.write_all(&line), lines.next_line()) })
            .await;
}

/// Reads this pod's instructions.
pub async fn receive<T: DeserializeOwned>() -> Result<T, ProviderError> {
    let read = || {
        let mut line = String::new();
        io::stdin().lock().take(MAX_LINE_BYTES).read_line(&mut line).map(|_| line)
    };
    let unread =
        |cause: &str| ProviderError::internal(format!("the pod got no instructions: {cause}"));
    let line = timeout(HANDOVER_TIMEOUT, task::blocking(read))
        .await
        .map_err(|_| unread("none came in time"))?;
    let line =
        line.map_err(io::Error::from).flatten().map_err(|error| unread(&error.to_string()))?;
    if !line.ends_with('\n') {
        return Err(unread("their sender has gone"));
    }
    // The parser's error might quote a secret.
    serde_json::from_str(&line).map_err(|_| {
        unread(concat!("they are of another version than its mpictl ", env!("CARGO_PKG_VERSION")))
    })
}

/// Tells the sender that the pod is ready for what follows.
pub fn confirm() {
    use std::io::Write;
    let _ = writeln!(io::stdout(), "started");
}

//! Carries a launcher's call of `mpictl chapel-spawn` back to the `mpictl chapel` that started it.
//!
//! The job runs there, in the process that the user waits for and signals. Beneath the launcher it could
//! not finish: the UDP conduit's exits as soon as the locales have, before their output and files are in.
//!
//! The call travels over an abstract Unix socket, and each end checks that the other is the same user.
//! `chapel-spawn` sends one message and shuts its side down. It gets one byte when the job is over.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;

use clap::Args;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;

use super::gasnet::{Locales, SELF_DESCRIPTION};
use crate::failure::Failure;

/// Holds the socket's name.
const SOCKET_VARIABLE: &str = "MPICTL_CHAPEL";
/// More than Linux lets arguments and variables take. A longer message is refused.
const MAX_CALL_BYTES: u64 = 16 << 20;

/// How `chapel-spawn` was called.
#[derive(Message)]
struct Call {
    #[prost(bytes = "vec", repeated, tag = "1")]
    words: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    names: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "3")]
    values: Vec<Vec<u8>>,
}

#[derive(Args)]
pub struct Spawn {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

impl Spawn {
    /// Sends this call to `mpictl chapel`, and waits for the job's end. It returns 0 however the job ended,
    /// or the launcher would add a report of its own.
    pub async fn execute(self) -> Result<u8, Failure> {
        let Some(name) = std::env::var(SOCKET_VARIABLE).ok().filter(|_| !self.words.is_empty())
        else {
            return Err(Failure::usage(SELF_DESCRIPTION));
        };
        let words = self.words.into_iter().map(OsString::into_vec).collect();
        let (names, values) =
            std::env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec())).unzip();
        let handed_over = async {
            let mut stream = UnixStream::connect(format!("\0{name}")).await?;
            if !is_own_user(&stream) {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            stream.write_all(&Call { words, names, values }.encode_to_vec()).await?;
            stream.shutdown().await?;
            stream.read_u8().await
        };
        handed_over.await.map_err(|error| {
            Failure::launcher(format!(
                "the `mpictl chapel` that started this launcher is gone: {error}"
            ))
        })
    }
}

/// Where `mpictl chapel` waits for its launcher's call.
pub struct Socket(UnixListener);

impl Socket {
    /// Opens a socket, and tells the launcher its name.
    pub fn offer_to(launcher: &mut Command) -> io::Result<Self> {
        let name = format!("mpictl-chapel-{:016x}", getrandom::u64().map_err(io::Error::other)?);
        let listener = UnixListener::bind(format!("\0{name}"))?;
        launcher.env(SOCKET_VARIABLE, name);
        Ok(Self(listener))
    }

    /// Waits for the launcher's call, and returns what it asks for.
    pub async fn receive(self) -> Result<(Locales, Caller), Failure> {
        let mut stream = loop {
            let (stream, _) = self.0.accept().await.map_err(Failure::launcher)?;
            if is_own_user(&stream) {
                break stream;
            }
        };
        let mut bytes = Vec::new();
        (&mut stream)
            .take(MAX_CALL_BYTES)
            .read_to_end(&mut bytes)
            .await
            .map_err(Failure::launcher)?;
        let locales = Call::decode(&*bytes).ok().and_then(|Call { words, names, values }| {
            let [words, names, values] =
                [words, names, values].map(|list| list.into_iter().map(OsString::from_vec));
            Locales::from_call(words.collect(), names.zip(values).collect())
        });
        let locales = locales.ok_or_else(|| {
            Failure::launcher(
                "the program's launcher gave no count and command: name its _real file instead",
            )
        })?;
        Ok((locales, Caller(stream)))
    }
}

/// A `chapel-spawn` that waits for the job's end.
pub struct Caller(UnixStream);

impl Caller {
    /// Lets it exit with 0. It may be gone already, as after Ctrl-C.
    pub async fn dismiss(mut self) {
        let _ = self.0.write_u8(0).await;
    }
}

fn is_own_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

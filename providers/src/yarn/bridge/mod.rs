//! The Java child that makes Hadoop's calls. `Bridge.java` gives the protocol.

mod jar;

use std::collections::VecDeque;
use std::path::Path;
use std::process::Stdio;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mpictl_common::task;
use mpictl_common::temp_dir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::{mpsc, oneshot};

pub use self::jar::{jar_in, sources_key};
use super::Error;
use super::java::Java;

/// These keep the JVM quick to start, and within YARN's check of virtual memory.
const JVM_OPTIONS: [&str; 8] = [
    "-XX:+IgnoreUnrecognizedVMOptions",
    "-Xmx256m",
    "-Xss512k",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-XX:CompressedClassSpaceSize=64m",
    "-XX:ReservedCodeCacheSize=32m",
];

/// One row of an answer, whose fields are taken in order.
#[derive(Debug)]
pub struct Row(VecDeque<Vec<u8>>);

type Request = (String, oneshot::Sender<Result<Vec<Row>, Error>>);

/// A handle on a running bridge. Calls are made one at a time, and dropping a call does not stop
/// it. The JVM ends when the last clone is dropped.
#[derive(Clone)]
pub struct Bridge(mpsc::Sender<Request>);

struct Jvm {
    child: Child,
    stdin: ChildStdin,
    stdout: Lines<BufReader<ChildStdout>>,
    log: Option<tempfile::NamedTempFile>,
}

impl Bridge {
    /// Starts the JVM. Hadoop's log goes to our stderr if `verbose`. Otherwise only its end is
    /// shown, and only if the JVM dies.
    pub fn start(java: &Java, jar: &Path, verbose: bool) -> Result<Self, Error> {
        let failed = |cause| Error::Setup(format!("cannot run {:?}: {cause}", java.program));
        let log = (!verbose)
            .then(|| tempfile::NamedTempFile::new_in(temp_dir::usable()))
            .transpose()
            .map_err(failed)?;
        let stderr = log.as_ref().map_or(Ok(Stdio::inherit()), |log| log.reopen().map(Stdio::from));
        let mut command = Command::new(&java.program);
        command.args(JVM_OPTIONS).args(&java.options).arg("-cp");
        command.arg(format!("{}:{}", jar.display(), java.classpath)).arg("mpictl.Bridge");
        command.env("MALLOC_ARENA_MAX", "2").stdin(Stdio::piped()).stdout(Stdio::piped());
        // It must outlast a Ctrl-C in order to end the application.
        if !verbose {
            command.process_group(0);
        }
        let mut child =
            command.stderr(stderr.map_err(failed)?).kill_on_drop(true).spawn().map_err(failed)?;
        let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).ok_or(Error::Garbled)?;
        let mut jvm = Jvm { child, stdin, stdout: BufReader::new(stdout).lines(), log };
        let (requests, mut queue) = mpsc::channel::<Request>(1);
        task::spawn(async move {
            while let Some((line, reply)) = queue.recv().await {
                let _ = reply.send(jvm.exchange(&line).await);
            }
        });
        Ok(Self(requests))
    }

    /// Makes a call, and returns the rows of its answer.
    pub async fn call(
        &self,
        verb: &str,
        fields: &[&(dyn Field + Sync)],
    ) -> Result<Vec<Row>, Error> {
        let line = fields.iter().fold(verb.to_owned(), |line, field| line + " " + &field.encode());
        let (reply, answer) = oneshot::channel();
        self.0.send((line + "\n", reply)).await.map_err(|_| Error::Garbled)?;
        answer.await.map_err(|_| Error::Garbled)?
    }

    /// Reads a whole file of Hadoop's.
    pub async fn read(&self, uri: &str) -> Result<Vec<u8>, Error> {
        Ok(self
            .call("fs.read", &[&uri])
            .await?
            .into_iter()
            .flat_map(|mut row| row.bytes())
            .collect())
    }

    /// Makes a call whose answer is one row.
    pub async fn ask(&self, verb: &str, fields: &[&(dyn Field + Sync)]) -> Result<Row, Error> {
        self.call(verb, fields).await?.pop().ok_or(Error::Garbled)
    }
}

impl Jvm {
    async fn exchange(&mut self, request: &str) -> Result<Vec<Row>, Error> {
        // A dead JVM shows as the end of its output.
        let _ = self.stdin.write_all(request.as_bytes()).await;
        let mut rows = Vec::new();
        while let Ok(Some(line)) = self.stdout.next_line().await {
            let mut words = line.split(' ');
            let kind = words.next();
            let fields = words.map(|word| BASE64_STANDARD.decode(word)).collect::<Result<_, _>>();
            match (kind, fields.map(Row)) {
                (Some("ok"), _) => return Ok(rows),
                (Some("row"), Ok(row)) => rows.push(row),
                (Some("error"), Ok(mut row)) => {
                    return Err(Error::of_exception(row.text(), &row.text()));
                }
                // The JVM itself may write here, as -Xlog and some agents do.
                _ => {}
            }
        }
        let status =
            self.child.wait().await.map_or_else(|error| error.to_string(), |it| it.to_string());
        let log = self.log.as_ref().and_then(|log| std::fs::read(log).ok()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let last =
            log.lines().rfind(|line| !line.starts_with(char::is_whitespace)).unwrap_or_default();
        Err(Error::BridgeEnded(format!("({status}): {last}")))
    }
}

impl Row {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        self.0.pop_front().unwrap_or_default()
    }

    pub fn text(&mut self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }

    pub fn parse<T: FromStr>(&mut self) -> Result<T, Error> {
        self.text().parse().map_err(|_| Error::Garbled)
    }
}

/// What can be sent as a field.
pub trait Field {
    fn encode(&self) -> String;
}

/// A field that is not text.
pub struct Raw<'a>(pub &'a [u8]);

impl Field for Raw<'_> {
    fn encode(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }
}

impl<T: std::fmt::Display> Field for T {
    fn encode(&self) -> String {
        BASE64_STANDARD.encode(self.to_string())
    }
}

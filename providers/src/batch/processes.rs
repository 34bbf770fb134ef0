//! The launchers as child processes. What they print is kept from the user, except as the cause of
//! an agent's end.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use mpictl_common::ids::NodeName;
use mpictl_common::verdict::EXIT_USAGE;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::agent_command::NO_INPUT_REMEDY;
use super::slurm;
use crate::start_failure::StartFailure;

/// How long launchers have to end by themselves. It is longer than the time that an agent gives a
/// shepherd to leave.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long launchers have to end after each signal.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for the rest of a launcher's output, when something that it started holds the
/// pipe open.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);
/// A longer line is read as several.
const MAX_LINE_BYTES: u64 = 1024;
/// While this many ends are waiting to be taken, launchers' output is not read.
const QUEUE: usize = 64;

/// What qrsh prints when a host refuses a task, and what to do about it.
const TASK_REFUSED: (&str, &str) = (
    "didn't accept task",
    "the parallel environment needs control_slaves TRUE (see `qconf -sp $PE`), and the job needs a \
     slot on that host that no other task is using",
);

/// A host whose agent has ended, and the cause.
type End = (NodeName, String);

/// The running launchers of one job.
pub struct Processes {
    /// The path of mpictl on the hosts.
    binary: String,
    inputs: Vec<ChildStdin>,
    watchers: JoinSet<()>,
    ends: (mpsc::Sender<End>, mpsc::Receiver<End>),
    signal: watch::Sender<Signal>,
}

impl Processes {
    pub fn new(binary: &str) -> Self {
        Self {
            binary: binary.to_owned(),
            inputs: Vec::new(),
            watchers: JoinSet::new(),
            ends: mpsc::channel(QUEUE),
            signal: watch::Sender::new(Signal::SIGTERM),
        }
    }

    /// Starts the launcher of these hosts. Its input stays open until [`Self::stop`].
    pub async fn start(
        &mut self,
        hosts: Vec<NodeName>,
        mut command: Command,
        input: &str,
    ) -> io::Result<()> {
        let (output, writer) = io::pipe()?;
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        // A process group of its own keeps the terminal's signals away: `run` forwards those itself.
        command.process_group(0).env_remove("MPICTL_TOKEN").stdin(Stdio::piped());
        let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let program = std::path::Path::new(command.as_std().get_program());
        let watcher = Watcher {
            program: program.file_name().unwrap_or_default().display().to_string(),
            hosts,
            ends: self.ends.0.clone(),
            binary: self.binary.clone(),
            last_line: String::new(),
            start_failure: None,
            sends_token: !input.is_empty(),
        };
        let stdin = child.stdin.take();
        self.watchers.spawn(watcher.watch(child, output, self.signal.subscribe()));
        if let Some(mut stdin) = stdin {
            // A launcher that is already dead is reported by `next_end`, with its cause.
            let _ = stdin.write_all(input.as_bytes()).await;
            self.inputs.push(stdin);
        }
        Ok(())
    }

    /// Waits for the next host whose agent has ended. A host may come twice. It is safe to cancel.
    pub async fn next_end(&mut self) -> End {
        match self.ends.1.recv().await {
            Some(end) => end,
            None => std::future::pending().await,
        }
    }

    /// Closes the launchers' inputs, and then sends them SIGTERM and SIGKILL. If `wait_first`, they
    /// get time to end by themselves before the signals.
    pub async fn stop(mut self, wait_first: bool) {
        self.inputs.clear();
        self.ends.1.close();
        if wait_first {
            self.await_all(STOP_TIMEOUT).await;
        }
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            self.signal.send_replace(signal);
            self.await_all(SIGNAL_TIMEOUT).await;
        }
    }

    async fn await_all(&mut self, limit: Duration) {
        let _ = timeout(limit, async { while self.watchers.join_next().await.is_some() {} }).await;
    }
}

/// Reads one launcher's output, and reports the end of its hosts' agents.
struct Watcher {
    program: String,
    hosts: Vec<NodeName>,
    ends: mpsc::Sender<End>,
    binary: String,
    last_line: String,
    /// The first line that showed that the binary cannot start, with its cause.
    start_failure: Option<(String, StartFailure)>,
    /// Whether the agent is to read its token from the launcher's input.
    sends_token: bool,
}

impl Watcher {
    async fn watch(
        mut self,
        mut child: Child,
        output: pipe::Receiver,
        mut signal: watch::Receiver<Signal>,
    ) {
        let status = {
            let mut reading = std::pin::pin!(self.read(output));
            let mut all_read = false;
            let status = loop {
                tokio::select! {
                    () = &mut reading, if !all_read => all_read = true,
                    status = child.wait() => break status,
                    Ok(()) = signal.changed() => if let Some(pid) = child.id() {
                        let _ = killpg(Pid::from_raw(pid as i32), *signal.borrow());
                    },
                }
            };
            if !all_read {
                let _ = timeout(LAST_OUTPUT_TIMEOUT, reading).await;
            }
            status
        };
        let exited = status.as_ref().is_ok_and(|status| status.code().is_some());
        // An agent that gets no token exits with this code, and the launcher may not relay its words.
        let is_usage = status.as_ref().is_ok_and(|it| it.code() == Some(EXIT_USAGE.into()));
        if is_usage && self.sends_token && self.last_line.is_empty() {
            self.last_line = format!("no token may have reached the agent; {NO_INPUT_REMEDY}");
        }
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        self.report(&self.hosts, format!("{} ended ({status})", self.program), exited).await;
    }

    async fn read(&mut self, output: pipe::Receiver) {
        let (mut output, mut bytes) = (BufReader::new(output), Vec::new());
        // srun may say that a task has ended before it passes on the task's last words.
        let (mut ended, mut due) = (Vec::<(Vec<NodeName>, String)>::new(), Instant::now());
        loop {
            let mut limited =
                (&mut output).take(MAX_LINE_BYTES.saturating_sub(bytes.len() as u64).max(1));
            let read = tokio::select! {
                read = limited.read_until(b'\n', &mut bytes) => Some(matches!(read, Ok(1..))),
                () = sleep_until(due), if !ended.is_empty() => None,
            };
            if read == Some(true) {
                let line = String::from_utf8_lossy(&bytes).trim().replace(char::is_control, " ");
                bytes.clear();
                if let Some(failure) = StartFailure::find(&line, &self.binary) {
                    self.start_failure.get_or_insert((line.clone(), failure));
                }
                let is_remark = line.starts_with("srun: ")
                    && !line.contains("error")
                    && !line.contains("fatal");
                match slurm::ended_tasks(&line) {
                    Some((hosts, how)) => {
                        if ended.is_empty() {
                            due = Instant::now() + LAST_OUTPUT_TIMEOUT / 2;
                        }
                        ended.push((hosts, how.to_owned()));
                    }
                    None if line.is_empty() || is_remark => {}
                    None => self.last_line = line.trim_start_matches("mpictl: ").to_owned(),
                }
                continue;
            }
            for (hosts, how) in ended.drain(..) {
                let cause = format!("its agent ended (srun: {how})");
                self.report(&hosts, cause, how.starts_with("Exited")).await;
            }
            if read.is_some() {
                return;
            }
        }
    }

    /// Reports that these hosts' agents have ended. The last line of output is added only after an
    /// exit, since that of a killed process says nothing of why.
    async fn report(&self, hosts: &[NodeName], mut cause: String, exited: bool) {
        if let Some((line, failure)) = &self.start_failure {
            cause = format!("{cause}: {line}; {}", failure.explain("batch.binary"));
        } else if exited && !self.last_line.is_empty() {
            cause = format!("{cause}: {}", self.last_line);
            if self.last_line.contains(TASK_REFUSED.0) {
                cause = format!("{cause}; {}", TASK_REFUSED.1);
            }
        }
        for host in hosts {
            let _ = self.ends.send((host.clone(), cause.clone())).await;
        }
    }
}

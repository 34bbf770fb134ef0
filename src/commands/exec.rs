//! Implements `mpictl exec`, which runs a command beside a rank, or once on each of a job's nodes.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use mpictl_common::ids::{JobId, ProcessId};
use mpictl_common::states::State;
use mpictl_common::verdict::EXIT_LAUNCHER;
use mpictl_proto::v1::{CommandEnd, JobState, RankState, StartCommand, WatchRequest};
use nix::sys::signal::Signal::{self, *};
use tokio::time::{Instant, timeout};
use tonic::Status;

use crate::client::{Client, answer, explain_newer_call};
use crate::console::prefixed;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::signals::Signals;
use crate::streams::CommandStreams;
use crate::streams::terminal::{self, RawPermit};

const SIGNALS: [Signal; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
/// How long a job that is starting is waited for. After that, the rank that is meant may be running anyway.
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// A second SIGINT within this time hangs the command up. Slower ones are all passed on, as a debugger needs.
const SECOND_INTERRUPT_WINDOW: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Exec {
    /// The job's id
    job: String,
    /// The rank to run beside, or WORLD.RANK in a spawned world
    #[arg(long, value_name = "R", default_value = "0")]
    rank: ProcessId,
    /// Run once on each node, beside its first running rank, and label the output
    #[arg(long, conflicts_with = "rank")]
    all: bool,
    /// The program and its arguments, in which {pid} becomes the rank's pid
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// How `exec` ends: its exit code, and its last lines for stderr.
type Ending = (u8, Vec<String>);

impl Exec {
    /// Runs the command, and returns its exit code. If mpictl refuses, the code is 125, since programs use 1.
    pub async fn execute(self, profiles: &Profiles) -> Result<u8, Failure> {
        self.carry_out(profiles).await.map_err(Failure::apart_from_programs)
    }

    async fn carry_out(self, profiles: &Profiles) -> Result<u8, Failure> {
        let (client, job) = Client::of_job(&self.job, profiles).await?;
        // Any error comes again, from the calls that follow.
        let _ = timeout(START_TIMEOUT, await_start(&client, job)).await;
        let targets = match self.all {
            true => first_ranks(&client, job).await?,
            false => vec![(String::new(), self.rank)],
        };
        let has_terminal = !self.all && terminal::is_interactive();
        let term = std::env::var_os("TERM").filter(|_| has_terminal).unwrap_or_default();
        let start = StartCommand {
            job: job.to_string(),
            process: None,
            argv: self.command.into_iter().map(|word| word.into_vec().into()).collect(),
            terminal: has_terminal.then(terminal::size),
            term: term.into_vec().into(),
        };
        let (mut signals, streams) = (Signals::listen(&SIGNALS)?, CommandStreams::new(self.all));
        let permit = RawPermit::new();
        permit.allow(has_terminal);
        let (code, messages) = tokio::select! {
            ending = run_all(&client, &streams, &start, &targets) => ending,
            signal = pass_signals_on(&mut signals, &streams) => return Ok(exit_code_of(signal)),
            error = streams.reader_closed() => return unwritten(&error),
        };
        let lines = messages.iter().map(|it| prefixed(it)).reduce(|a, b| a + "\n" + &b);
        // A message needs the terminal as it was. Without one, the command's last output still needs it raw.
        permit.allow(has_terminal && lines.is_none());
        tokio::select! {
            written = streams.finish(lines) => written.map_or_else(|it| unwritten(&it), |()| Ok(code)),
            signal = signals.next_of(|it| !matches!(it, SIGUSR1 | SIGUSR2)) => Ok(exit_code_of(signal)),
        }
    }
}

/// Waits while the job is starting.
async fn await_start(client: &Client, job: JobId) -> Result<(), Status> {
    let mut statuses = answer(client.jobs().watch(WatchRequest { job: job.to_string() })).await?;
    while statuses.message().await?.is_some_and(|it| it.state == i32::from(JobState::Starting)) {}
    Ok(())
}

/// Lists each node that has a running rank, with the first such rank.
async fn first_ranks(client: &Client, job: JobId) -> Result<Vec<(String, ProcessId)>, Failure> {
    let is_running = |state: RankState| state != RankState::NotStarted && !state.is_final();
    let shares = client.get(job).await?.shares.into_iter();
    let found: Vec<_> = shares
        .filter_map(|share| {
            let rank = share.ranks.iter().find(|rank| is_running(rank.state()))?;
            Some((share.node, rank.process.into()))
        })
        .collect();
    // The coordinator then says why there is none, or that the job is another user's.
    Ok(if found.is_empty() { vec![(String::new(), ProcessId::default())] } else { found })
}

/// Runs the command beside each of these ranks at once. The first of them that fails decides the exit code.
async fn run_all(
    client: &Client,
    streams: &CommandStreams,
    start: &StartCommand,
    targets: &[(String, ProcessId)],
) -> Ending {
    let run = async |(node, process): &(String, ProcessId)| {
        let start = StartCommand { process: Some((*process).into()), ..start.clone() };
        let Failure { code, message } = match streams.run(client, start, node).await {
            Ok(CommandEnd { exit_code, message }) => {
                Failure { code: exit_code.try_into().unwrap_or(EXIT_LAUNCHER), message }
            }
            Err(status) => explain_newer_call(&client.route, &status, "exec").apart_from_programs(),
        };
        let message = match (node.is_empty(), message.is_empty()) {
            (true, _) => message,
            (false, false) => format!("node {node}: {message}"),
            (false, true) if code == 0 => message,
            (false, true) => format!("node {node}: the command exited with code {code}"),
        };
        (code, message)
    };
    let ends: Vec<_> = targets.iter().map(run).collect::<FuturesOrdered<_>>().collect().await;
    let code = ends.iter().map(|(code, _)| *code).find(|code| *code != 0).unwrap_or(0);
    (code, ends.into_iter().map(|(_, message)| message).filter(|it| !it.is_empty()).collect())
}

/// Sends our signals to the commands, until one comes that ends `exec` itself.
async fn pass_signals_on(signals: &mut Signals, streams: &CommandStreams) -> Signal {
    let mut interrupted_at = None::<Instant>;
    loop {
        let signal = signals.next().await;
        let last = (signal == SIGINT).then(|| interrupted_at.replace(Instant::now())).flatten();
        if matches!(signal, SIGTERM | SIGHUP)
            || last.is_some_and(|at| at.elapsed() < SECOND_INTERRUPT_WINDOW)
        {
            return signal;
        }
        streams.signal(signal as i32);
    }
}

fn exit_code_of(signal: Signal) -> u8 {
    128 + signal as u8
}

/// Ends quietly if the reader has closed, as in `| head`, and otherwise with the error.
fn unwritten(error: &io::Error) -> Result<u8, Failure> {
    match error.kind() {
        ErrorKind::BrokenPipe => Ok(exit_code_of(SIGPIPE)),
        _ => Err(Failure::launcher(format!("cannot write the command's output: {error}"))),
    }
}

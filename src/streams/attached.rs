//! Carries the standard streams of an attached `run`.
//!
//! A task keeps the `Terminal` call of the `Streams` service open until the job is over, and dials
//! again whenever it breaks. The caller decides how long a lost coordinator is worth waiting for.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use futures_util::TryFutureExt;
use mpictl_common::ids::JobId;
use mpictl_common::output;
use mpictl_common::task;
use mpictl_common::transport::{Route, Transport};
use mpictl_proto::v1::{self as pb, from_terminal, to_terminal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Response, Status};

use super::connection::StreamsConnection;
use super::input::InputMode;
use super::logs::print_response;
use super::merge::Chunk;
use super::offsets::Offsets;
use super::pattern::{Origin, Style};
use super::printer::Printer;
use super::{Descriptor, input};
use crate::client::{answer, is_broken};

/// How long in all [`AttachedStreams::finish`] waits for output that is still on its way.
const FINISH_TIMEOUT: Duration = Duration::from_secs(1);

/// Says how the streams of a job are handled.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub style: Style,
    /// Whether to read standard input when a rank asks for it. Otherwise the rank's input is empty.
    pub stdin: bool,
    /// How many ranks to make room for. More may come.
    pub ranks: u32,
    /// Our number as the job's client.
    pub client: u32,
    pub input_mode: InputMode,
    /// What to print of the output that came before this client.
    pub replay: Option<Replay>,
}

/// The stored output that `attach` prints first.
#[derive(Debug, Clone, Copy)]
pub struct Replay {
    /// Start this many lines before the end of each stream.
    pub tail_lines: Option<u64>,
    /// The job has ended, so nothing follows.
    pub is_all: bool,
}

/// Prints a job's output and sends it this process's input, in the background.
pub struct AttachedStreams {
    printer: Printer,
    finishing: watch::Sender<bool>,
    reconnect_requests: watch::Sender<()>,
    input_failure: watch::Receiver<Option<String>>,
    /// The job's own call, and one for each live member if it is an array. Each yields its job if the
    /// coordinator does not know that.
    calls: JoinSet<Option<JobId>>,
    /// The members that have had a call, by index.
    members: HashMap<u32, JobId>,
    /// The job's call before it began, which those of members are copies of.
    model: CallTask,
}

impl AttachedStreams {
    /// Starts to carry the job's streams. It uses `first` until that breaks, and then dials
    /// `route`.
    pub fn start(route: Route, first: Transport, job: JobId, options: Options) -> Self {
        let stdin = options.stdin.then(|| Box::new(io::stdin()) as Descriptor);
        let printer = Printer::standard(options.style.clone());
        Self::start_on(StreamsConnection::new(route, first), job, &options, printer, stdin)
    }

    /// Does the work of [`Self::start`] with any printer and input, so that tests can use pipes.
    pub(super) fn start_on(
        connection: StreamsConnection,
        job: JobId,
        options: &Options,
        printer: Printer,
        stdin: Option<Descriptor>,
    ) -> Self {
        // The input task is always ready for a request, so a queue of one is enough.
        let (input, requests) = mpsc::channel(1);
        let (report, input_failure) = watch::channel(None);
        let mode = options.input_mode;
        task::spawn(async move {
            report.send_replace(
                input::feed(stdin, mode, requests).await.err().map(|it| it.to_string()),
            );
        });
        let finishing = watch::Sender::new(false);
        let reconnect_requests = watch::Sender::new(());
        let model = CallTask {
            job,
            connection,
            client: options.client,
            replay: options.replay,
            offsets: Offsets::default(),
            printer: printer.clone(),
            input,
            finishing: finishing.subscribe(),
            reconnect_requests: reconnect_requests.subscribe(),
            finish_time_left: FINISH_TIMEOUT,
        };
        let mut calls = JoinSet::new();
        let offsets = Offsets::for_ranks(options.ranks);
        calls.spawn(model.copy(job, model.connection.with_transport(None), offsets).run());
        let members = HashMap::new();
        Self { printer, finishing, reconnect_requests, input_failure, calls, members, model }
    }

    /// Takes the output of these members of the array too, on `transport` at first. Each call ends with its
    /// member.
    pub fn follow_members(&mut self, live: &[u32], transport: &Transport) {
        let mut called = std::mem::take(&mut self.members);
        // A coordinator that has restarted may have yet to make a member again.
        while let Some(ended) = self.calls.try_join_next() {
            ended.into_iter().flatten().for_each(|unknown| called.retain(|_, job| *job != unknown));
        }
        for &index in live {
            let job = called.remove(&index).unwrap_or_else(|| {
                let connection = self.model.connection.with_transport(Some(transport.clone()));
                let job = self.model.job.member(index);
                self.calls
                    .spawn(self.model.copy(job, connection, Offsets::for_member(index)).run());
                job
            });
            self.members.insert(index, job);
        }
        // All that later members write is new, so none of it is left out.
        self.model.replay.iter_mut().for_each(|replay| replay.tail_lines = None);
    }

    /// Drops the connection and dials a new one. Call it when heartbeats go unanswered: this call
    /// has none of its own, and TCP is slow to notice that a silent link works again.
    pub fn dial_again(&self) {
        self.reconnect_requests.send_replace(());
    }

    /// Waits until a write to stdout or stderr has failed, with EPIPE or another error. From then
    /// on, output for that descriptor is discarded, and still acknowledged.
    pub async fn reader_closed(&self) -> io::Error {
        self.printer.failed().await
    }

    /// Waits until standard input cannot be read, and returns the cause.
    pub async fn input_failed(&self) -> String {
        let mut failure = self.input_failure.clone();
        let cause = failure.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        match cause {
            Some(cause) => cause,
            None => std::future::pending().await,
        }
    }

    /// Puts `line` and a newline on stderr, between the ranks' lines.
    pub fn notice(&self, line: String) {
        self.printer.notice(line);
    }

    /// Replaces or removes the line of progress. Use it only if stderr is a terminal.
    pub fn live(&self, line: Option<String>) {
        self.printer.live(line);
    }

    /// Stops waiting for stalled readers: from now on, one that has stalled gets no more.
    pub fn abandon_if_stalled(&self) {
        self.printer.abandon_if_stalled();
    }

    /// Writes all that is left, and then `final_message` on a line of its own on stderr. Returns
    /// the error of [`Self::reader_closed`], which may have happened only now.
    pub async fn finish(self, final_message: Option<String>) -> io::Result<()> {
        self.finishing.send_replace(true);
        drop(self.model);
        self.calls.join_all().await;
        self.printer.finish(final_message).await
    }
}

/// The task that keeps the `Terminal` call open.
struct CallTask {
    job: JobId,
    connection: StreamsConnection,
    client: u32,
    /// It is `None` once the stored output has been printed.
    replay: Option<Replay>,
    offsets: Offsets,
    printer: Printer,
    input: mpsc::Sender<input::Request>,
    finishing: watch::Receiver<bool>,
    reconnect_requests: watch::Receiver<()>,
    finish_time_left: Duration,
}

impl CallTask {
    /// Makes the like of this call for a job.
    fn copy(&self, job: JobId, connection: StreamsConnection, offsets: Offsets) -> Self {
        let mut reconnect_requests = self.reconnect_requests.clone();
        reconnect_requests.mark_unchanged();
        let (printer, input, finishing) =
            (self.printer.clone(), self.input.clone(), self.finishing.clone());
        Self { job, connection, offsets, printer, input, finishing, reconnect_requests, ..*self }
    }

    /// Returns the job if the coordinator does not know it, or no longer has us as its client.
    async fn run(mut self) -> Option<JobId> {
        let cause = loop {
            match self.call().await {
                Ok(()) => return None,
                Err(status) if status.code() == Code::NotFound => return Some(self.job),
                Err(status) if !is_broken(&status) => break status.message().to_owned(),
                Err(_) => {}
            }
            let dial = async {
                loop {
                    match self.connection.reconnect().await {
                        Err(error) if error.may_pass() => {}
                        result => return result,
                    }
                }
            };
            tokio::select! {
                biased;
                _ = self.finishing.wait_for(|finishing| *finishing) => match self.replay {
                    Some(_) => break "the connection broke; `mpictl logs` shows all of it".to_owned(),
                    None => return None,
                },
                dialled = dial => if let Err(refusal) = dialled {
                    break refusal.to_string();
                },
            }
            self.reconnect_requests.mark_unchanged();
        };
        self.printer.notice(format!("mpictl: cannot receive the job's output: {cause}"));
        None
    }

    /// Makes the call once, and relays output and requests for input until it ends.
    async fn call(&mut self) -> Result<(), Status> {
        if let Some(replay) = self.replay {
            self.print_stored(replay.tail_lines).await?;
            if replay.is_all {
                return Ok(());
            }
            self.replay = None;
        }
        // This queue is bounded by the shares' windows of output and by the window of input.
        let (answers, outbound) = mpsc::unbounded_channel();
        let job = self.job.to_string();
        let _ = answers.send(match self.client {
            0 => from_terminal::Message::Open(job),
            client => from_terminal::Message::OpenAs(pb::OpenAsClient { job, client }),
        });
        let outbound = UnboundedReceiverStream::new(outbound)
            .map(|message| pb::FromTerminal { message: Some(message) });
        let mut client = self.connection.client();
        let Some(response) = self.wait_for_coordinator(client.terminal(outbound)).await? else {
            return Ok(());
        };
        let mut inbound = response.into_inner();
        self.connection.reset_backoff();
        while let Some(Some(message)) = self.wait_for_coordinator(inbound.message()).await? {
            match message.message {
                Some(to_terminal::Message::Output(pb::Output { id, pieces, node })) => {
                    let id = id.unwrap_or_default();
                    let origin = Origin { share: id.share, node: node.into(), received: None };
                    let pieces: Result<Vec<_>, _> =
                        pieces.into_iter().map(output::unpack).collect();
                    let pieces = pieces.map_err(|error| Status::data_loss(error.to_string()))?;
                    let chunks = pieces
                        .into_iter()
                        .filter_map(|piece| self.offsets.admit(id.attempt, piece))
                        .map(|chunk| Chunk { origin: origin.clone(), ..chunk });
                    let answers = answers.clone();
                    let answer = move || drop(answers.send(from_terminal::Message::Delivered(id)));
                    self.printer.print(chunks.collect(), answer).await;
                }
                Some(to_terminal::Message::InputWanted(wanted)) => {
                    let _ = self.input.send((wanted, answers.clone())).await;
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Prints the stored output. Later output waits for this client, so none falls between the two, and the
    /// offsets drop what comes twice.
    async fn print_stored(&mut self, tail_lines: Option<u64>) -> Result<(), Status> {
        let (job, resume) = (self.job.to_string(), self.offsets.positions());
        let request = pb::LogsRequest { job, tail_lines, resume, ..Default::default() };
        let mut responses = match answer(self.connection.client().logs(request)).await {
            // An array has no output of its own.
            Err(status) if status.code() == Code::FailedPrecondition => return Ok(()),
            responses => responses?,
        };
        while let Some(response) = answer(responses.message().map_ok(Response::new)).await? {
            print_response(response, &mut self.offsets, &self.printer).await;
        }
        Ok(())
    }

    /// Awaits `future`, and fails if [`AttachedStreams::dial_again`] is called meanwhile. There is
    /// no time limit until the streams are finishing. Then it returns `None` once
    /// [`FINISH_TIMEOUT`] is used up.
    async fn wait_for_coordinator<T>(
        &mut self,
        future: impl Future<Output = Result<T, Status>>,
    ) -> Result<Option<T>, Status> {
        tokio::pin!(future);
        tokio::select! {
            biased;
            _ = self.finishing.wait_for(|finishing| *finishing) => {}
            output = &mut future => return output.map(Some),
            Ok(()) = self.reconnect_requests.changed() => return Err(Status::unavailable("the link is silent")),
        }
        let started = Instant::now();
        let output = tokio::time::timeout(self.finish_time_left, future).await.ok();
        self.finish_time_left = self.finish_time_left.saturating_sub(started.elapsed());
        output.transpose()
    }
}

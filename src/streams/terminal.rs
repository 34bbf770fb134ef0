//! The standard streams of an attached `run`. A task keeps the `Terminal` call open until the job
//! is over; whether a lost coordinator is worth waiting for is the caller's decision.

use std::io;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::output;
use mpictl_common::transport::{DialError, Route, Transport};
use mpictl_proto::v1::{self as pb, from_terminal, to_terminal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status};

use super::offsets::Offsets;
use super::pattern::{Origin, Style};
use super::printer::Printer;
use super::redial::Redial;
use super::weave::Chunk;
use super::{Descriptor, input};
use crate::client::is_broken;

/// How long in all [`Terminal::finish`] waits for output that is still on its way.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Options {
    pub style: Style,
    /// Read standard input when a rank wants it. Otherwise the rank reads an empty input.
    pub stdin: bool,
    /// How many ranks to make room for. More may come.
    pub ranks: u32,
}

pub struct Terminal {
    printer: Printer,
    finishing: watch::Sender<bool>,
    cuts: watch::Sender<()>,
    link: JoinHandle<()>,
}

impl Terminal {
    /// Uses `first` until it breaks, and then `route`.
    pub fn start(route: Route, first: Transport, job: JobId, options: Options) -> Self {
        let stdin = options.stdin.then(|| Box::new(io::stdin()) as Descriptor);
        let printer = Printer::standard(options.style);
        Self::start_on(Redial::new(route, first), job, options.ranks, printer, stdin)
    }

    pub(super) fn start_on(
        redial: Redial,
        job: JobId,
        ranks: u32,
        printer: Printer,
        stdin: Option<Descriptor>,
    ) -> Self {
        // The feeder never waits for anything else, so one place is enough.
        let (input, requests) = mpsc::channel(1);
        tokio::spawn(input::feed(stdin, requests));
        let finishing = watch::Sender::new(false);
        let cuts = watch::Sender::new(());
        let link = Link {
            job,
            redial,
            offsets: Offsets::for_ranks(ranks),
            printer: printer.clone(),
            input,
            finishing: finishing.subscribe(),
            cuts: cuts.subscribe(),
            linger: LINGER,
        };
        Self { printer, finishing, cuts, link: tokio::spawn(link.run()) }
    }

    /// The call has no heartbeat of its own, and TCP is slow to notice that a silence has ended.
    pub fn dial_again(&self) {
        self.cuts.send_replace(());
    }

    /// Resolves once stdout or stderr has given EPIPE or another error. Output for that descriptor
    /// is discarded from then on, and still acknowledged.
    pub async fn reader_closed(&self) -> io::Error {
        self.printer.failed().await
    }

    /// Puts `line` and a newline on stderr, between the ranks' lines.
    pub fn notice(&self, line: String) {
        self.printer.notice(line);
    }

    /// For a stderr that is a terminal: replaces or removes the line of progress.
    pub fn live(&self, line: Option<String>) {
        self.printer.live(line);
    }

    /// From now on, a reader that takes nothing for 2 s gets nothing more.
    pub fn abandon_if_stalled(&self) {
        self.printer.abandon_if_stalled();
    }

    /// Writes all that is left, and then `last_words` on a line of their own on stderr. Gives the
    /// error of [`Self::reader_closed`], which may have come only now.
    pub async fn finish(self, last_words: Option<String>) -> io::Result<()> {
        self.finishing.send_replace(true);
        let _ = self.link.await;
        self.printer.finish(last_words).await
    }
}

struct Link {
    job: JobId,
    redial: Redial,
    offsets: Offsets,
    printer: Printer,
    input: mpsc::Sender<input::Request>,
    finishing: watch::Receiver<bool>,
    cuts: watch::Receiver<()>,
    linger: Duration,
}

impl Link {
    async fn run(mut self) {
        let cause = loop {
            match self.call().await {
                Ok(()) => return,
                Err(status) if status.code() == Code::NotFound => return,
                Err(status) if !is_broken(&status) => break status.message().to_owned(),
                Err(_) => {}
            }
            let dial = async {
                loop {
                    match self.redial.again().await {
                        Err(DialError::Unreachable { .. }) => {}
                        settled => return settled,
                    }
                }
            };
            tokio::select! {
                biased;
                _ = self.finishing.wait_for(|finishing| *finishing) => return,
                dialled = dial => if let Err(refusal) = dialled {
                    break refusal.to_string();
                },
            }
            self.cuts.mark_unchanged();
        };
        self.printer.notice(format!("mpictl: cannot receive the job's output: {cause}"));
    }

    async fn call(&mut self) -> Result<(), Status> {
        // Bounded by the shares' windows of output and by the window of input.
        let (answers, outbound) = mpsc::unbounded_channel();
        let _ = answers.send(from_terminal::Message::Open(self.job.to_string()));
        let outbound = UnboundedReceiverStream::new(outbound)
            .map(|message| pb::FromTerminal { message: Some(message) });
        let mut client = self.redial.client();
        let Some(response) = self.patiently(client.terminal(outbound)).await? else {
            return Ok(());
        };
        let mut inbound = response.into_inner();
        self.redial.worked();
        while let Some(Some(message)) = self.patiently(inbound.message()).await? {
            match message.message {
                Some(to_terminal::Message::Output(pb::Output { id, pieces, node })) => {
                    let id = id.unwrap_or_default();
                    let origin = Origin { share: id.share, node: node.into(), received: None };
                    let pieces: Result<Vec<_>, _> =
                        pieces.into_iter().map(output::unpack).collect();
                    let pieces = pieces.map_err(|error| Status::data_loss(error.to_string()))?;
                    let chunks = pieces.into_iter().map(|one| Chunk {
                        origin: origin.clone(),
                        ..self.offsets.admit(id.attempt, one)
                    });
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

    /// Waits for the coordinator: without limit, until the terminal is finishing or cut off.
    async fn patiently<T>(
        &mut self,
        future: impl Future<Output = Result<T, Status>>,
    ) -> Result<Option<T>, Status> {
        tokio::pin!(future);
        tokio::select! {
            biased;
            _ = self.finishing.wait_for(|finishing| *finishing) => {}
            output = &mut future => return output.map(Some),
            Ok(()) = self.cuts.changed() => return Err(Status::unavailable("the link is silent")),
        }
        let started = Instant::now();
        let output = tokio::time::timeout(self.linger, future).await.ok();
        self.linger = self.linger.saturating_sub(started.elapsed());
        output.transpose()
    }
}

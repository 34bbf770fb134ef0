//! Carries the standard streams of `mpictl exec`, for one command or for one on each node.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use mpictl_proto::v1::exec_client::ExecClient;
use mpictl_proto::v1::{self as pb, StreamKind, from_command, from_terminal, to_command};
use tokio::sync::{broadcast, mpsc};
use tokio_stream::wrappers::{BroadcastStream, UnboundedReceiverStream};
use tonic::Status;

use super::Descriptor;
use super::input::{self, InputMode};
use super::merge::{Chunk, RankStream, Source};
use super::pattern::{Field, Origin, Pattern, Style};
use super::printer::Printer;
use crate::client::{Client, answer};

/// The most signals that wait for a command to start. Past this, the oldest is dropped.
const MAX_SIGNALS: usize = 16;

/// The printer that all commands share, and the way to signal them.
pub struct CommandStreams {
    printer: Printer,
    signals: broadcast::Sender<i32>,
    /// There is one command for each node. They get no input, and their lines start with the node's name.
    on_each_node: bool,
}

impl CommandStreams {
    pub fn new(on_each_node: bool) -> Self {
        let label =
            on_each_node.then(|| Pattern::default().text("[").field(Field::Node).text("] "));
        let printer = Printer::standard(Style { label, ..Style::default() });
        Self { printer, signals: broadcast::Sender::new(MAX_SIGNALS), on_each_node }
    }

    /// Runs one command to its end. `node` labels its lines. Dropping the future hangs the command up.
    pub async fn run(
        &self,
        client: &Client,
        start: pb::StartCommand,
        node: &str,
    ) -> Result<pb::CommandEnd, Status> {
        let (process, node) = (start.process.into(), Arc::<str>::from(node));
        let chunk = |kind, data, closed| {
            let source = Source::Rank(RankStream { member: None, attempt: 0, process, kind });
            let origin = Origin { node: Arc::clone(&node), ..Origin::default() };
            Chunk { origin, ..Chunk::new(source, data, closed) }
        };
        let mode = InputMode { feeds_terminal: start.terminal.is_some(), outlives_hang_up: false };
        let stdin = (!self.on_each_node).then(|| Box::new(io::stdin()) as Descriptor);
        // The feeder is always ready for a request, and its window bounds the queue of input.
        let ((requests, requested), (typed, inputs)) =
            (mpsc::channel(1), mpsc::unbounded_channel());
        let mut feeder = std::pin::pin!(input::feed(stdin, mode, requested));
        let (started, has_started) = tokio::sync::watch::channel(false);
        let outbound = self.outbound(start, inputs, has_started);
        let relay = async {
            let mut inbound =
                answer(ExecClient::new(client.transport.clone()).run(outbound)).await?;
            while let Some(pb::FromCommand { message }) = inbound.message().await? {
                let (kind, data) = match message {
                    Some(from_command::Message::Stdout(data)) => (StreamKind::Stdout, data),
                    Some(from_command::Message::Stderr(data)) => (StreamKind::Stderr, data),
                    Some(from_command::Message::InputWanted(wanted)) => {
                        started.send_replace(true);
                        let _ = requests.send((wanted, typed.clone())).await;
                        continue;
                    }
                    Some(from_command::Message::End(end)) => return Ok(end),
                    Some(from_command::Message::Ticket(_)) | None => continue,
                };
                self.printer.print(vec![chunk(kind, data, false)], || ()).await;
            }
            Err(Status::unavailable("it closed the stream before the command ended"))
        };
        let end = tokio::select! {
            end = relay => end,
            Err(error) = &mut feeder => Err(Status::failed_precondition(format!(
                "cannot read standard input: {error}; redirect it from /dev/null"
            ))),
        };
        let closings =
            [StreamKind::Stdout, StreamKind::Stderr].map(|it| chunk(it, Bytes::new(), true));
        self.printer.print(closings.into(), || ()).await;
        end
    }

    /// Makes a command's messages: `start`, and once it has started, its input and signals.
    fn outbound(
        &self,
        start: pb::StartCommand,
        inputs: mpsc::UnboundedReceiver<from_terminal::Message>,
        mut has_started: tokio::sync::watch::Receiver<bool>,
    ) -> BoxStream<'static, pb::ToCommand> {
        let inputs = tokio_stream::StreamExt::filter_map(
            UnboundedReceiverStream::new(inputs),
            |it| match it {
                from_terminal::Message::Input(input) => Some(to_command::Message::Input(input)),
                _ => None,
            },
        );
        let signals = BroadcastStream::new(self.signals.subscribe());
        let signals = tokio_stream::StreamExt::filter_map(signals, |it| {
            it.ok().map(to_command::Message::Signal)
        });
        let later = stream::once(async move {
            let _ = has_started.wait_for(|has_started| *has_started).await;
            stream::select(inputs, signals)
        });
        let all = stream::iter([to_command::Message::Start(start)]).chain(later.flatten());
        all.map(|message| pb::ToCommand { message: Some(message) }).boxed()
    }

    /// Sends a signal to every command.
    pub fn signal(&self, number: i32) {
        // It fails only when no command is left.
        let _ = self.signals.send(number);
    }

    /// Waits until a write to stdout or stderr has failed.
    pub async fn reader_closed(&self) -> io::Error {
        self.printer.failed().await
    }

    /// Writes all that is left, and then `final_message` on stderr.
    pub async fn finish(self, final_message: Option<String>) -> io::Result<()> {
        self.printer.finish(final_message).await
    }
}

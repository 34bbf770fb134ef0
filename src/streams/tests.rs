//! Tests the client's end against the coordinator's real relay and log store, with real pipes.

use std::io::{self, PipeReader, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::{AttemptId, JobId};
use mpictl_common::transport::{Route, boxed};
use mpictl_coordinator::streams::{LogStore, Streams};
use mpictl_proto::v1::streams_server::{self, StreamsServer};
use mpictl_proto::v1::{self as pb, StreamKind, from_ranks, to_ranks};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::sync::{Notify, mpsc};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::codegen::BoxStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::connection::StreamsConnection;
use super::logs::print_logs_on;
use super::printer::Printer;
use super::{AttachedStreams, Descriptor};

/// Serves one job with one share, through a service whose calls the test can cut.
#[derive(Clone)]
struct Rig {
    streams: Streams,
    id: AttemptId,
    cut: Arc<Notify>,
}

type Reply<T> = Result<Response<BoxStream<T>>, Status>;

#[tonic::async_trait]
impl streams_server::Streams for Rig {
    type UploadStream = BoxStream<pb::ToRanks>;
    type TerminalStream = BoxStream<pb::ToTerminal>;
    type LogsStream = BoxStream<pb::LogsResponse>;

    async fn upload(&self, _: Request<Streaming<pb::FromRanks>>) -> Reply<pb::ToRanks> {
        Err(Status::permission_denied("clients do not upload"))
    }

    async fn terminal(&self, call: Request<Streaming<pb::FromTerminal>>) -> Reply<pb::ToTerminal> {
        self.streams.attach_client(self.id.job, 0, call.into_inner()).map(|all| self.until_cut(all))
    }

    async fn logs(&self, call: Request<pb::LogsRequest>) -> Reply<pb::LogsResponse> {
        self.streams.logs(self.id.job, call.into_inner()).map(|all| self.until_cut(all))
    }
}

impl Rig {
    fn new(attached: bool) -> Self {
        let streams = Streams::new(LogStore::in_memory());
        let id = AttemptId { job: JobId::from_bits(1), attempt: 1 };
        streams.job_live(id.job, attached);
        streams.attempt_placed(id, vec!["n1".parse().unwrap()]);
        Self { streams, id, cut: Arc::default() }
    }

    fn until_cut<T: Send + 'static>(&self, mut replies: BoxStream<T>) -> Response<BoxStream<T>> {
        let (cut, (sender, receiver)) = (Arc::clone(&self.cut), mpsc::channel(1));
        tokio::spawn(async move {
            let relay = async {
                while let Some(reply) = replies.next().await {
                    let _ = sender.send(reply).await;
                }
            };
            tokio::select! {
                biased;
                () = cut.notified() => drop(sender.send(Err(Status::unavailable("cut"))).await),
                () = relay => {}
            }
        });
        Response::new(Box::pin(ReceiverStream::new(receiver)))
    }

    fn connection(&self) -> StreamsConnection {
        let transport = boxed(StreamsServer::new(self.clone()));
        StreamsConnection::new(Route::InProcess(transport.clone()), transport)
    }

    fn attach(&self, printer: Printer, stdin: Option<Descriptor>) -> AttachedStreams {
        let options = super::Options { ranks: 2, ..Default::default() };
        AttachedStreams::start_on(self.connection(), self.id.job, &options, printer, stdin)
    }

    fn open(&self) -> (impl Fn(from_ranks::Message) + use<>, BoxStream<pb::ToRanks>) {
        let (requests, inbound) = mpsc::unbounded_channel();
        let inbound = UnboundedReceiverStream::new(inbound);
        let replies = self.streams.upload("n1".parse().unwrap(), self.id, inbound).unwrap();
        (move |message| drop(requests.send(Ok(pb::FromRanks { message: Some(message) }))), replies)
    }

    /// Sends a batch until it is acknowledged, as an agent does.
    async fn deliver(&self, sequence: u64, pieces: Vec<pb::Piece>) {
        loop {
            let (send, mut replies) = self.open();
            send(from_ranks::Message::Batch(pb::Batch { sequence, pieces: pieces.clone() }));
            match soon(replies.next()).await.unwrap() {
                Ok(reply) if reply.message == Some(to_ranks::Message::Delivered(sequence)) => {
                    return;
                }
                Ok(_) => {}
                Err(status) => assert_eq!(status.code(), Code::Unavailable),
            }
        }
    }
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("it never happened")
}

fn piece(rank: u32, kind: StreamKind, offset: usize, data: &str) -> pb::Piece {
    let (process, data) = (Some(pb::Process { world: 0, rank }), data.to_owned().into());
    pb::Piece { process, stream: kind.into(), offset: offset as u64, data, ..Default::default() }
}

/// Makes a printer, and returns it with the reading ends of its stdout and stderr. `flags` are set
/// on its stdout.
fn printer(label: bool, flags: OFlag) -> (Printer, PipeReader, PipeReader) {
    let ((stdout, to_stdout), (stderr, to_stderr)) = (io::pipe().unwrap(), io::pipe().unwrap());
    fcntl(&to_stdout, FcntlArg::F_SETFL(flags)).unwrap();
    (
        Printer::new(Box::new(to_stdout), Box::new(to_stderr), super::Style::labelled(label)),
        stdout,
        stderr,
    )
}

fn collect(pipe: PipeReader) -> JoinHandle<String> {
    spawn_blocking(|| io::read_to_string(pipe).unwrap())
}

fn lines(count: usize) -> String {
    (0..count).map(|line| format!("{line:09}\n")).collect()
}

#[tokio::test]
async fn output_survives_cuts_and_a_non_blocking_descriptor() {
    let (rig, text) = (Rig::new(true), lines(200_000));
    let (printer, stdout, stderr) = printer(false, OFlag::O_NONBLOCK);
    let (attached, stdout) = (rig.attach(printer, None), collect(stdout));
    for (sequence, start) in (1..).zip((0..text.len()).step_by(200_000)) {
        let pieces = vec![piece(0, StreamKind::Stdout, start, &text[start..][..200_000])];
        rig.deliver(sequence, pieces.clone()).await;
        rig.cut.notify_one();
        rig.deliver(sequence, pieces).await;
    }
    rig.deliver(11, vec![piece(1, StreamKind::Stderr, 0, "dying")]).await;
    rig.streams.job_over(rig.id.job);
    soon(attached.finish(Some("verdict".into()))).await.unwrap();
    assert!(stdout.await.unwrap() == text);
    assert_eq!(collect(stderr).await.unwrap(), "dying\nverdict\n");
}

#[tokio::test]
async fn lines_stay_whole_where_stdout_and_stderr_are_one() {
    let (rig, (both, writer)) = (Rig::new(true), io::pipe().unwrap());
    let printer = Printer::new(
        Box::new(writer.try_clone().unwrap()),
        Box::new(writer),
        super::Style::labelled(true),
    );
    let attached = rig.attach(printer, None);
    let pieces = vec![
        piece(0, StreamKind::Stdout, 0, "a"),
        piece(1, StreamKind::Stderr, 0, "e\n"),
        piece(0, StreamKind::Stdout, 1, "b\n"),
    ];
    rig.deliver(1, pieces).await;
    attached.notice("note".into());
    // The job is not over, and the streams finish all the same.
    soon(attached.finish(None)).await.unwrap();
    assert_eq!(collect(both).await.unwrap(), "[0] ab\n[1] e\nnote\n");
}

#[tokio::test]
async fn a_closed_or_stalled_reader_stops_neither_the_job_nor_the_verdict() {
    for closed in [true, false] {
        let (rig, text) = (Rig::new(true), lines(40_000));
        let (printer, stdout, stderr) = printer(false, OFlag::empty());
        let (attached, _unread) = (rig.attach(printer, None), (!closed).then_some(stdout));
        attached.abandon_if_stalled();
        rig.deliver(1, vec![piece(0, StreamKind::Stdout, 0, &text)]).await;
        rig.deliver(2, vec![piece(0, StreamKind::Stdout, text.len(), &text)]).await;
        if closed {
            assert_eq!(soon(attached.reader_closed()).await.kind(), io::ErrorKind::BrokenPipe);
        }
        rig.streams.job_over(rig.id.job);
        assert_eq!(soon(attached.finish(Some("verdict".into()))).await.is_err(), closed);
        assert_eq!(collect(stderr).await.unwrap(), "verdict\n");
    }
}

#[tokio::test]
async fn input_arrives_whole_through_cuts_and_a_write_only_one_is_empty() {
    let (text, (stdin, mut writer)) = (lines(300_000), io::pipe().unwrap());
    fcntl(&stdin, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    let copy = text.clone();
    spawn_blocking(move || writer.write_all(copy.as_bytes()).unwrap());
    // This is the input that `nohup` leaves.
    let write_only = std::fs::File::options().write(true).open("/dev/null").unwrap();
    let cases: [(Descriptor, &str); 2] = [(Box::new(stdin), &text), (Box::new(write_only), "")];
    for (stdin, expected) in cases {
        let (rig, (printer, ..)) = (Rig::new(true), printer(false, OFlag::empty()));
        let _attached = rig.attach(printer, Some(stdin));
        let (send, mut replies) = rig.open();
        let (mut received, mut closed) = (Vec::new(), false);
        while !closed {
            let offset = received.len() as u64;
            send(from_ranks::Message::InputWanted(pb::InputWanted {
                offset,
                ..Default::default()
            }));
            let reply = soon(replies.next()).await.unwrap().unwrap();
            let Some(to_ranks::Message::Input(input)) = reply.message else { panic!("{reply:?}") };
            let repeated = offset.checked_sub(input.offset).expect("a gap");
            received.extend_from_slice(input.data.get(repeated as usize..).unwrap_or_default());
            closed = input.closed;
            if offset >> 20 < received.len() as u64 >> 20 {
                rig.cut.notify_one();
            }
        }
        assert!(received == expected.as_bytes());
    }
}

#[tokio::test]
async fn input_that_nobody_wants_stays_unread() {
    let (rig, (printer, ..)) = (Rig::new(true), printer(false, OFlag::empty()));
    let (stdin, mut writer) = io::pipe().unwrap();
    writer.write_all(b"for the shell").unwrap();
    drop(writer);
    let attached = rig.attach(printer, Some(Box::new(stdin.try_clone().unwrap())));
    rig.deliver(1, Vec::new()).await;
    rig.streams.job_over(rig.id.job);
    soon(attached.finish(None)).await.unwrap();
    assert_eq!(collect(stdin).await.unwrap(), "for the shell");
}

#[tokio::test]
async fn a_follower_says_what_is_gone_and_resumes_after_a_cut() {
    let (rig, (printer, mut stdout, stderr)) = (Rig::new(false), printer(false, OFlag::empty()));
    rig.deliver(1, vec![piece(3, StreamKind::Stdout, 7, "one\n")]).await;
    let request = pb::LogsRequest { follow: true, ..Default::default() };
    let follower = tokio::spawn(print_logs_on(rig.connection(), request, printer));
    let first = spawn_blocking(|| {
        let mut line = [0; 4];
        stdout.read_exact(&mut line).map(|()| (line, stdout))
    });
    let (line, stdout) = soon(first).await.unwrap().unwrap();
    assert_eq!(&line, b"one\n");
    rig.cut.notify_one();
    rig.deliver(2, vec![piece(3, StreamKind::Stdout, 11, "two\n")]).await;
    rig.streams.job_over(rig.id.job);
    soon(follower).await.unwrap().unwrap();
    assert_eq!(collect(stdout).await.unwrap(), "two\n");
    let said = collect(stderr).await.unwrap();
    assert!(said.starts_with("mpictl: 7 bytes of rank 3's stdout gone"), "{said}");
    assert_eq!(said.lines().count(), 1);
}

#[tokio::test]
async fn logs_end_quietly_for_a_closed_reader_but_not_for_a_full_disk() {
    let rig = Rig::new(false);
    rig.deliver(1, vec![piece(0, StreamKind::Stdout, 0, "one\n")]).await;
    let request = pb::LogsRequest { follow: true, ..Default::default() };
    let closed = printer(false, OFlag::empty()).0;
    soon(print_logs_on(rig.connection(), request.clone(), closed)).await.unwrap();
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let full = Printer::new(Box::new(full), Box::new(io::stderr()), super::Style::labelled(false));
    let error = soon(print_logs_on(rig.connection(), request, full)).await.unwrap_err();
    assert!(error.message.contains("No space left"), "{error:?}");
}

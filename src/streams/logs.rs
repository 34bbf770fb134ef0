//! Prints a job's stored output, for `mpictl logs`. With `--follow` it resumes where it was after a
//! broken connection.

use std::io::ErrorKind;
use std::time::Duration;

use mpictl_common::ids::ProcessId;
use mpictl_common::transport::{DialError, Route, Transport};
use mpictl_common::units::count;
use mpictl_proto::v1 as pb;
use tokio::time::Instant;
use tonic::Status;

use super::connection::StreamsConnection;
use super::merge::Chunk;
use super::offsets::Offsets;
use super::pattern::Style;
use super::printer::Printer;
use crate::client::{explain, is_broken};
use crate::failure::Failure;

/// How long `--follow` tries to reconnect. This is the default orphan timeout, after which jobs
/// without a coordinator have ended.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);

/// Prints the ranks' stdout to stdout and their stderr to stderr. It uses `first` until that
/// breaks, and then dials `route`. A reader that closes its end is not an error.
pub async fn print_logs(
    route: Route,
    first: Transport,
    request: pb::LogsRequest,
    label: bool,
) -> Result<(), Failure> {
    let style = Style::labelled(label);
    let style = if request.timestamps { style.with_timestamps() } else { style };
    print_logs_on(StreamsConnection::new(route, first), request, Printer::standard(style)).await
}

/// Does the work of [`print_logs`] with any printer, so that tests can use pipes.
pub(super) async fn print_logs_on(
    connection: StreamsConnection,
    request: pb::LogsRequest,
    printer: Printer,
) -> Result<(), Failure> {
    let reader =
        LogReader { connection, request, offsets: Offsets::default(), disconnected_at: None };
    let read = tokio::select! {
        read = reader.run(&printer) => read,
        _ = printer.failed() => Ok(()),
    };
    match printer.finish(None).await {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::launcher(format!("cannot write the logs: {error}")))
        }
        _ => read,
    }
}

/// Makes the `Logs` call, and makes it again after a break.
struct LogReader {
    connection: StreamsConnection,
    request: pb::LogsRequest,
    offsets: Offsets,
    disconnected_at: Option<Instant>,
}

impl LogReader {
    async fn run(mut self, printer: &Printer) -> Result<(), Failure> {
        while let Err(status) = self.call(printer).await {
            let lost = explain(&self.connection.route, &status);
            let disconnected_at = *self.disconnected_at.get_or_insert_with(Instant::now);
            if !is_broken(&status)
                || !self.request.follow
                || disconnected_at.elapsed() > RECONNECT_TIMEOUT
            {
                return Err(lost);
            }
            match self.connection.reconnect().await {
                Err(refusal @ DialError::Refused { .. }) if !refusal.may_pass() => {
                    return Err(refusal.into());
                }
                // The `run` that held the socket never comes back.
                Err(_) if matches!(self.connection.route, Route::Unix(_)) => return Err(lost),
                _ => self.request.resume = self.offsets.positions(),
            }
        }
        Ok(())
    }

    async fn call(&mut self, printer: &Printer) -> Result<(), Status> {
        let mut responses = self.connection.client().logs(self.request.clone()).await?.into_inner();
        self.connection.reset_backoff();
        self.disconnected_at = None;
        while let Some(response) = responses.message().await? {
            print_response(response, &mut self.offsets, printer).await;
        }
        Ok(())
    }
}

/// Prints what is new of one piece of stored output, after a notice of any bytes that are gone before it.
pub(super) async fn print_response(
    pb::LogsResponse { attempt, piece, gone_bytes, received_at_ms, missing }: pb::LogsResponse,
    offsets: &mut Offsets,
    printer: &Printer,
) {
    let Some(piece) = piece else {
        return printer.print(vec![Chunk::notice(crate::console::prefixed(&missing))], || ()).await;
    };
    let gone = (gone_bytes > 0).then(|| Chunk::notice(gone_notice(attempt, &piece, gone_bytes)));
    let mut chunk = offsets.admit(attempt, piece);
    if let Some(chunk) = &mut chunk {
        chunk.origin.received =
            received_at_ms.and_then(|ms| jiff::Timestamp::from_millisecond(ms as i64).ok());
    }
    printer.print(gone.into_iter().chain(chunk).collect(), || ()).await;
}

/// Returns the line that tells the user how many bytes before this piece are no longer stored.
fn gone_notice(attempt: u32, piece: &pb::Piece, bytes: u64) -> String {
    let stream = match pb::StreamKind::try_from(piece.stream) {
        Ok(pb::StreamKind::Stdout) => "stdout",
        Ok(pb::StreamKind::Stderr) => "stderr",
        Err(_) => "UNKNOWN stream",
    };
    let (rank, bytes) = (ProcessId::from(piece.process), count(bytes, "byte"));
    let attempt = if attempt > 1 { format!(" in attempt {attempt}") } else { String::new() };
    format!(
        "mpictl: {bytes} of rank {rank}'s {stream}{attempt} gone \
         (the coordinator's logs were over a cap, its disk was full, or another coordinator took them)"
    )
}

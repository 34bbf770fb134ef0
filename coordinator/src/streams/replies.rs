//! Makes the replies of a streaming call from a task that writes them.

use futures_util::{StreamExt, stream};
use mpictl_common::task;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::codegen::BoxStream;

/// Starts `writer`, and returns what it sends to `outbound`, followed by its error if it has one.
/// The replies end well only if the writer returns `Ok`, so a reader never takes a call that was
/// cut short for a complete one.
pub fn from_task<T: Send + 'static>(
    outbound: mpsc::Receiver<Result<T, Status>>,
    writer: impl Future<Output = Result<(), Status>> + Send + 'static,
) -> BoxStream<T> {
    let (report, reported) = tokio::sync::oneshot::channel();
    task::spawn(async move { drop(report.send(writer.await)) });
    let end = stream::once(reported).filter_map(async |end| {
        let dropped = |_| Err(Status::unavailable("the coordinator is shutting down"));
        end.unwrap_or_else(dropped).err().map(Err)
    });
    Box::pin(ReceiverStream::new(outbound).chain(end))
}

#[cfg(test)]
mod tests {
    use tokio::runtime::Builder;

    use super::*;

    #[test]
    fn replies_whose_writer_was_dropped_end_with_an_error() {
        let runtime = || Builder::new_current_thread().build().unwrap();
        let (replies, outbound) = mpsc::channel(1);
        replies.try_send(Ok(1)).unwrap();
        let writer = async move {
            replies.closed().await;
            Ok(())
        };
        let stream = {
            let stopping = runtime();
            let _inside = stopping.enter();
            from_task(outbound, writer)
        };
        let codes = stream.map(|reply| reply.map_err(|status| status.code()));
        assert_eq!(
            runtime().block_on(codes.collect::<Vec<_>>()),
            [Ok(1), Err(tonic::Code::Unavailable)]
        );
    }
}

//! Drives [`Streams`] as the engine, the agents and the client do.

mod excerpts;
mod relay;
mod store;

use std::time::Duration;

use mpictl_proto::v1::{from_ranks, to_ranks};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::*;

struct Call<In, Out> {
    requests: mpsc::UnboundedSender<Result<In, Status>>,
    replies: BoxStream<Out>,
}

type Upload = Call<pb::FromRanks, pb::ToRanks>;

async fn next<T>(stream: &mut BoxStream<T>) -> Option<Result<T, Status>> {
    tokio::time::timeout(Duration::from_secs(30), stream.next()).await.expect("nothing came")
}

fn node(number: u32) -> NodeName {
    format!("n{number}").parse().unwrap()
}

fn start(streams: &Streams, job: u64, attached: bool) -> AttemptId {
    let id = AttemptId { job: JobId::from_bits(job), attempt: 1 };
    streams.job_live(id.job, attached);
    streams.attempt_placed(id, vec![node(0), node(1)]);
    id
}

fn piece(rank: u32, offset: u64, data: impl AsRef<[u8]>) -> pb::Piece {
    let (process, data) = (Some(pb::Process { world: 0, rank }), data.as_ref().to_vec().into());
    pb::Piece { process, offset, data, ..Default::default() }
}

impl Upload {
    fn open(streams: &Streams, id: AttemptId, share: u32) -> Self {
        let (requests, inbound) = mpsc::unbounded_channel();
        let replies = streams.upload(node(share), id, UnboundedReceiverStream::new(inbound));
        Self { requests, replies: replies.unwrap() }
    }

    fn send(&self, message: from_ranks::Message) {
        self.requests.send(Ok(pb::FromRanks { message: Some(message) })).unwrap();
    }

    fn batch(&self, sequence: u64, pieces: Vec<pb::Piece>) {
        self.send(from_ranks::Message::Batch(pb::Batch { sequence, pieces }));
    }

    async fn reply(&mut self) -> Result<to_ranks::Message, tonic::Code> {
        let reply = next(&mut self.replies).await.unwrap();
        reply.map(|reply| reply.message.unwrap()).map_err(|status| status.code())
    }

    async fn deliver(&mut self, pieces: Vec<pb::Piece>) {
        self.batch(1, pieces);
        assert_eq!(self.reply().await, Ok(to_ranks::Message::Delivered(1)));
    }
}

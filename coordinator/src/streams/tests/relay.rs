//! Tests of the relay between uploads and the attached client.

use mpictl_proto::v1::to_ranks::Message::{Delivered, Input};
use mpictl_proto::v1::{from_terminal, to_terminal};
use tonic::Code;

use super::*;

type AttachedClient = Call<pb::FromTerminal, pb::ToTerminal>;

impl AttachedClient {
    fn attach(streams: &Streams, id: AttemptId) -> Self {
        let (requests, inbound) = mpsc::unbounded_channel();
        let replies = streams.attach_client(id.job, 0, UnboundedReceiverStream::new(inbound));
        Self { requests, replies: replies.unwrap() }
    }

    fn say(&self, message: from_terminal::Message) {
        self.requests.send(Ok(pb::FromTerminal { message: Some(message) })).unwrap();
    }

    async fn hear(&mut self) -> to_terminal::Message {
        next(&mut self.replies).await.unwrap().unwrap().message.unwrap()
    }

    async fn output(&mut self) -> pb::BatchId {
        match self.hear().await {
            to_terminal::Message::Output(output) => output.id.unwrap(),
            other => panic!("{other:?}"),
        }
    }
}

fn attached() -> (Streams, AttemptId) {
    let streams = Streams::new(LogStore::in_memory());
    let id = start(&streams, 1, true);
    (streams, id)
}

#[tokio::test]
async fn only_a_holder_of_a_live_share_may_upload() {
    let (streams, id) = attached();
    let refusal = |share, id| streams.upload(node(share), id, tokio_stream::empty()).err();
    assert_eq!(refusal(2, id).unwrap().code(), Code::NotFound);
    assert_eq!(refusal(0, AttemptId { attempt: 2, ..id }).unwrap().code(), Code::NotFound);
    let mut upload = Upload::open(&streams, id, 0);
    streams.attempt_placed(id, vec![node(0), node(1), node(2)]);
    assert!(refusal(2, id).is_none());
    streams.attempt_over(id);
    assert_eq!(upload.reply().await, Err(Code::NotFound));
    assert_eq!(refusal(0, id).unwrap().code(), Code::NotFound);
}

#[tokio::test]
async fn an_acknowledgement_passes_batches_that_wait_for_the_client() {
    let (streams, id) = attached();
    let mut upload = Upload::open(&streams, id, 1);
    (1..=50).for_each(|sequence| upload.batch(sequence, vec![piece(0, sequence - 1, "x")]));
    let mut client = AttachedClient::attach(&streams, id);
    let first = client.output().await;
    assert_eq!(first, pb::BatchId { attempt: 1, share: 1, sequence: 1 });
    client.say(from_terminal::Message::Delivered(first));
    assert_eq!(upload.reply().await, Ok(Delivered(1)));

    streams.job_over(id.job);
    while let Some(reply) = next(&mut client.replies).await {
        reply.unwrap();
    }
    assert!(next(&mut AttachedClient::attach(&streams, id).replies).await.is_none());
}

#[tokio::test]
async fn a_change_of_client_ends_the_uploads_that_are_in_doubt() {
    let (streams, id) = attached();
    let (mut busy, mut idle) = (Upload::open(&streams, id, 0), Upload::open(&streams, id, 1));
    let mut old = AttachedClient::attach(&streams, id);
    busy.batch(1, vec![piece(0, 0, "a\n")]);
    old.output().await;
    let mut new = AttachedClient::attach(&streams, id);
    assert_eq!(busy.reply().await, Err(Code::Unavailable));
    assert_eq!(next(&mut old.replies).await.unwrap().unwrap_err().code(), Code::Aborted);

    idle.batch(1, vec![piece(1, 0, "b\n")]);
    assert_eq!(new.output().await.share, 1);
    streams.detach(id.job);
    assert_eq!(idle.reply().await, Err(Code::Unavailable));
    Upload::open(&streams, id, 1).deliver(vec![piece(1, 0, "b\n")]).await;
}

#[tokio::test]
async fn input_reaches_the_share_that_asked_without_gaps() {
    let (streams, id) = attached();
    let mut upload = Upload::open(&streams, id, 1);
    let wanted = pb::InputWanted { attempt: 1, offset: 5, again: true, done: false, received: 5 };
    upload.send(from_ranks::Message::InputWanted(pb::InputWanted { again: false, ..wanted }));
    assert_eq!(
        AttachedClient::attach(&streams, id).hear().await,
        to_terminal::Message::InputWanted(wanted)
    );
    let mut client = AttachedClient::attach(&streams, id);
    assert_eq!(client.hear().await, to_terminal::Message::InputWanted(wanted));

    let input = |offset| pb::Input { attempt: 1, offset, data: "abc".into(), ..Default::default() };
    for offset in [8, 5, 8] {
        client.say(from_terminal::Message::Input(input(offset)));
    }
    assert_eq!(upload.reply().await, Ok(Input(input(5))));
    assert_eq!(upload.reply().await, Ok(Input(input(8))));
}

#[tokio::test]
async fn a_former_client_is_turned_away_and_the_reader_of_input_is_asked_again() {
    let (streams, id) = attached();
    let mut upload = Upload::open(&streams, id, 0);
    upload.send(from_ranks::Message::InputWanted(pb::InputWanted::default()));
    let mut former = AttachedClient::attach(&streams, id);
    former.hear().await;

    streams.change_client(id.job, pb::JobClient { number: 1, ..Default::default() });
    assert_eq!(next(&mut former.replies).await.unwrap().unwrap_err().code(), Code::NotFound);
    assert_eq!(upload.reply().await, Err(Code::Unavailable));
    let refusal = |number| streams.attach_client(id.job, number, tokio_stream::empty()).err();
    assert_eq!(refusal(0).unwrap().code(), Code::NotFound);
    assert!(refusal(1).is_none());
}

#[tokio::test]
async fn a_malformed_batch_ends_its_upload() {
    let (streams, id) = attached();
    let unknown = pb::Piece { stream: 9, ..piece(0, 0, "x") };
    for bad in [piece(0, u64::MAX, "x"), piece(0, 0, vec![0; 600 << 10]), unknown] {
        let mut upload = Upload::open(&streams, id, 0);
        upload.batch(1, vec![bad]);
        assert_eq!(upload.reply().await, Err(Code::InvalidArgument));
    }
}

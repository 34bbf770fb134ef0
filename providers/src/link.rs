//! What every provider is given: what the job lacks, and a way to report. The coordinator does
//! not know which provider it has.
//!
//! A provider is a future. It starts agents for what [`Link::wanted`] shows, says why each one was
//! lost, and returns once [`Link::closing`] has resolved and it has given everything back. If it
//! returns a verdict instead, the job ends with that.

use std::time::Duration;

use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;
use mpictl_common::trust::JoinToken;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use tokio::sync::{mpsc, oneshot, watch};

/// A provider waits when this many of its messages are not yet acted on.
const QUEUE: usize = 64;

#[derive(Debug)]
pub enum Message {
    /// Make a node token with this many uses and this life.
    Token(u32, Duration, oneshot::Sender<Result<JoinToken, String>>),
    /// What the provider is waiting for, such as "5 of 8 containers".
    Progress(String),
    /// Something to tell the user once.
    Notice(String),
    /// The node has ended, and its ranks with it, for this cause.
    Lost(NodeName, String),
    /// The node is about to be taken away, for this cause.
    Preempting(NodeName, String),
    /// End the job with this verdict. The provider keeps its agents until the job is over.
    Failed(Verdict),
}

#[derive(Clone)]
pub struct Link {
    pub wanted: watch::Receiver<Wanted>,
    messages: mpsc::Sender<Message>,
}

impl Link {
    /// Closing or dropping the receiver tells the provider that the job is over.
    pub fn new(wanted: watch::Receiver<Wanted>) -> (Self, mpsc::Receiver<Message>) {
        let (messages, receiver) = mpsc::channel(QUEUE);
        (Self { wanted, messages }, receiver)
    }

    pub async fn tell(&self, message: Message) {
        let _ = self.messages.send(message).await;
    }

    pub async fn token(&self, uses: u32, ttl: Duration) -> Result<JoinToken, Verdict> {
        let (reply, token) = oneshot::channel();
        self.tell(Message::Token(uses, ttl, reply)).await;
        let token = token.await.unwrap_or_else(|_| Err("the job is over".to_owned()));
        token.map_err(|cause| verdict::internal(format!("cannot make a join token: {cause}")))
    }

    pub async fn closing(&self) {
        self.messages.closed().await;
    }

    pub fn is_closing(&self) -> bool {
        self.messages.is_closed()
    }
}

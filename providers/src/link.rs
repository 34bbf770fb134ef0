//! How a provider and a coordinator talk while the job lasts. The coordinator does not know which
//! provider it has.
//!
//! The provider's side is a future, by custom a function named `provide`. It starts agents for what
//! [`ProviderLink::wanted`] shows, and says why each one was lost. Once [`ProviderLink::closing`]
//! has resolved, it gives everything back and returns. If it returns a verdict, the job ends with it.

use std::pin::pin;
use std::time::Duration;

use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;
use mpictl_common::trust::JoinToken;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use tokio::sync::{mpsc, oneshot, watch};

use crate::runtime::HostedCoordinator;

/// A provider waits when this many of its messages are not yet acted on.
const QUEUE: usize = 64;
/// How long a provider has to give back what it holds. After that its future is dropped.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// What a provider says to the coordinator.
#[derive(Debug)]
pub enum ProviderMessage {
    /// Asks for a node token with this many uses and this life.
    Token(u32, Duration, oneshot::Sender<Result<JoinToken, String>>),
    /// Says what the provider is waiting for, such as "5 of 8 containers".
    Progress(String),
    /// Tells the user something once.
    Notice(String),
    /// Says that the node has ended, and its ranks with it, for this cause.
    Lost(NodeName, String),
    /// Says that the node is given up for this cause, though its ranks may still be running. The next
    /// attempt then waits for their lease to run out.
    Abandoned(NodeName, String),
    /// Warns that the node is about to be taken away, for this cause.
    Preempting(NodeName, String),
    /// Says that the agents are suspended, so that their silence until now does not count.
    Suspended,
    /// Ends the job with this verdict. The provider keeps its agents until the job is over.
    Failed(Verdict),
}

/// A provider's end of its connection to the coordinator.
#[derive(Clone)]
pub struct ProviderLink {
    /// The agents that the job has and lacks.
    pub wanted: watch::Receiver<Wanted>,
    messages: mpsc::Sender<ProviderMessage>,
}

impl ProviderLink {
    /// Sends a message. It is dropped if the job is over.
    pub async fn tell(&self, message: ProviderMessage) {
        let _ = self.messages.send(message).await;
    }

    /// Gets a token with which `uses` agents can join within `ttl`.
    pub async fn token(&self, uses: u32, ttl: Duration) -> Result<JoinToken, Verdict> {
        let (reply, token) = oneshot::channel();
        self.tell(ProviderMessage::Token(uses, ttl, reply)).await;
        let token = token.await.unwrap_or_else(|_| Err("the job is over".to_owned()));
        token.map_err(|cause| verdict::internal(format!("cannot make a join token: {cause}")))
    }

    /// Waits until the job is over.
    pub async fn closing(&self) {
        self.messages.closed().await;
    }

    /// Says whether the job is over.
    pub fn is_closing(&self) -> bool {
        self.messages.is_closed()
    }
}

/// Waits until the coordinator has been given its job, which is when `wanted` first changes.
pub async fn submitted(coordinator: &dyn HostedCoordinator) {
    let _ = coordinator.wanted().changed().await;
}

/// Runs `provide` from the job's submission until `closing`, and then lets it release its agents.
pub async fn connect<F>(
    coordinator: &dyn HostedCoordinator,
    closing: impl Future<Output = ()>,
    provide: impl FnOnce(ProviderLink) -> F,
) where
    F: Future<Output = Result<(), Verdict>>,
{
    let mut closing = pin!(closing);
    tokio::select! { () = submitted(coordinator) => {}, () = &mut closing => return }
    let (messages, mut received) = mpsc::channel(QUEUE);
    let mut provider = pin!(provide(ProviderLink { wanted: coordinator.wanted(), messages }));
    let relay = async move {
        loop {
            tokio::select! {
                () = &mut closing => break,
                Some(message) = received.recv() => coordinator.hear(message).await,
            }
        }
        // This tells the provider that the job is over.
        drop(received);
        coordinator.dismiss_agents().await;
        tokio::time::sleep(RELEASE_TIMEOUT).await;
    };
    tokio::select! {
        () = relay => {}
        ended = &mut provider => if let Err(verdict) = ended {
            coordinator.hear(ProviderMessage::Failed(verdict)).await;
        },
    }
}

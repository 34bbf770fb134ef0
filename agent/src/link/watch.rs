//! Shows the shares the state of the link to the coordinator. They watch it, so the link never
//! waits for a share.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mpictl_common::ids::AttemptId;
use mpictl_common::lanes::Outbox;
use mpictl_common::transport::{DialError, Route, Transport};
use mpictl_common::trust::{Credentials, Locator};
use mpictl_proto::v1::{Beat, FromNode, Leaving, News, ShareNews, from_node, news};
use tokio::sync::{Mutex, watch};

/// The shortest interval that a coordinator asks for. The agent uses it until a Welcome gives the
/// real one.
pub const FASTEST_HEARTBEAT: Duration = Duration::from_millis(100);

const LOCATE_INTERVAL: Duration = Duration::from_secs(1);

/// Values that the control link publishes and the shares watch. Clones share them.
#[derive(Clone, Default)]
pub struct LinkWatch {
    /// The link that is open now. It is `None` while the agent is dialling.
    pub current: watch::Sender<Option<Arc<OpenLink>>>,
    /// When the agent sent the last ping or Hello that was answered. Each send on this channel
    /// makes every share send a Beat to its shepherd.
    pub renewed_at_ms: watch::Sender<u64>,
    /// Whether the coordinator's process is known to exist and its host to answer, even if it is silent.
    pub coordinator_is_there: watch::Sender<bool>,
    /// The interval between pings. It is `None` until the first Welcome.
    pub heartbeat: watch::Sender<Option<Duration>>,
    /// The IP address of our end of the latest link.
    pub address: watch::Sender<Option<IpAddr>>,
}

impl LinkWatch {
    /// Sets `coordinator_is_there`, and makes every share tell its shepherd of a change.
    pub fn set_coordinator_is_there(&self, is_there: bool) {
        if self.coordinator_is_there.send_replace(is_there) != is_there {
            self.renewed_at_ms.send_modify(|_| {});
        }
    }

    /// Builds the Beat for a lease that was last renewed at this time.
    pub fn beat(&self, renewed_at_ms: u64) -> Beat {
        Beat { renewed_at_ms, coordinator_is_there: *self.coordinator_is_there.borrow() }
    }

    /// Tells the coordinator, on this link and on each later one, that the agent is about to stop.
    pub async fn announce_leaving(&self) -> Infallible {
        on_each_link(self, |link| async move {
            let message = Some(from_node::Message::Leaving(Leaving {}));
            let _ = link.outbox.send_when_room(FromNode { message, number: 0 }).await;
        })
        .await
    }

    /// Waits until the coordinator has answered pings for about `length`. Time in which either end is
    /// stopped does not count.
    pub async fn answered_for(&self, length: Duration) {
        let (mut renewals, mut counted) = (self.renewed_at_ms.subscribe(), Duration::ZERO);
        while counted < length {
            let last = *renewals.borrow_and_update();
            let _ = renewals.wait_for(|at| *at != last).await;
            counted += self.heartbeat.borrow().unwrap_or(FASTEST_HEARTBEAT);
        }
    }

    /// Looks for the coordinator's new address, for as long as each outage lasts.
    pub async fn keep_locating(self, locator: Locator, credentials: Credentials) {
        let mut links = self.current.subscribe();
        loop {
            let _ = links.wait_for(Option::is_none).await;
            tokio::time::sleep(LOCATE_INTERVAL).await;
            if links.borrow().is_none()
                && let Some(address) = locator.locate().await
            {
                credentials.move_to(address);
            }
        }
    }

    /// Makes every share send a Beat once in each heartbeat, even while the link is down. That
    /// tells the shepherds that the agent is alive.
    pub async fn send_beats(&self) -> Infallible {
        loop {
            let heartbeat = self.heartbeat.borrow().unwrap_or(FASTEST_HEARTBEAT);
            tokio::time::sleep(heartbeat).await;
            self.renewed_at_ms.send_modify(|_| {});
        }
    }
}

/// What shares can do with one link, from its Welcome to its end.
pub struct OpenLink {
    outbox: Outbox<FromNode>,
    route: Route,
    dial_timeout: Duration,
    data_connection: Mutex<Option<Arc<Transport>>>,
    /// A failure to make that connection is logged once for each link.
    has_warned: AtomicBool,
}

/// Wraps one share's news in a message for the coordinator.
pub fn share_news(id: AttemptId, kind: news::Kind) -> FromNode {
    let news = ShareNews { id: Some(id.into()), news: Some(News { kind: Some(kind) }) };
    FromNode { message: Some(from_node::Message::News(news)), number: 0 }
}

impl OpenLink {
    pub fn new(outbox: Outbox<FromNode>, route: Route, dial_timeout: Duration) -> Self {
        Self {
            outbox,
            route,
            dial_timeout,
            data_connection: Mutex::default(),
            has_warned: false.into(),
        }
    }

    /// Queues a share's news, and waits for room if the queue is full. If the link has ended, the
    /// news is dropped, and the share repeats it on the next link.
    pub async fn send_news(&self, id: AttemptId, kind: news::Kind) {
        let _ = self.outbox.send_when_room(share_news(id, kind)).await;
    }

    /// Returns the connection that carries every share's output and files, and opens it on first
    /// use. A caller passes as `broken` a connection that has failed it. That one is replaced,
    /// unless another caller has replaced it already.
    pub async fn data_connection(&self, broken: Option<&Arc<Transport>>) -> Option<Arc<Transport>> {
        let mut kept = self.data_connection.lock().await;
        kept.take_if(|kept| broken.is_some_and(|broken| Arc::ptr_eq(kept, broken)));
        if kept.is_none() {
            let dialled = tokio::time::timeout(self.dial_timeout, self.route.connect()).await;
            let say = |error: &DialError| {
                if !self.has_warned.swap(true, Ordering::Relaxed) {
                    tracing::warn!("output and files must wait: {error} (trying again)");
                }
            };
            *kept = Some(Arc::new(dialled.ok()?.inspect_err(say).ok()?.transport));
        }
        kept.clone()
    }
}

/// Starts `work` again on each new link, and cancels the work of the previous one.
pub async fn on_each_link<F: Future<Output = ()>>(
    link_watch: &LinkWatch,
    mut work: impl FnMut(Arc<OpenLink>) -> F,
) -> Infallible {
    let mut links = link_watch.current.subscribe();
    loop {
        let link = links.borrow_and_update().clone();
        let working = async {
            if let Some(link) = link {
                work(link).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            _ = links.changed() => {}
            () = working => {}
        }
    }
}

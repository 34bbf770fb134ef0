//! What shares see of the link to the coordinator. They watch it, and it never waits for them.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::ids::AttemptId;
use mpictl_common::transport::{Route, Transport};
use mpictl_proto::v1::{FromNode, News, ShareNews, from_node, news};
use tokio::sync::{Mutex, mpsc, watch};

/// No coordinator asks for a faster heartbeat, so this serves until one has been heard.
pub const FASTEST_HEARTBEAT: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct LinkWatch {
    /// Absent while the agent is dialling.
    pub current: watch::Sender<Option<Arc<OpenLink>>>,
    /// When we sent the last ping or Hello that was answered. Each send is a Beat to every shepherd.
    pub renewed_at_ms: watch::Sender<u64>,
    /// Absent until the first Welcome.
    pub heartbeat: watch::Sender<Option<Duration>>,
    /// Our end of the latest link.
    pub address: watch::Sender<Option<IpAddr>>,
}

impl LinkWatch {
    /// Tells shepherds that the agent is alive, whatever the link is doing.
    pub async fn send_beats(&self) -> Infallible {
        loop {
            let heartbeat = self.heartbeat.borrow().unwrap_or(FASTEST_HEARTBEAT);
            tokio::time::sleep(heartbeat).await;
            self.renewed_at_ms.send_modify(|_| {});
        }
    }
}

/// One link, from its Welcome to its end.
pub struct OpenLink {
    news: mpsc::Sender<FromNode>,
    route: Route,
    dial_timeout: Duration,
    data_connection: Mutex<Option<Arc<Transport>>>,
}

pub fn share_news(id: AttemptId, kind: news::Kind) -> FromNode {
    let news = ShareNews { id: Some(id.into()), news: Some(News { kind: Some(kind) }) };
    FromNode { message: Some(from_node::Message::News(news)) }
}

impl OpenLink {
    pub fn new(news: mpsc::Sender<FromNode>, route: Route, dial_timeout: Duration) -> Self {
        Self { news, route, dial_timeout, data_connection: Mutex::default() }
    }

    /// Waits for room. If the link has ended the news is dropped, to be said again on the next.
    pub async fn send_news(&self, id: AttemptId, kind: news::Kind) {
        let _ = self.news.send(share_news(id, kind)).await;
    }

    /// The connection that all uploads share, opened when the first needs it. `broken` is one that
    /// has failed the caller, and is replaced unless that has been done already.
    pub async fn data_connection(&self, broken: Option<&Arc<Transport>>) -> Option<Arc<Transport>> {
        let mut kept = self.data_connection.lock().await;
        kept.take_if(|kept| broken.is_some_and(|broken| Arc::ptr_eq(kept, broken)));
        if kept.is_none() {
            let dialled = tokio::time::timeout(self.dial_timeout, self.route.connect()).await;
            *kept = Some(Arc::new(dialled.ok()?.ok()?.transport));
        }
        kept.clone()
    }
}

/// Runs `work` afresh on each link, dropping what it was doing on the last.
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

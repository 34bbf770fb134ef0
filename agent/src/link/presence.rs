//! Tells a coordinator that is suspended from one that is dead or cut off.
//!
//! The agent keeps one idle connection to it. The kernel of a stopped process still answers for that
//! connection, and closes it when the process ends. No answer at all means that the host is cut off.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::transport::Route;
use mpictl_common::trust::{Credentials, IdleConnection};

use super::LinkWatch;

/// Keeps [`LinkWatch::coordinator_is_there`] up to date.
pub struct Presence {
    credentials: Arc<Credentials>,
    /// The coordinator counts as gone once its host has not answered for this long.
    timeout: Duration,
    link_watch: LinkWatch,
    connection: Option<IdleConnection>,
}

impl Presence {
    /// Makes a first try at the connection, so that it is there before any job is. Returns `None`
    /// without a `timeout`, and for a route that crosses no network.
    pub async fn start(
        route: Route,
        timeout: Option<Duration>,
        link_watch: LinkWatch,
    ) -> Option<Self> {
        let (Route::Tls(credentials), Some(timeout)) = (route, timeout) else { return None };
        let mut presence = Self { credentials, timeout, link_watch, connection: None };
        presence.dial().await;
        Some(presence)
    }

    /// Watches the connection. Once it is lost, another is made when the control link works.
    pub async fn watch(mut self) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            if let Some(connection) = self.connection.take() {
                let mut is_there = self.link_watch.coordinator_is_there.subscribe();
                tokio::select! {
                    () = connection.closed() => {}
                    // The control link has been turned away.
                    _ = is_there.wait_for(|is_there| !is_there) => {}
                }
                self.link_watch.set_coordinator_is_there(false);
            }
            backoff.pause(LONGEST_PAUSE).await;
            // This wait cannot fail, since we hold a sender.
            let _ = self.link_watch.current.subscribe().wait_for(Option::is_some).await;
            self.dial().await;
        }
    }

    async fn dial(&mut self) {
        let opened = IdleConnection::open(&self.credentials, self.timeout).await;
        self.connection = opened
            .inspect_err(|error| tracing::debug!(%error, "cannot open the idle connection"))
            .ok();
        self.link_watch.set_coordinator_is_there(self.connection.is_some());
    }
}

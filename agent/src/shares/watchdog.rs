//! Notices a shepherd that will never carry out a Stop, because it is stopped itself or stuck on a
//! file system. One that is only busy still answers when it is asked to repeat itself.

use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::mailbox::Mailbox;

/// The pause before each probe. A healthy shepherd has ended its ranks before the first.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// How long a shepherd has to answer a probe.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Probes one shepherd after a Stop's grace, until it reports that its ranks are gone.
#[derive(Default)]
pub struct Watchdog {
    probe_due: Notify,
    /// Whether the shepherd has said that its ranks are gone. Each send is a sign of life.
    ended: watch::Sender<bool>,
}

impl Watchdog {
    /// Waits until the shepherd should be probed, which the caller does by sending it a Repeat.
    pub async fn probe_due(&self) {
        self.probe_due.notified().await;
    }

    /// Notes a report from the shepherd. `ended` says whether its ranks are gone.
    pub fn heard_report(&self, ended: bool) {
        self.ended.send_replace(ended);
    }

    /// Resolves if the grace is over, ranks may be left, and the shepherd does not answer.
    pub async fn hung(&self, mailbox: &Mailbox) {
        mailbox.grace_over().await;
        let mut ended = self.ended.subscribe();
        loop {
            sleep(PROBE_INTERVAL).await;
            if *ended.borrow_and_update() {
                return std::future::pending().await;
            }
            self.probe_due.notify_one();
            if timeout(ANSWER_TIMEOUT, ended.changed()).await.is_err() {
                return;
            }
        }
    }
}

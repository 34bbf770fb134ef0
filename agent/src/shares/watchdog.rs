//! Notices a shepherd that will never carry out a Stop or end its lease, because it is frozen or stuck
//! on a file system. One that is only busy still answers when it is asked to repeat itself.

use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::lease::{LeaseTerms, ShareLease};
use super::mailbox::Mailbox;
use crate::link::LinkWatch;

/// The pause before each probe. A healthy shepherd has ended its ranks before the first.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// How long a shepherd has to answer a probe.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The same two times once the lease has run out. Together they are half of the least margin that
/// the coordinator leaves before another attempt.
const LEASE_PROBE_INTERVAL: Duration = Duration::from_millis(100);
const LEASE_ANSWER_TIMEOUT: Duration = Duration::from_millis(400);

/// Probes one shepherd after a Stop's grace or its lease's end, until it reports that its ranks are gone.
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

    /// Resolves if the lease has run out, ranks may be left, and the shepherd does not answer. A
    /// shepherd that answers is left to end its lease itself, since it knows that lease best.
    pub async fn outlived_lease(&self, mut lease: ShareLease<'_>, mailbox: &Mailbox) {
        let (mut ended, may_pause) = (self.ended.subscribe(), lease.pauses_with_ranks());
        // A job that may be well within its real lease must not die of one slow answer.
        let (probe_interval, answer_timeout) = match lease.is_assumed() {
            true => (PROBE_INTERVAL, ANSWER_TIMEOUT),
            false => (LEASE_PROBE_INTERVAL, LEASE_ANSWER_TIMEOUT),
        };
        loop {
            tokio::select! {
                () = lease.run_out() => {}
                () = mailbox.wait_for_suspended(true), if may_pause => {}
            }
            let was_paused = may_pause && mailbox.is_suspended();
            sleep(probe_interval).await;
            if *ended.borrow_and_update() {
                // A spawn can give the share ranks again.
                let _ = ended.changed().await;
                continue;
            }
            self.probe_due.notify_one();
            let too_late = async {
                lease.run_out().await;
                sleep(answer_timeout).await;
            };
            let answered = tokio::select! {
                biased;
                _ = ended.changed() => true,
                () = too_late => false,
            };
            if !answered && lease.has_run_out() {
                return;
            }
            // The answer shows that the shepherd has stopped its ranks, so they need no lease.
            if answered && was_paused {
                mailbox.wait_for_suspended(false).await;
            }
        }
    }

    /// Resolves if the shepherd does not answer for its lease's length, while the agent runs and the
    /// coordinator answers. This stands in for the lease of a job that may be suspended at any time.
    pub async fn stuck_alone(&self, terms: LeaseTerms, link_watch: &LinkWatch) {
        let LeaseTerms::Known(terms, _) = terms else { return std::future::pending().await };
        let (mut ended, length) = (self.ended.subscribe(), Duration::from_millis(terms.agent_ms));
        loop {
            let _ = link_watch.coordinator_is_there.subscribe().wait_for(|it| *it).await;
            let has_ended = *ended.borrow_and_update();
            let silence = async {
                link_watch.answered_for(length / 4).await;
                self.probe_due.notify_one();
                link_watch.answered_for(length).await;
            };
            tokio::select! {
                biased;
                _ = ended.changed() => {}
                () = silence, if !has_ended => return,
            }
        }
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

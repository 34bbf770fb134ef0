//! Relays the control connection of one shepherd. Beats and orders go to the shepherd, and its news
//! goes to the coordinator.

use std::io::{self, Write};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::StreamExt;
use mpictl_common::states::State;
use mpictl_common::task::when_woken;
use mpictl_proto::v1::to_shepherd::Message;
use mpictl_proto::v1::{self as pb, Reason, Verdict, news, order};
use mpictl_shepherd::frame::Codec;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio_util::codec::{Encoder, FramedRead};

use super::spawned_worlds;
use super::supervisor::ShareSupervisor;
use super::watchdog::Watchdog;

/// How long to hold back a shepherd's report that the node is lost.
///
/// A provider may send SIGTERM to the agent and its shepherds at once. The delay lets the agent's
/// own signal arrive. The agent then reports nothing, and the provider gives the true cause.
const OWN_SIGNAL_DELAY: Duration = Duration::from_millis(50);

type NewsReader = FramedRead<pipe::Receiver, Codec<pb::News>>;

/// Writes to the shepherd, and asks tokio to watch for room only when the socket is full. A socket
/// that is always watched wakes the agent each time the shepherd reads, which is a third of all
/// that a barrier costs the agent.
struct ControlWriter(std::os::unix::net::UnixStream);

fn split(socket: UnixStream) -> io::Result<(NewsReader, ControlWriter)> {
    let socket = socket.into_std()?;
    let reader = pipe::Receiver::from_owned_fd_unchecked(socket.try_clone()?.into())?;
    Ok((FramedRead::new(reader, Codec::default()), ControlWriter(socket)))
}

impl ControlWriter {
    async fn send(&self, message: pb::ToShepherd) -> io::Result<()> {
        let mut bytes = BytesMut::new();
        Codec::<_>::default().encode(message, &mut bytes)?;
        // Any error counts as a full socket here. If it is a real one, the second write reports it.
        match &bytes[(&self.0).write(&bytes).unwrap_or(0)..] {
            [] => Ok(()),
            rest => {
                pipe::Sender::from_owned_fd_unchecked(self.0.try_clone()?.into())?
                    .write_all(rest)
                    .await
            }
        }
    }
}

/// Relays until the shepherd hangs up or sends an invalid frame, or does not answer after a Stop.
/// Sets `lost` to the shepherd's verdict if it reports that the node is lost, as when its lease ran
/// out.
pub async fn run(
    share: &ShareSupervisor,
    socket: UnixStream,
    setup: Option<pb::ToShepherd>,
    watchdog: &Watchdog,
    lost: &mut Option<Verdict>,
) {
    let Ok((reader, writer)) = split(socket) else { return };
    let write = async {
        // After a failed write, the shepherd's last news is still there to be read.
        let _ = send_to_shepherd(share, &writer, setup, watchdog).await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = when_woken(write) => {}
        () = forward_news(share, reader, lost, watchdog) => {}
        () = when_woken(watchdog.hung(&share.mailbox)) => {
            tracing::warn!(share = %share.id, "the shepherd does not answer, and will be killed");
        }
    }
}

/// Sends the Setup of a new share, then beats and orders, and last the Release. After each new link
/// it asks the shepherd to repeat its state.
async fn send_to_shepherd(
    share: &ShareSupervisor,
    writer: &ControlWriter,
    setup: Option<pb::ToShepherd>,
    watchdog: &Watchdog,
) -> io::Result<()> {
    let mut beats = share.link_watch.renewed_at_ms.subscribe();
    let mut links = share.link_watch.current.subscribe();
    match setup {
        Some(setup) => writer.send(setup).await?,
        None => beats.mark_changed(),
    }
    loop {
        let message = tokio::select! {
            biased;
            () = share.mailbox.released() => break,
            _ = beats.changed() => Message::Beat(share.link_watch.beat(*beats.borrow_and_update())),
            _ = links.changed() => match *links.borrow_and_update() {
                Some(_) => Message::Repeat(pb::Repeat {}),
                None => continue,
            },
            () = watchdog.probe_due() => Message::Repeat(pb::Repeat {}),
            order = share.mailbox.next() => Message::Order(spawned_worlds::with_devices(share, order)),
        };
        writer.send(pb::ToShepherd { message: Some(message) }).await?;
    }
    let release = pb::Order { kind: Some(order::Kind::Release(pb::Release::default())) };
    writer.send(pb::ToShepherd { message: Some(Message::Order(release)) }).await
}

/// Passes the shepherd's news to the coordinator. While there is no link the news is dropped,
/// because the shepherd repeats it on the next one.
async fn forward_news(
    share: &ShareSupervisor,
    mut reader: NewsReader,
    lost: &mut Option<Verdict>,
    watchdog: &Watchdog,
) {
    let mut links = share.link_watch.current.subscribe();
    let mut warned_of_unknown_news = false;
    while let Some(Ok(news)) = reader.next().await {
        let Some(kind) = news.kind else {
            // This is logged once, so that a shepherd cannot fill the agent's log.
            if !std::mem::replace(&mut warned_of_unknown_news, true) {
                tracing::warn!(share = %share.id, "ignoring news of an unknown kind from the shepherd");
            }
            continue;
        };
        match &kind {
            // Only the agent may say these.
            news::Kind::Broken(_) | news::Kind::Released(_) => continue,
            news::Kind::Report(report) => {
                if let Some(verdict) = node_lost_verdict(report)
                    && lost.replace(verdict.clone()).is_none()
                {
                    tokio::time::sleep(OWN_SIGNAL_DELAY).await;
                }
                spawned_worlds::free_ended(share, report);
                watchdog.heard_report(report.state().is_final());
            }
            _ => {}
        }
        let Some(link) = links.borrow_and_update().clone() else { continue };
        tokio::select! {
            biased;
            () = share.mailbox.released() => {}
            () = link.send_news(share.id, kind) => {}
            _ = links.changed() => {}
        }
    }
}

/// Finds the verdict with which a shepherd says that it gives up on this node.
///
/// Shepherds of protocol 1 can outlive an upgrade of their agent. They fill in `failure`, and later
/// ones fill in `failures`.
fn node_lost_verdict(report: &pb::Report) -> Option<&Verdict> {
    let listed = report.failures.iter().filter_map(|failure| failure.verdict.as_ref());
    report.failure.iter().chain(listed).find(|verdict| verdict.reason() == Reason::NodeLost)
}

#[cfg(test)]
mod tests {
    use mpictl_common::verdict;

    use super::*;

    #[test]
    fn a_lost_node_is_found_in_the_reports_of_both_protocols() {
        let lost = verdict::node_lost(&"n1".parse().unwrap(), "the lease ran out");
        let other = verdict::staging("the disk is full");
        let old =
            |verdict: &Verdict| pb::Report { failure: Some(verdict.clone()), ..Default::default() };
        let new = |verdicts: &[&Verdict]| {
            let failure =
                |it: &&Verdict| pb::Failure { verdict: Some((*it).clone()), ..Default::default() };
            pb::Report { failures: verdicts.iter().map(failure).collect(), ..Default::default() }
        };
        assert_eq!(node_lost_verdict(&old(&lost)), Some(&lost));
        assert_eq!(node_lost_verdict(&new(&[&other, &lost])), Some(&lost));
        assert_eq!(node_lost_verdict(&old(&other)), None);
        assert_eq!(node_lost_verdict(&new(&[&other])), None);
    }
}

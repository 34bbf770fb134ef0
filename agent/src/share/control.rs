//! The control connection to one shepherd: beats and orders go down it, and news comes up.

use std::io::{self, Write};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::StreamExt;
use mpictl_common::states::State;
use mpictl_proto::v1::to_shepherd::Message;
use mpictl_proto::v1::{self as pb, Reason, Verdict, news, order};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio_util::codec::{Encoder, FramedRead};

use super::Share;
use super::watchdog::Watchdog;
use mpictl_shepherd::frame::Codec;

/// Mesos sends SIGTERM to a task's whole tree at once. A shepherd's word that it is leaving waits
/// this long for ours, after which we say nothing, and the provider gives the true cause.
const OWN_SIGNAL_PATIENCE: Duration = Duration::from_millis(50);

type Reader = FramedRead<pipe::Receiver, Codec<pb::News>>;

/// Waits for room only when there is none. A socket that is always watched for it wakes the agent
/// each time the shepherd reads, which is a third of all that a barrier costs the agent.
struct Writer(std::os::unix::net::UnixStream);

fn split(socket: UnixStream) -> io::Result<(Reader, Writer)> {
    let socket = socket.into_std()?;
    let reader = pipe::Receiver::from_owned_fd_unchecked(socket.try_clone()?.into())?;
    Ok((FramedRead::new(reader, Codec::default()), Writer(socket)))
}

impl Writer {
    async fn send(&self, message: pb::ToShepherd) -> io::Result<()> {
        let mut bytes = BytesMut::new();
        Codec::<_>::default().encode(message, &mut bytes)?;
        // A real error comes back from the second try.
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

/// Returns when the shepherd hangs up, talks nonsense or hangs. `lost` is set to its verdict if it
/// says that it is leaving because its lease ran out.
pub async fn talk(
    share: &Share,
    socket: UnixStream,
    setup: Option<pb::ToShepherd>,
    lost: &mut Option<Verdict>,
) {
    let Ok((reader, writer)) = split(socket) else { return };
    let watchdog = Watchdog::default();
    let write = async {
        // After a failed write, the shepherd's last news is still there to be read.
        let _ = send_down(share, &writer, setup, &watchdog).await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = write => {}
        () = pass_up(share, reader, lost, &watchdog) => {}
        () = watchdog.hung(&share.mailbox) => {
            tracing::warn!(share = %share.id, "the shepherd does not answer, and will be killed");
        }
    }
}

async fn send_down(
    share: &Share,
    writer: &Writer,
    setup: Option<pb::ToShepherd>,
    watchdog: &Watchdog,
) -> io::Result<()> {
    let mut beats = share.signals.renewed_at_ms.subscribe();
    let mut links = share.signals.uplink.subscribe();
    match setup {
        Some(setup) => writer.send(setup).await?,
        None => beats.mark_changed(),
    }
    loop {
        let message = tokio::select! {
            biased;
            () = share.mailbox.released() => break,
            _ = beats.changed() => Message::Beat(pb::Beat { renewed_at_ms: *beats.borrow_and_update() }),
            _ = links.changed() => match *links.borrow_and_update() {
                Some(_) => Message::Repeat(pb::Repeat {}),
                None => continue,
            },
            () = watchdog.question() => Message::Repeat(pb::Repeat {}),
            order = share.mailbox.next() => Message::Order(order),
        };
        writer.send(pb::ToShepherd { message: Some(message) }).await?;
    }
    let release = pb::Order { kind: Some(order::Kind::Release(pb::Release {})) };
    writer.send(pb::ToShepherd { message: Some(Message::Order(release)) }).await
}

/// News that finds no link is dropped, since the next link brings a Repeat.
async fn pass_up(
    share: &Share,
    mut reader: Reader,
    lost: &mut Option<Verdict>,
    watchdog: &Watchdog,
) {
    let mut links = share.signals.uplink.subscribe();
    while let Some(Ok(news)) = reader.next().await {
        let ours =
            |kind: &news::Kind| matches!(kind, news::Kind::Broken(_) | news::Kind::Released(_));
        let Some(kind) = news.kind.filter(|kind| !ours(kind)) else { continue };
        if let news::Kind::Report(pb::Report { failure: Some(verdict), .. }) = &kind
            && verdict.reason() == Reason::NodeLost
            && lost.replace(verdict.clone()).is_none()
        {
            tokio::time::sleep(OWN_SIGNAL_PATIENCE).await;
        }
        if matches!(&kind, news::Kind::Report(report) if report.state().is_final()) {
            share.site.devices.give_back(share.id);
        }
        if let news::Kind::Report(report) = &kind {
            watchdog.heard_report(report.state().is_final());
        }
        let Some(uplink) = links.borrow_and_update().clone() else { continue };
        tokio::select! {
            biased;
            () = share.mailbox.released() => {}
            () = uplink.tell(share.id, kind) => {}
            _ = links.changed() => {}
        }
    }
}

//! Runs one of several coordinators that share an etcd: first as a standby, and then as the leader.
//!
//! A standby passes each connection on to the leader, byte for byte. So TLS runs from end to end, and a peer of any
//! release may dial any coordinator.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::task;
use mpictl_common::trust::{Address, Announcement, tls};
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::services::Services;
use super::state::State;
use super::{ServeError, listen};
use crate::etcd::{Candidate, Client, Coordinators, EtcdConfig};

/// The most connections that a standby passes on. Further ones wait in the backlog.
const MAX_PASSED_ON: usize = 32_768;
/// The time that each of the leader's hosts gets to answer, and that a peer gets to read a refusal.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause after `accept` fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A TLS record with the fatal alert "internal error". Peers take it to mean that nobody leads.
const NO_LEADER_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

/// Serves until `shutdown` returns, or until this coordinator has led and no longer does.
pub async fn serve(
    etcd: &EtcdConfig,
    mut state: State,
    services: Services<'_>,
    shutdown: impl Future<Output = ()>,
) -> Result<(), ServeError> {
    // Only a leader serves these, but a wrong address should not wait for a takeover to show.
    for (address, option) in
        [(services.config.web, "--web"), (services.config.metrics, "--metrics")]
    {
        address.map(|address| listen(address, option)).transpose()?;
    }
    let (client, own) =
        (Client::new(etcd).map_err(ServeError::EtcdFiles)?, services.address.clone());
    let mut candidate = Candidate::new(client.clone(), own.clone(), etcd.leader_timeout);
    let (mut coordinators, mut shutdown) = (candidate.coordinators(), pin!(shutdown));
    let wait_for_turn = async {
        let key = state.join(&mut candidate).await?;
        tracing::info!(bound = %services.bound, advertised = %own, "standing by");
        Ok::<_, ServeError>((key, candidate.campaign().await))
    };
    let (key, leadership) = tokio::select! {
        won = wait_for_turn => won?,
        never = pass_connections_on(&services.listener, &own, coordinators.clone()) => match never {},
        () = &mut shutdown => return Ok(()),
    };

    // The lease is renewed on a task of its own, since taking over a large state keeps this one busy.
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let held = leadership.clone();
    let renewals = task::spawn(async move {
        tokio::select! { never = candidate.keep_leading(&held) => match never {}, _ = stopped => {} }
        candidate.resign(&held).await;
    });
    let lead = async {
        let database = state.open_etcd(etcd, client, leadership.clone(), &key).await?;
        let term = database.term().await?;
        let announce = |coordinators: &Coordinators| Announcement {
            term,
            address: own.joined_with(&coordinators.known),
        };
        let first = announce(&coordinators.borrow_and_update());
        let serving = services.start(&state, key, database, Some(first)).await?;
        tracing::info!(term, "this coordinator leads");
        let trust = serving.trust.clone();
        let keep_announcing = async {
            while coordinators.changed().await.is_ok() {
                trust.announce(announce(&coordinators.borrow_and_update()));
            }
            pending().await
        };
        tokio::select! { failed = serving.run() => failed, never = keep_announcing => never }
    };
    let outcome = tokio::select! {
        biased;
        () = &mut shutdown => Ok(()),
        cause = leadership.lost() => Err(ServeError::Replaced(cause)),
        failed = lead => failed.map(|never| match never {}),
    };
    drop(stop);
    if !matches!(outcome, Err(ServeError::Replaced(_))) {
        let _ = renewals.await;
    }
    state.remove_working_copy();
    outcome
}

async fn pass_connections_on(
    listener: &TcpListener,
    own: &Address,
    coordinators: watch::Receiver<Coordinators>,
) -> Infallible {
    let room = Arc::new(Semaphore::new(MAX_PASSED_ON));
    loop {
        let slot = Arc::clone(&room).acquire_owned().await;
        let Ok((peer, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let connection = pass_on(peer, own.clone(), coordinators.clone());
        task::spawn(async move {
            connection.await;
            drop(slot);
        });
    }
}

/// Joins a peer to the leader, until either closes or the leader changes.
async fn pass_on(
    mut peer: TcpStream,
    own: Address,
    mut coordinators: watch::Receiver<Coordinators>,
) {
    let leader = coordinators.borrow_and_update().leader.clone();
    let copy_bytes = async {
        // The leader may be this coordinator's last process, or may list an address that every host has.
        let hosts =
            leader.iter().flat_map(Address::each).filter(|host| own.each().all(|it| it != *host));
        for host in Vec::from_iter(hosts) {
            if let Ok(Ok(mut leader)) = timeout(CONNECT_TIMEOUT, tls::open_socket(&host)).await {
                tls::tune(&peer)?;
                return copy_bidirectional(&mut peer, &mut leader).await.map(drop);
            }
        }
        peer.write_all(&NO_LEADER_ALERT).await?;
        // Closing with the peer's greeting unread would reset the connection before the alert is read.
        timeout(CONNECT_TIMEOUT, copy(&mut peer, &mut sink())).await?.map(drop)
    };
    tokio::select! {
        _ = copy_bytes => {}
        _ = coordinators.wait_for(|now| now.leader != leader) => {}
    }
}

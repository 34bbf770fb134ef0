//! Keeps a call to the coordinator open for as long as the client is attached to its job.

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use tokio::sync::watch;

use crate::client::Client;

/// Makes `call` again whenever it ends, and on each new connection in `clients`. It never returns.
pub async fn keep_calling<F: Future>(
    mut clients: watch::Receiver<Client>,
    call: impl Fn(Client) -> F,
) {
    let mut backoff = Backoff::default();
    loop {
        let mut client = clients.borrow_and_update().clone();
        let calls = async {
            loop {
                call(client.clone()).await;
                backoff.pause(LONGEST_PAUSE).await;
                // Heartbeats use another connection, so nobody else notices if this one breaks.
                if let Ok(connection) = client.route.connect().await {
                    client.transport = connection.transport;
                }
            }
        };
        tokio::select! { () = calls => {}, Ok(()) = clients.changed() => {} }
    }
}

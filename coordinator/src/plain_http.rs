//! Serves the web page or the metrics: plain HTTP, for a bounded number of unknown peers.

use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use mpictl_common::task;
use tokio::net::TcpListener;
use tower::ServiceExt;

use crate::connection_limit::ConnectionLimit;

const MAX_CONNECTIONS: usize = 256;
const GRACE: Duration = Duration::from_secs(2);
/// How long a connection may stay open. Each carries one request.
const LIFETIME: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// The pause after `accept` fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves `router` on `listener`. It never returns.
pub async fn serve(listener: TcpListener, router: Router) {
    let limit = ConnectionLimit::new(MAX_CONNECTIONS, GRACE, LIFETIME);
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(slot) = limit.acquire().await else { continue };
        let router = router.clone();
        let service = service_fn(move |request| router.clone().oneshot(request));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(socket), service);
        // A failure concerns only this peer, and a panic has been logged.
        task::spawn(async { drop(task::catch(slot.hold_while(connection)).await) });
    }
}

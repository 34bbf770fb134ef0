//! A connection that carries nothing, and only shows that the coordinator's process still exists.

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{copy, sink};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::certificate::role_and_name;
use super::{Credentials, dial};
use crate::transport::DialError;

/// How many keep-alive probes are sent within the timeout.
const PROBES: u32 = 8;
/// The least and the most time between probes that the kernel accepts.
const PROBE_INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(32_767));

/// An open connection to a coordinator. The peer's kernel keeps it open while that process is stopped.
pub struct IdleConnection(TlsStream<TcpStream>);

impl IdleConnection {
    /// Makes one try at a connection, which breaks once the peer's host has not answered for `timeout`.
    pub async fn open(credentials: &Credentials, timeout: Duration) -> Result<Self, DialError> {
        let (address, identity) = (&credentials.current_address(), credentials.identity());
        let stream = dial::open_tls(address, credentials.tls(), role_and_name(&identity).1).await?;
        let interval = (timeout / PROBES).clamp(PROBE_INTERVALS.0, PROBE_INTERVALS.1);
        let socket = SockRef::from(stream.get_ref().0);
        socket
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))
            .and_then(|()| socket.set_tcp_user_timeout(Some(timeout)))
            .map_err(|error| DialError::Unreachable {
                address: address.to_string(),
                cause: error.to_string(),
            })?;
        Ok(Self(stream))
    }

    /// Waits until the connection is closed or broken.
    pub async fn closed(mut self) {
        let _ = copy(&mut self.0, &mut sink()).await;
    }
}

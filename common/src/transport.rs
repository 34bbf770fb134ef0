//! Carries gRPC calls to a coordinator. Clients are built on [`Transport`], so the same code talks
//! over TLS, over a Unix socket, or straight into a coordinator in its own process.

use std::path::PathBuf;
use std::sync::Arc;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::body::Body;
use tonic::transport::Endpoint;
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt};

use crate::trust::{self, Credentials};

/// The largest message that clients and agents accept. The status of a million ranks fits in it.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The HTTP/2 flow-control window of one stream, at both ends.
pub const STREAM_WINDOW: u32 = 1 << 20;

/// The HTTP/2 flow-control window of a connection. It is far above the stream window, so that
/// stalled streams do not hold up the others.
pub const CONNECTION_WINDOW: u32 = 1 << 30;

/// The largest HTTP/2 frame that each end takes from an authenticated peer. Each frame costs a write, and this
/// is as much as TLS takes at once.
pub const MAX_HTTP2_FRAME: u32 = 64 << 10;

/// One connection. Clones share it, and it closes with the last of them and their calls.
pub type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, tonic::Status>;

/// Turns a tonic channel or a set of routes into a [`Transport`].
pub fn boxed<S>(service: S) -> Transport
where
    S: Service<http::Request<Body>, Response = http::Response<Body>>
        + Clone
        + Send
        + Sync
        + 'static,
    S::Error: Into<tower::BoxError>,
    S::Future: Send + 'static,
{
    BoxCloneSyncService::new(service.map_err(|error| tonic::Status::from_error(error.into())))
}

/// A way to make new connections to one coordinator.
#[derive(Clone)]
pub enum Route {
    /// Mutual TLS, to the address in the credentials or through their tunnel.
    Tls(Arc<Credentials>),
    /// The socket of a `run` that holds its own coordinator.
    Unix(PathBuf),
    /// Direct calls of a coordinator in this process.
    InProcess(Transport),
}

/// Whether a dial waits to hear that the coordinator has accepted our certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Acceptance {
    Awaited,
    /// This saves a round trip. A refusal then looks like a broken connection, and only a dial that awaits
    /// it tells the cause.
    Presumed,
}

/// A new connection to a coordinator.
pub struct Connection {
    pub transport: Transport,
    /// Our end of a TCP connection: the one address of this host that is known to work.
    pub local_address: Option<std::net::IpAddr>,
    /// The coordinator's end of a TCP connection.
    pub remote_address: Option<std::net::IpAddr>,
}

/// Why a connection or an enrolment failed.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The coordinator did not answer. Trying again may help.
    #[error("cannot reach the coordinator at {address}: {cause}")]
    Unreachable { address: String, cause: String },
    /// One end does not accept the other, and trying again will not help, unless a clock is to
    /// blame. See [`Self::may_pass`].
    #[error("cannot join the coordinator at {address}: {cause}")]
    Refused { address: String, cause: String },
    /// Another key holds our node name. If that agent has no state directory, trying again helps
    /// once it is `LOST`.
    #[error(
        "cannot join the coordinator at {address}: the node name {name} is bound to another key; \
         choose another --name, or wait until that node is LOST if it has no state directory"
    )]
    NameTaken { address: String, name: String },
}

pub(crate) const REVOKED: &str = "an admin has revoked our certificate; to join again, delete the profile or the \
    agent's credentials.toml and get a new token";

// The refusals that a wrong clock can cause.
pub(crate) const COORDINATOR_OUT_OF_DATE: &str = "the clocks differ: its certificate is not valid at this \
    machine's time; set both clocks right";
pub(crate) const EXPIRED_ONLY_THERE: &str = "the clocks differ: our certificate is valid at this machine's \
    time, and not at the coordinator's; set both clocks right";
pub(crate) const EXPIRED: &str = "our certificate has expired; if the clocks are right, get a new token or \
    profile from an admin";

impl DialError {
    /// Whether the same dial may work later: the coordinator is out of reach, or the refusal rests
    /// on a clock, which may be wrong.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Unreachable { .. } => true,
            Self::Refused { cause, .. } => {
                [COORDINATOR_OUT_OF_DATE, EXPIRED_ONLY_THERE, EXPIRED].contains(&cause.as_str())
            }
            Self::NameTaken { .. } => false,
        }
    }

    /// Whether the coordinator refused us because an admin has revoked our certificate.
    pub fn is_revoked(&self) -> bool {
        matches!(self, Self::Refused { cause, .. } if cause == REVOKED)
    }
}

impl Route {
    /// Makes one try at a new connection.
    pub async fn connect(&self) -> Result<Connection, DialError> {
        self.connect_with(Acceptance::Awaited).await
    }

    /// Does the same, and may return before the coordinator has accepted us.
    pub async fn connect_with(&self, acceptance: Acceptance) -> Result<Connection, DialError> {
        let transport = match self {
            Self::Tls(credentials) => return trust::connect_with(credentials, acceptance).await,
            Self::InProcess(transport) => transport.clone(),
            Self::Unix(path) => {
                let socket = path.clone();
                let connector = tower::service_fn(move |_| {
                    let socket = socket.clone();
                    async move { UnixStream::connect(socket).await.map(TokioIo::new) }
                });
                let channel =
                    endpoint().connect_with_connector(connector).await.map_err(|error| {
                        DialError::Unreachable {
                            address: self.to_string(),
                            cause: error.to_string(),
                        }
                    })?;
                boxed(channel)
            }
        };
        Ok(Connection { transport, local_address: None, remote_address: None })
    }
}

/// Shows the coordinator's address, for messages.
impl std::fmt::Display for Route {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tls(credentials) => credentials.current_address().fmt(formatter),
            Self::Unix(path) => path.display().fmt(formatter),
            Self::InProcess(_) => formatter.write_str("this process"),
        }
    }
}

/// Returns the HTTP/2 settings of a channel. Its address is never used, because the route brings
/// its own connector.
fn endpoint() -> Endpoint {
    Endpoint::from_static("http://coordinator")
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
}

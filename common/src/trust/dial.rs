//! Makes one TLS connection to a coordinator, and says plainly why when it cannot.
//!
//! A connection is returned only when we have accepted the coordinator, and [`Acceptance`] says whether
//! it must have accepted us. It never reconnects: once it breaks, its calls fail with `UNAVAILABLE`, and
//! the caller dials again.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::OptionFuture;
use http::uri::{Authority, Scheme, Uri};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription as Alert, CertificateError, ClientConfig, Error};
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::Status;
use tonic::body::Body;

use super::address::Host;
use super::announcement::Listener;
use super::certificate::{SERVER_NAME, role_and_name};
use super::{Address, ByteStream, Credentials, Tunnel, tls};
use crate::task;
use crate::transport::{
    Acceptance, CONNECTION_WINDOW, COORDINATOR_OUT_OF_DATE, Connection, DialError, EXPIRED,
    EXPIRED_ONLY_THERE, MAX_HTTP2_FRAME, STREAM_WINDOW, Transport, boxed,
};
use crate::units::show_duration;

/// The time that one host gets for its look-up, connection and handshake together.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long one candidate is tried alone before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

/// The pause before a candidate that could not be reached is tried again, while another is silent.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// How often a connection that gets no answer is tried afresh. The kernel repeats a lost SYN ever
/// more slowly, and would miss a network that is repaired just in time.
const SYN_INTERVAL: Duration = Duration::from_secs(1);

/// How long a tunnel may be quiet before it is pinged, and how long the answer may then take. They do
/// the work of TCP's keep-alive, and stop proxies on the way from closing an idle connection.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(80);

const NO_LEADER: &str =
    "a standby answers, but no coordinator leads; if this lasts, check that etcd has a quorum";

/// Why one try failed. Later variants tell the user more, and the greatest is the one that is
/// reported.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Failure {
    Dns(String),
    Unreachable(String),
    NoLeader,
    Refused(String),
    NameTaken,
}

impl Failure {
    fn into_error(self, address: &Address, name: &str) -> DialError {
        let address = address.to_string();
        match self {
            Self::Dns(cause) | Self::Unreachable(cause) => {
                DialError::Unreachable { address, cause }
            }
            Self::NoLeader => DialError::Unreachable { address, cause: NO_LEADER.into() },
            Self::Refused(cause) => DialError::Refused { address, cause },
            Self::NameTaken => DialError::NameTaken { address, name: name.to_owned() },
        }
    }
}

pub(crate) async fn connect(credentials: &Credentials) -> Result<Connection, DialError> {
    connect_with(credentials, Acceptance::Awaited).await
}

pub(crate) async fn connect_with(
    credentials: &Credentials,
    acceptance: Acceptance,
) -> Result<Connection, DialError> {
    let identity = credentials.identity();
    let (tunnel, name) = (credentials.tunnel.as_ref(), role_and_name(&identity).1);
    let listener = Some(Listener::new(credentials));
    let handshake = Handshake { config: credentials.tls(), acceptance };
    match dial(&credentials.current_address(), tunnel, handshake, name, listener).await {
        Err(DialError::Refused { address, cause })
            if cause == EXPIRED && credentials.expires() > SystemTime::now() =>
        {
            Err(DialError::Refused { address, cause: EXPIRED_ONLY_THERE.into() })
        }
        dialled => dialled,
    }
}

/// Connects through the tunnel, or else to the first of the address's hosts that answers. `name` is
/// our own, and is used only in the error that says it is taken.
pub(super) async fn dial(
    address: &Address,
    tunnel: Option<&Tunnel>,
    handshake: Handshake,
    name: &str,
    listener: Option<Listener>,
) -> Result<Connection, DialError> {
    let connection = match tunnel {
        Some(tunnel) => dial_tunnel(tunnel, handshake).await,
        None => dial_hosts(address, handshake, listener).await,
    };
    connection.map_err(|failure| failure.into_error(address, name))
}

/// Opens a TLS connection to the first of the address's hosts that answers, and speaks nothing over it.
pub(super) async fn open_tls(
    address: &Address,
    config: Arc<ClientConfig>,
    name: &str,
) -> Result<TlsStream<TcpStream>, DialError> {
    first_host(address, config.into()).await.map_err(|failure| failure.into_error(address, name))
}

async fn first_host(
    address: &Address,
    handshake: Handshake,
) -> Result<TlsStream<TcpStream>, Failure> {
    first_of(address.hosts(), |host| dial_host(host.clone(), handshake.clone())).await
}

async fn dial_hosts(
    address: &Address,
    handshake: Handshake,
    listener: Option<Listener>,
) -> Result<Connection, Failure> {
    let stream = first_host(address, handshake).await?;
    let ip =
        |end: io::Result<SocketAddr>| end.map(|it| Some(it.ip().to_canonical())).map_err(explain);
    let socket = stream.get_ref().0;
    let (local_address, remote_address) = (ip(socket.local_addr())?, ip(socket.peer_addr())?);
    let transport = match listener {
        Some(listener) => {
            speak_http2(listener.guard(stream), None).await.map(|it| listener.listen_on(it))
        }
        None => speak_http2(stream, None).await,
    };
    let transport = transport.map_err(explain)?;
    Ok(Connection { transport, local_address, remote_address })
}

async fn dial_tunnel(tunnel: &Tunnel, handshake: Handshake) -> Result<Connection, Failure> {
    let connect = async {
        let stream = tunnel.open().await.map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => Failure::Refused(error.to_string()),
            _ => Failure::Unreachable(error.to_string()),
        })?;
        let stream = handshake.make(stream).await.map_err(explain)?;
        speak_http2(stream, Some(PING_INTERVAL)).await.map_err(explain)
    };
    let transport =
        timeout(DIAL_TIMEOUT, connect).await.map_err(|_| Failure::Unreachable(silence()))??;
    Ok(Connection { transport, local_address: None, remote_address: None })
}

fn silence() -> String {
    format!("no answer within {}", show_duration(DIAL_TIMEOUT))
}

/// Tries the candidates one after another, each with a head start on the next. Returns the first success, or else the
/// failure that tells the user most. While a silent one is still waited for, those that could not be reached are
/// tried again: a standby may have taken over from it.
async fn first_of<C, T: Send + 'static, F>(
    candidates: &[C],
    attempt: impl Fn(&C) -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>> + Send + 'static,
{
    let start = |index: usize, pause: Option<Duration>| {
        let attempt = attempt(&candidates[index]);
        async move {
            OptionFuture::from(pause.map(sleep)).await;
            (index, attempt.await)
        }
    };
    let (mut waiting, mut running, mut failed) =
        (0..candidates.len(), JoinSet::new(), BTreeSet::new());
    let mut worst = Failure::Dns("DNS has no address for it".into());
    while failed.len() < candidates.len() {
        running.extend(waiting.next().map(|index| start(index, None)));
        tokio::select! {
            Some(ended) = running.join_next() => match ended {
                Ok((_, Ok(success))) => return Ok(success),
                Ok((index, Err(failure))) => {
                    if matches!(failure, Failure::Unreachable(_) | Failure::NoLeader) {
                        running.spawn(start(index, Some(RETRY_PAUSE)));
                    }
                    failed.insert(index);
                    worst = worst.max(failure);
                }
                Err(error) => return Err(worst.max(Failure::Unreachable(error.to_string()))),
            },
            () = sleep(HEAD_START), if !waiting.is_empty() => {}
        }
    }
    Err(worst)
}

async fn dial_host(host: Host, handshake: Handshake) -> Result<TlsStream<TcpStream>, Failure> {
    let deadline = tokio::time::Instant::now() + DIAL_TIMEOUT;
    let dns = |cause| Failure::Dns(format!("DNS cannot resolve {} ({cause})", host.name));
    let found = timeout(DIAL_TIMEOUT, task::lookup_host(&host.name, host.port))
        .await
        .map_err(|_| dns(silence()))?
        .map_err(|error| {
            dns(error.to_string().replace("failed to lookup address information: ", ""))
        })?;
    let attempt = |&address: &SocketAddr| {
        let handshake = handshake.clone();
        let connect = async move {
            let socket = open_socket(address).await?;
            tls::tune(&socket)?;
            handshake.make(socket).await
        };
        async move {
            match tokio::time::timeout_at(deadline, connect).await {
                Ok(stream) => stream.map_err(explain),
                Err(_) => Err(Failure::Unreachable(silence())),
            }
        }
    };
    first_of(&found, attempt).await
}

/// Opens a TCP connection, with a fresh try in each `SYN_INTERVAL`. The first try stays open beside
/// the later ones, in case the network is only slow.
async fn open_socket(address: SocketAddr) -> io::Result<TcpStream> {
    let afresh = async {
        sleep(SYN_INTERVAL).await;
        loop {
            if let Ok(answer) = timeout(SYN_INTERVAL, TcpStream::connect(address)).await {
                return answer;
            }
        }
    };
    tokio::select! {
        biased;
        answer = TcpStream::connect(address) => answer,
        answer = afresh => answer,
    }
}

/// Our side of a TLS handshake.
#[derive(Clone)]
pub(super) struct Handshake {
    config: Arc<ClientConfig>,
    acceptance: Acceptance,
}

impl From<Arc<ClientConfig>> for Handshake {
    fn from(config: Arc<ClientConfig>) -> Self {
        Self { config, acceptance: Acceptance::Awaited }
    }
}

impl Handshake {
    async fn make<S: ByteStream>(self, socket: S) -> io::Result<TlsStream<S>> {
        let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
        let mut stream = TlsConnector::from(self.config).connect(name, socket).await?;
        // In TLS 1.3 the server judges our certificate after our side of the handshake has ended.
        // What it sends next is either an alert or its HTTP/2 settings.
        if self.acceptance == Acceptance::Awaited && stream.fill_buf().await?.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(stream)
    }
}

/// Turns an error of TCP or TLS into a cause and a remedy for the user.
fn explain(error: io::Error) -> Failure {
    use CertificateError::{ExpiredContext, NotValidYetContext};
    let Some(tls) = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) else {
        return Failure::Unreachable(match error.kind() {
            io::ErrorKind::ConnectionRefused => "connection refused; is it running?".into(),
            io::ErrorKind::UnexpectedEof => "it closed the connection during the handshake".into(),
            _ => error.to_string(),
        });
    };
    let cause = match tls {
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "its CA is not the pinned one; check the address, or get a token or profile of this cluster"
        }
        Error::InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. }) => {
            COORDINATOR_OUT_OF_DATE
        }
        Error::InvalidCertificate(_) => {
            "its certificate is not that of this cluster's coordinator; check the address"
        }
        Error::AlertReceived(Alert::AccessDenied) => return Failure::NameTaken,
        Error::AlertReceived(Alert::InternalError) => return Failure::NoLeader,
        Error::AlertReceived(Alert::CertificateRevoked) => crate::transport::REVOKED,
        Error::AlertReceived(Alert::CertificateExpired) => EXPIRED,
        Error::AlertReceived(
            Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::DecryptError
            | Alert::UnsupportedCertificate
            | Alert::CertificateUnknown,
        ) => "it does not accept our certificate; get a new token or profile from an admin",
        other => {
            let cause =
                format!("what answers there does not speak its TLS ({other}); check the port");
            return Failure::Unreachable(cause);
        }
    };
    Failure::Refused(cause.to_owned())
}

async fn speak_http2(
    stream: impl ByteStream + 'static,
    ping_interval: Option<Duration>,
) -> io::Result<Transport> {
    let (sender, driver) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(ping_interval)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_HTTP2_FRAME)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    // If the connection fails, each of its calls gets the error.
    task::spawn(async { drop(driver.await) });
    Ok(boxed(tower::service_fn(move |request| call(sender.clone(), request))))
}

async fn call(
    mut sender: http2::SendRequest<Body>,
    mut request: http::Request<Body>,
) -> Result<http::Response<Body>, Status> {
    let mut uri = std::mem::take(request.uri_mut()).into_parts();
    uri.scheme = Some(Scheme::HTTPS);
    uri.authority = Some(Authority::from_static(SERVER_NAME));
    *request.uri_mut() =
        Uri::from_parts(uri).map_err(|error| Status::internal(error.to_string()))?;
    match sender.send_request(request).await {
        Ok(response) => Ok(response.map(Body::new)),
        Err(error) => Err(Status::unavailable(format!("the connection was lost ({error})"))),
    }
}

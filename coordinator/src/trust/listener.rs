//! The gRPC port. Each connection is TLS 1.3; its certificate, if it has one, gives the identity
//! that every request on it carries. One without a certificate reaches only enrolment and health.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use mpictl_common::identity::Identity;
use mpictl_common::ids::NodeName;
use mpictl_common::transport::{CONNECTION_WINDOW, STREAM_WINDOW};
use mpictl_common::trust::certificate::Principal;
use mpictl_common::trust::{Key, KeyHash, tls};
use rustls::server::WebPkiClientVerifier;
use rustls::{Error, RootCertStore, ServerConfig};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::lobby::{Lobby, Seat};
use super::members::Members;
use super::{Trust, TrustError};

/// Room for every agent to dial at once; the kernel caps it at `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// Past this many handshakes, connections wait in the backlog, and stalled ones make way for them.
const MAX_HANDSHAKES: usize = 4096;
/// Half of a dialler's patience. With much less, a crowd of real agents on busy CPUs displaces itself.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for connections without a certificate, whose enrolments may queue for the disk.
const MAX_STRANGERS: usize = 4096;
const STRANGER_GRACE: Duration = Duration::from_secs(5);
/// A connection without a certificate is closed after this long, and has little room meanwhile.
const STRANGER_LIFE: Duration = Duration::from_secs(30);
const STRANGER_WINDOW: u32 = 64 << 10;
const STRANGER_STREAMS: u32 = 4;
/// Calls open at once on one connection. An agent has one for each share with output.
const MAX_STREAMS: u32 = 16_384;
/// The coordinator's own certificate is made afresh for the first connection after this long.
const REISSUE: Duration = Duration::from_secs(86_400);
/// Accepting fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How many stalled connections of each kind then give their descriptors up.
const EVICTIONS_PER_PAUSE: usize = 64;

enum Peer {
    Member(Principal),
    Stranger(Seat),
}

/// What all connections to one port share.
struct Port {
    trust: Trust,
    routes: Routes,
    stranger_routes: Routes,
    strangers: Lobby,
}

impl Trust {
    /// An IPv6 address takes IPv4 connections too.
    pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        TcpListener::from_std(socket.into())
    }

    /// Returns only if no certificate can be made for the coordinator.
    pub async fn serve(&self, listener: TcpListener, routes: Routes) -> TrustError {
        let refuse = || async {
            Status::unauthenticated("this call needs a client certificate").into_http::<Body>()
        };
        let public =
            self.add_public_services(Routes::default()).into_axum_router().fallback(refuse);
        let port = Arc::new(Port {
            trust: self.clone(),
            routes: routes.prepare(),
            stranger_routes: Routes::from(public).prepare(),
            strangers: Lobby::new(MAX_STRANGERS, STRANGER_GRACE, STRANGER_LIFE),
        });
        let handshakes = Lobby::new(MAX_HANDSHAKES, HANDSHAKE_GRACE, HANDSHAKE_TIMEOUT);
        let mut issued: Option<(Instant, TlsAcceptor)> = None;
        let mut failing = false;
        loop {
            let acceptor = match issued
                .take()
                .filter(|(at, _)| at.elapsed() < REISSUE)
                .map_or_else(|| self.issue(), Ok)
            {
                Ok(current) => issued.insert(current).1.clone(),
                Err(error) => return error,
            };
            let Ok(accepted) = timeout(REISSUE, listener.accept()).await else { continue };
            match (std::mem::replace(&mut failing, accepted.is_err()), accepted) {
                (_, Ok((socket, peer))) => {
                    let Ok(seat) = handshakes.enter().await else { continue };
                    let connection = port.clone().converse(seat, acceptor, socket, peer);
                    tokio::spawn(async move {
                        if let Err(error) = connection.await {
                            tracing::debug!(%peer, %error, "connection ended");
                        }
                    });
                }
                (was_failing, Err(error)) => {
                    if !was_failing {
                        tracing::warn!(%error, "cannot accept connections");
                    }
                    for _ in 0..EVICTIONS_PER_PAUSE {
                        handshakes.make_room();
                        port.strangers.make_room();
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    fn issue(&self) -> Result<(Instant, TlsAcceptor), TrustError> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der())?;
        let signed = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
            .build()
            .map_err(|error| Error::General(error.to_string()))?;
        let key = Key::generate()?;
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(tls::VERSIONS)?
            .with_client_cert_verifier(Arc::new(Members {
                signed,
                ledger: Arc::clone(&self.ledger),
            }))
            .with_single_cert(self.authority.server_chain(&key)?, key.expose_der())?;
        config.alpn_protocols = vec![tls::ALPN.to_vec()];
        config.send_tls13_tickets = 0;
        Ok((Instant::now(), Arc::new(config).into()))
    }
}

impl Port {
    async fn converse(
        self: Arc<Self>,
        seat: Seat,
        acceptor: TlsAcceptor,
        socket: TcpStream,
        address: SocketAddr,
    ) -> Result<(), tower::BoxError> {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        tls::tune(&socket)?;
        // A stranger keeps its first seat until it has the second, so it is always counted.
        let admission = async {
            let stream = acceptor.accept(socket).await?;
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let peer = match certificate.and_then(Principal::read) {
                Some(principal) => Peer::Member(principal),
                None => Peer::Stranger(self.strangers.enter().await?),
            };
            Ok::<_, tower::BoxError>((stream, peer))
        };
        let (stream, peer) = seat.during(Box::pin(admission)).await??;
        let mut http = http2::Builder::new(TokioExecutor::new());
        match peer {
            Peer::Stranger(seat) => {
                http.initial_stream_window_size(STRANGER_WINDOW)
                    .initial_connection_window_size(STRANGER_WINDOW)
                    .max_concurrent_streams(STRANGER_STREAMS);
                let service = service_fn(|request| answer(&self.stranger_routes, address, request));
                Ok(seat.during(http.serve_connection(TokioIo::new(stream), service)).await??)
            }
            Peer::Member(Principal { identity, key, .. }) => {
                let revoked = self.trust.ledger.standing(&identity, key).ok_or("it was revoked")?;
                let tenure = match &identity {
                    Identity::Node(node) => Some(self.claim(node, key).await?),
                    Identity::Admin(_) | Identity::User(_) => None,
                };
                let _present = tenure.is_none().then(|| self.trust.users.subscribe());
                let unbound = async {
                    match tenure {
                        Some(tenure) => tenure.await,
                        None => std::future::pending().await,
                    }
                };
                http.initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .max_concurrent_streams(MAX_STREAMS);
                let service =
                    service_fn(|request| self.answer_member(&identity, key, address, request));
                tokio::select! {
                    biased;
                    () = revoked => Err("its certificate was revoked".into()),
                    () = unbound => Err("the node's name was freed".into()),
                    ended = http.serve_connection(TokioIo::new(stream), service) => Ok(ended?),
                }
            }
        }
    }

    fn answer_member(
        &self,
        identity: &Identity,
        key: KeyHash,
        address: SocketAddr,
        mut request: http::Request<Incoming>,
    ) -> impl Future<Output = Answer> + use<> {
        request.extensions_mut().insert(identity.clone());
        request.extensions_mut().insert(key);
        let (audit, who, method) =
            (self.trust.audit.clone(), identity.clone(), request.uri().clone());
        let answer = answer(&self.routes, address, request);
        async move {
            let Ok(response) = answer.await;
            if let Some(refusal) = response
                .extensions()
                .get::<Status>()
                .filter(|it| it.code() == tonic::Code::PermissionDenied)
            {
                audit.record(who, "refused", format!("{}: {}", method.path(), refusal.message()));
            }
            Ok(response)
        }
    }

    /// Takes a node's name back if it is free. The future ends when the name is freed again.
    async fn claim(
        &self,
        node: &NodeName,
        key: KeyHash,
    ) -> Result<impl Future<Output = ()> + use<>, tower::BoxError> {
        if self.trust.ledger.holder(node).is_none() {
            let node = node.clone();
            self.trust.with_ledger(move |ledger| ledger.bind(&node, key)).await?;
        }
        let lost = "the node's name changed hands during the handshake";
        Ok(self.trust.ledger.tenure(node, key).ok_or(lost)?)
    }
}

type Answer = Result<http::Response<Body>, std::convert::Infallible>;

fn answer(
    routes: &Routes,
    address: SocketAddr,
    mut request: http::Request<Incoming>,
) -> impl Future<Output = Answer> + use<> {
    request.extensions_mut().insert(address);
    routes.clone().oneshot(request.map(Body::new))
}

//! Serves the gRPC port. Each connection is TLS 1.3, and its certificate gives the identity that
//! every request on it carries. An anonymous connection, which has no certificate, reaches only
//! enrolment and health.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use mpictl_common::identity::Identity;
use mpictl_common::ids::NodeName;
use mpictl_common::task;
use mpictl_common::transport::{CONNECTION_WINDOW, MAX_HTTP2_FRAME, STREAM_WINDOW};
use mpictl_common::trust::certificate::Principal;
use mpictl_common::trust::{Announcement, Key, KeyHash, tls};
use rustls::server::WebPkiClientVerifier;
use rustls::{Error, RootCertStore, ServerConfig};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::client_verifier::ClientVerifier;
use super::{Trust, TrustError, front_runtime};
use crate::clock;
use crate::connection_limit::{ConnectionLimit, Slot};

/// The listen backlog, with room for every agent to dial at once. The kernel caps it at
/// `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// Past this many handshakes, connections wait in the backlog, and stalled ones make way for them.
const MAX_HANDSHAKES: usize = 4096;
/// How long a handshake is safe from being displaced: half of a peer's timeout for connecting. With
/// much less, many real agents on busy CPUs displace each other.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The same kind of limit for anonymous connections, whose enrolments may queue for the disk.
const MAX_ANONYMOUS: usize = 4096;
const ANONYMOUS_GRACE: Duration = Duration::from_secs(5);
/// An anonymous connection is closed after this long. Meanwhile it has a small window and few
/// streams.
const ANONYMOUS_LIFETIME: Duration = Duration::from_secs(30);
const ANONYMOUS_WINDOW: u32 = 64 << 10;
const ANONYMOUS_STREAMS: u32 = 4;
/// How many calls one connection may have open. An agent has one for each share with output.
const MAX_STREAMS: u32 = 16_384;
/// The coordinator's own certificate is made afresh once the clock has moved this far, forwards or
/// backwards.
const REISSUE_INTERVAL: Duration = Duration::from_secs(86_400);
/// The pause after `accept` fails. It fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How many stalled connections of each kind are closed in that pause, to free descriptors.
const EVICTIONS_PER_PAUSE: usize = 64;

enum Peer {
    Certified(Principal),
    Anonymous(Slot),
}

/// What all connections to one port share.
struct Port {
    trust: Trust,
    routes: Routes,
    anonymous_routes: Routes,
    anonymous: ConnectionLimit,
    /// Where nodes' connections run, if not where they are accepted.
    node_runtime: Option<Handle>,
}

impl Trust {
    /// Opens a TCP port with a large backlog. An IPv6 address takes IPv4 connections too.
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

    /// Serves `routes` to peers with a certificate, and enrolment to anyone. It returns only if no
    /// certificate can be made for the coordinator.
    pub async fn serve(&self, listener: TcpListener, routes: Routes) -> TrustError {
        self.accept(listener, routes, None).await
    }

    pub(super) async fn accept(
        &self,
        listener: TcpListener,
        routes: Routes,
        node_runtime: Option<Handle>,
    ) -> TrustError {
        let refuse = || async {
            Status::unauthenticated("this call needs a client certificate").into_http::<Body>()
        };
        let public =
            self.add_public_services(Routes::default()).into_axum_router().fallback(refuse);
        let port = Arc::new(Port {
            trust: self.clone(),
            routes: routes.prepare(),
            anonymous_routes: Routes::from(public).prepare(),
            anonymous: ConnectionLimit::new(MAX_ANONYMOUS, ANONYMOUS_GRACE, ANONYMOUS_LIFETIME),
            node_runtime,
        });
        let handshakes = ConnectionLimit::new(MAX_HANDSHAKES, HANDSHAKE_GRACE, HANDSHAKE_TIMEOUT);
        let mut issued: Option<(SystemTime, TlsAcceptor)> = None;
        let mut failing = false;
        loop {
            let accepted = listener.accept().await;
            let acceptor = match issued
                .take()
                .filter(|(at, _)| !clock::has_moved(*at, REISSUE_INTERVAL))
                .map_or_else(|| self.new_acceptor(), Ok)
            {
                Ok(current) => issued.insert(current).1.clone(),
                Err(error) => return error,
            };
            match (std::mem::replace(&mut failing, accepted.is_err()), accepted) {
                (_, Ok((socket, peer))) => {
                    let Ok(slot) = handshakes.acquire().await else { continue };
                    spawn_connection(
                        peer,
                        Box::pin(port.clone().admit(slot, acceptor, socket, peer)),
                    );
                }
                (was_failing, Err(error)) => {
                    if !was_failing {
                        tracing::warn!(%error, "cannot accept connections");
                    }
                    for _ in 0..EVICTIONS_PER_PAUSE {
                        handshakes.evict_one();
                        port.anonymous.evict_one();
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Makes a new key and certificate for the coordinator, and the TLS settings that use them.
    fn new_acceptor(&self) -> Result<(SystemTime, TlsAcceptor), TrustError> {
        let made_at = SystemTime::now();
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der())?;
        let signed = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
            .build()
            .map_err(|error| Error::General(error.to_string()))?;
        let key = Key::generate()?;
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(tls::VERSIONS)?
            .with_client_cert_verifier(Arc::new(ClientVerifier {
                signed,
                ledger: Arc::clone(&self.ledger),
            }))
            .with_single_cert(self.authority.server_chain(&key)?, key.expose_der())?;
        config.alpn_protocols = vec![tls::ALPN.to_vec()];
        config.send_tls13_tickets = 0;
        Ok((made_at, Arc::new(config).into()))
    }
}

/// Runs one stage of a connection on a task of its own. A panic ends only that connection, and is logged.
fn spawn_connection(peer: SocketAddr, stage: BoxFuture<'static, Result<(), tower::BoxError>>) {
    task::spawn(async move {
        if let Ok(Err(error)) = task::catch(stage).await {
            tracing::debug!(%peer, %error, "connection ended");
        }
    });
}

impl Port {
    /// Does the handshake, and has the connection served.
    async fn admit(
        self: Arc<Self>,
        slot: Slot,
        acceptor: TlsAcceptor,
        socket: TcpStream,
        address: SocketAddr,
    ) -> Result<(), tower::BoxError> {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        tls::tune(&socket)?;
        // An anonymous peer keeps its handshake slot until it has the other, so it is always counted.
        let admission = async {
            let stream = acceptor.accept(socket).await?;
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let peer = match certificate.and_then(Principal::read) {
                Some(principal) => Peer::Certified(principal),
                None => Peer::Anonymous(self.anonymous.acquire().await?),
            };
            Ok::<_, tower::BoxError>((stream, peer))
        };
        let (mut stream, peer) = slot.hold_while(Box::pin(admission)).await??;
        let is_node =
            matches!(peer, Peer::Certified(Principal { identity: Identity::Node(_), .. }));
        let runtime = self.node_runtime.clone().filter(|_| is_node);
        let inside = runtime.as_ref().map(Handle::enter);
        if inside.is_some() {
            front_runtime::take_over(stream.get_mut().0)?;
        }
        spawn_connection(address, Box::pin(self.serve(Box::new(stream), peer, address)));
        Ok(())
    }

    /// Serves one connection until it closes or its peer loses its rights.
    async fn serve(
        self: Arc<Self>,
        stream: Box<TlsStream<TcpStream>>,
        peer: Peer,
        address: SocketAddr,
    ) -> Result<(), tower::BoxError> {
        let mut http = http2::Builder::new(TokioExecutor::new());
        match peer {
            Peer::Anonymous(slot) => {
                http.initial_stream_window_size(ANONYMOUS_WINDOW)
                    .initial_connection_window_size(ANONYMOUS_WINDOW)
                    .max_concurrent_streams(ANONYMOUS_STREAMS);
                let service =
                    service_fn(|request| answer(&self.anonymous_routes, address, request));
                Ok(slot
                    .hold_while(Box::pin(http.serve_connection(TokioIo::new(stream), service)))
                    .await??)
            }
            Peer::Certified(Principal { identity, key, .. }) => {
                let revoked =
                    self.trust.ledger.watch_certificate(&identity, key).ok_or("it was revoked")?;
                let binding = match &identity {
                    Identity::Node(node) => Some(self.claim_name(node, key).await?),
                    Identity::Admin(_) | Identity::User(_) => None,
                };
                let _present = binding.is_none().then(|| self.trust.users.subscribe());
                self.trust.has_had_user.send_modify(|has| *has |= binding.is_none());
                let unbound = async {
                    match binding {
                        Some(binding) => binding.await,
                        None => std::future::pending().await,
                    }
                };
                http.initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .max_frame_size(MAX_HTTP2_FRAME)
                    .max_concurrent_streams(MAX_STREAMS);
                let service =
                    service_fn(|request| self.answer_certified(&identity, key, address, request));
                tokio::select! {
                    biased;
                    () = revoked => Err("its certificate was revoked".into()),
                    () = unbound => Err("the node's name was freed".into()),
                    ended = http.serve_connection(TokioIo::new(stream), service) => Ok(ended?),
                }
            }
        }
    }

    /// Serves one request as the peer's identity, and writes any refusal to the audit log.
    fn answer_certified(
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
        let announcement = self.trust.advertised.borrow().header.clone();
        async move {
            let Ok(mut response) = answer.await;
            if let Some(announcement) = announcement {
                response.headers_mut().insert(Announcement::HEADER, announcement);
            }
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

    /// Binds a node's name to its key again if the name is free. The future ends when the name is
    /// next freed.
    async fn claim_name(
        &self,
        node: &NodeName,
        key: KeyHash,
    ) -> Result<impl Future<Output = ()> + use<>, tower::BoxError> {
        if self.trust.ledger.bound_key(node).is_none() {
            let node = node.clone();
            self.trust.ledger_thread.run(move |ledger, db| ledger.bind(db, &node, key)).await?;
        }
        let lost = "the node's name changed hands during the handshake";
        Ok(self.trust.ledger.watch_binding(node, key).ok_or(lost)?)
    }
}

type Answer = Result<http::Response<Body>, std::convert::Infallible>;

/// Serves one request. A panic fails only that request.
fn answer(
    routes: &Routes,
    address: SocketAddr,
    mut request: http::Request<Incoming>,
) -> impl Future<Output = Answer> + use<> {
    request.extensions_mut().insert(address);
    let answer = task::catch(routes.clone().oneshot(request.map(Body::new)));
    async { answer.await.unwrap_or_else(|panic| Ok(Status::from(panic).into_http())) }
}

//! The gRPC port. Each connection is TLS 1.3; its certificate, if it has one, gives the identity
//! that every request on it carries. One without a certificate reaches only enrolment.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use mpictl_common::identity::Identity;
use mpictl_common::transport::{CONNECTION_WINDOW, STREAM_WINDOW};
use mpictl_common::trust::certificate::Principal;
use mpictl_common::trust::{Key, tls};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig,
    SignatureScheme,
};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::ledger::Ledger;
use super::{Trust, TrustError};

/// Room for every agent to dial at once; the kernel caps it at `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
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
        let routes = routes.prepare();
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
                    let connection = self.clone().converse(acceptor, socket, routes.clone());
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

    async fn converse(
        self,
        acceptor: TlsAcceptor,
        socket: TcpStream,
        routes: Routes,
    ) -> Result<(), tower::BoxError> {
        tls::tune(&socket)?;
        let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let mut http = http2::Builder::new(TokioExecutor::new());
        let Some(Principal { identity, key, .. }) = certificate.and_then(Principal::read) else {
            let refuse = || async {
                Status::unauthenticated("this call needs a client certificate").into_http::<Body>()
            };
            let routes =
                Routes::from(Routes::new(self.enrolment()).into_axum_router().fallback(refuse));
            http.initial_stream_window_size(STRANGER_WINDOW)
                .initial_connection_window_size(STRANGER_WINDOW);
            http.max_concurrent_streams(STRANGER_STREAMS);
            let service =
                hyper::service::service_fn(move |request| answer(routes.clone(), None, request));
            return Ok(timeout(
                STRANGER_LIFE,
                http.serve_connection(TokioIo::new(stream), service),
            )
            .await??);
        };
        if let Identity::Node(node) = identity.clone()
            && self.ledger.holder(&node) != Some(key)
            && !self.with_ledger(move |ledger| ledger.bind(&node, key)).await?
        {
            return Err("another key took the node's name during the handshake".into());
        }
        http.initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        http.max_concurrent_streams(MAX_STREAMS);
        let service = hyper::service::service_fn(move |request| {
            answer(routes.clone(), Some(identity.clone()), request)
        });
        Ok(http.serve_connection(TokioIo::new(stream), service).await?)
    }
}

async fn answer(
    routes: Routes,
    identity: Option<Identity>,
    mut request: http::Request<Incoming>,
) -> Result<http::Response<Body>, std::convert::Infallible> {
    identity.map(|identity| request.extensions_mut().insert(identity));
    routes.oneshot(request.map(Body::new)).await
}

/// Accepts our CA's certificates, less those for a node name that another key holds.
struct Members {
    signed: Arc<dyn ClientCertVerifier>,
    ledger: Arc<Ledger>,
}

impl std::fmt::Debug for Members {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Members")
    }
}

impl ClientCertVerifier for Members {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.signed.verify_client_cert(certificate, &[], now)?;
        match Principal::read(certificate).ok_or(CertificateError::BadEncoding)? {
            Principal { identity: Identity::Node(node), key, .. }
                if self.ledger.holder(&node).is_some_and(|holder| holder != key) =>
            {
                // The peer sees this as the alert "access denied".
                Err(CertificateError::ApplicationVerificationFailure.into())
            }
            _ => Ok(verified),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signed.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signed.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.signed.supported_verify_schemes()
    }
}

//! The TLS and TCP settings that both ends share, and how a client recognises its coordinator.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, PeerIncompatible, RootCertStore,
    SignatureScheme, SupportedProtocolVersion,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use super::{Key, KeyHash};

/// The versions of TLS that both ends accept.
pub const VERSIONS: &[&SupportedProtocolVersion] = &[&rustls::version::TLS13];

/// The application protocol that both ends announce, which is HTTP/2.
pub const ALPN: &[u8] = b"h2";

/// Returns the cryptography library for rustls. This is the one place where it is chosen.
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Sets a connection's TCP options. Small messages are sent at once, and an idle connection is
/// dropped 90 s after its peer's host vanishes.
///
/// The peer's kernel answers keep-alive probes, so unlike HTTP/2 pings they do not drop a stopped
/// process. They start early, because only they tell an idle `wait` that the coordinator's host has
/// restarted.
pub fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(5))
        .with_interval(Duration::from_secs(5))
        .with_retries(17);
    SockRef::from(socket).set_tcp_keepalive(&probes)
}

/// Opens a tuned TCP connection to the first host of an address.
pub async fn open_socket(address: &super::Address) -> io::Result<TcpStream> {
    let found =
        crate::task::lookup_host(address.names().next().unwrap_or_default(), address.port())
            .await?;
    let socket = TcpStream::connect(&found[..]).await?;
    tune(&socket).map(|()| socket)
}

/// Makes the settings of a client that accepts only a coordinator whose CA has the pinned key.
/// `certified` is the client's own certificate and key, which a peer that is still enrolling lacks.
pub fn client_config(
    pin: KeyHash,
    certified: Option<(CertificateDer<'static>, &Key)>,
) -> Result<Arc<ClientConfig>, Error> {
    let provider = provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(VERSIONS)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedCa { pin, provider }));
    let mut config = match certified {
        Some((certificate, key)) => {
            builder.with_client_auth_cert(vec![certificate], key.expose_der())?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN.to_vec()];
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

/// Verifies a server with the ordinary checks. The root is the certificate in the server's own
/// chain that has the pinned key.
#[derive(Debug)]
struct PinnedCa {
    pin: KeyHash,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let pinned = chain.iter().find(|ca| KeyHash::in_certificate(ca) == Some(self.pin));
        let mut roots = RootCertStore::empty();
        roots.add(pinned.ok_or(CertificateError::UnknownIssuer)?.clone())?;
        WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone())
            .build()
            .map_err(|error| Error::General(error.to_string()))?
            .verify_server_cert(certificate, &[], name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

//! Checks client certificates during the handshake, so that a refusal reaches the peer as a TLS
//! alert.

use std::sync::Arc;

use mpictl_common::identity::Identity;
use mpictl_common::trust::certificate::Principal;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::ledger::Ledger;

/// Accepts the certificates of our CA, except revoked ones and those for a node name that another
/// key holds.
pub struct ClientVerifier {
    /// Checks the CA's signature and the dates.
    pub signed: Arc<dyn ClientCertVerifier>,
    pub ledger: Arc<Ledger>,
}

impl std::fmt::Debug for ClientVerifier {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("ClientVerifier")
    }
}

impl ClientCertVerifier for ClientVerifier {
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
        let verified = match self.signed.verify_client_cert(certificate, &[], now) {
            // We made it, so its time has come. Our clock was ahead then, or is behind now.
            Err(Error::InvalidCertificate(CertificateError::NotValidYetContext {
                not_before,
                ..
            })) => self.signed.verify_client_cert(certificate, &[], not_before),
            checked => checked,
        }?;
        match Principal::read(certificate).ok_or(CertificateError::BadEncoding)? {
            Principal { identity, key, .. }
                if self.ledger.watch_certificate(&identity, key).is_none() =>
            {
                Err(CertificateError::Revoked.into())
            }
            Principal { identity: Identity::Node(node), key, .. }
                if self.ledger.bound_key(&node).is_some_and(|holder| holder != key) =>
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

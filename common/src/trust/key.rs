//! Private keys, which are all Ed25519, and the hashes by which public keys are known.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{KeyPair, PublicKeyData};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ParsedCertificate;

use super::credentials::{CredentialsError, read, write};

/// A private key. Its `Debug` shows only the hash of the public half.
#[derive(Clone)]
pub struct Key(Arc<KeyPair>);

/// The SHA-256 of a public key's SubjectPublicKeyInfo.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyHash(pub [u8; 32]);

impl Key {
    pub fn generate() -> Result<Self, CredentialsError> {
        let pair = KeyPair::generate_for(&rcgen::PKCS_ED25519);
        Ok(Self(Arc::new(pair.map_err(CredentialsError::Generate)?)))
    }

    /// Reads the key at `path`, or makes and saves a new one. A new key is on disk before this
    /// returns, so an enrolment that a crash cuts short can be repeated.
    pub fn load_or_create(path: &Path) -> Result<Self, CredentialsError> {
        if path.exists() {
            return Self::from_pem(&read(path)?).map_err(|error| error.in_file(path));
        }
        let key = Self::generate()?;
        write(path, &key.expose_pem())?;
        Ok(key)
    }

    pub fn from_pem(pem: &str) -> Result<Self, CredentialsError> {
        let invalid = |_| CredentialsError::Invalid("the key is not a private key in PEM".into());
        Ok(Self(Arc::new(KeyPair::from_pem(pem).map_err(invalid)?)))
    }

    /// Returns the private key in PEM. The result is a secret.
    pub fn expose_pem(&self) -> String {
        self.0.serialize_pem()
    }

    /// Returns the private key in DER. The result is a secret.
    pub fn expose_der(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.0.serialize_der().into())
    }

    /// Makes a PKCS #10 signing request, in DER. It asks for no name or role, and only proves that
    /// we hold the key.
    pub fn signing_request(&self) -> Result<Vec<u8>, rcgen::Error> {
        Ok(rcgen::CertificateParams::default().serialize_request(self.pair())?.der().to_vec())
    }

    pub fn pair(&self) -> &KeyPair {
        &self.0
    }

    /// Returns the hash of the public half.
    pub fn hash(&self) -> KeyHash {
        KeyHash::of(self.pair())
    }
}

impl KeyHash {
    pub fn of(key: &impl PublicKeyData) -> Self {
        Self::of_der(&key.subject_public_key_info())
    }

    /// Hashes the key in a certificate. It uses the parser that verifies certificates, so that the
    /// two cannot see different keys.
    pub fn in_certificate(certificate: &CertificateDer<'_>) -> Option<Self> {
        let parsed = ParsedCertificate::try_from(certificate).ok()?;
        Some(Self::of_der(&parsed.subject_public_key_info()))
    }

    fn of_der(der: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, der).as_ref());
        Self(hash)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Key({:?})", self.hash())
    }
}

impl fmt::Debug for KeyHash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

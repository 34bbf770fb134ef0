//! All that a peer needs in order to connect, and the TOML profile that keeps it.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::certificate::Principal;
use super::{Address, Key, KeyHash, Tunnel, tls};
use crate::identity::Identity;
use crate::state_dir::write_private;

/// The largest profile or key file that is read. A real profile is under 2 KiB.
const MAX_FILE_BYTES: u64 = 64 << 10;

/// A coordinator's address and CA, with a certificate and the key that it certifies.
/// Clones share the certificate and the current address, so all of them see a renewal or a move.
#[derive(Clone)]
pub struct Credentials {
    address: Address,
    current_address: Arc<RwLock<Address>>,
    /// The term that a coordinator has last announced.
    pub(super) term: watch::Sender<u64>,
    ca_pem: String,
    key: Key,
    pin: KeyHash,
    issued: Arc<RwLock<Arc<Issued>>>,
    /// Where a renewed certificate is written.
    pub(super) file: Option<PathBuf>,
    /// What carries connections, if the address is not to be dialled. A profile does not keep it.
    pub(super) tunnel: Option<Tunnel>,
}

/// The current certificate and what is derived from it. A renewal replaces it as a whole.
struct Issued {
    pem: String,
    principal: Principal,
    tls: Arc<ClientConfig>,
}

/// Why credentials or a key could not be read, made or saved.
#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error("cannot read {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot use {path:?}: {cause}; restore the file, or replace it with a new one")]
    Damaged { path: PathBuf, cause: String },
    #[error("{0}")]
    Invalid(String),
    #[error("cannot make a key: {0}")]
    Generate(rcgen::Error),
}

impl CredentialsError {
    pub(super) fn in_file(self, path: &Path) -> Self {
        Self::Damaged { path: path.to_owned(), cause: self.to_string() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    address: String,
    ca: String,
    certificate: String,
    key: String,
}

impl Credentials {
    /// Makes credentials from their parts, and checks that the key belongs to the certificate.
    pub fn new(
        address: Address,
        ca_pem: String,
        certificate_pem: String,
        key: Key,
    ) -> Result<Self, CredentialsError> {
        let invalid = |cause: &str| CredentialsError::Invalid(cause.to_owned());
        let der = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).ok();
        let pin = der(&ca_pem)
            .and_then(|ca| KeyHash::in_certificate(&ca))
            .ok_or_else(|| invalid("the CA is not a certificate in PEM"))?;
        let (principal, certificate) = der(&certificate_pem)
            .and_then(|der| Some((Principal::read(&der)?, der)))
            .ok_or_else(|| invalid("the certificate is not one of a user or a node, in PEM"))?;
        let tls = tls::client_config(pin, Some((certificate, &key)))
            .map_err(|_| invalid("the key does not belong to the certificate"))?;
        let issued =
            Arc::new(RwLock::new(Arc::new(Issued { pem: certificate_pem, principal, tls })));
        let (current_address, term) = (Arc::new(address.clone().into()), watch::Sender::default());
        Ok(Self {
            address,
            current_address,
            term,
            ca_pem,
            key,
            pin,
            issued,
            file: None,
            tunnel: None,
        })
    }

    /// Reads a profile. A renewed certificate is later written back to the same file.
    pub fn load(path: &Path) -> Result<Self, CredentialsError> {
        Ok(Self::from_profile(&read(path)?).map_err(|error| error.in_file(path))?.kept_in(path))
    }

    /// Sets the file that a renewed certificate is written to.
    pub fn kept_in(self, path: &Path) -> Self {
        Self { file: Some(path.to_owned()), ..self }
    }

    /// Takes a renewed certificate, unless it was made before the present one. The coordinator's
    /// clock may then be behind, and the new one would expire as soon as that is set right. Returns
    /// whether it was taken.
    pub(super) fn replace_certificate(&self, pem: String) -> Result<bool, CredentialsError> {
        let new = Self::new(self.address.clone(), self.ca_pem.clone(), pem, self.key.clone())?;
        let made_at = |principal: Principal| principal.expires.checked_sub(principal.life);
        let is_later = made_at(new.principal()) >= made_at(self.principal());
        if is_later {
            *self.issued.write().unwrap_or_else(PoisonError::into_inner) = new.issued();
        }
        Ok(is_later)
    }

    fn issued(&self) -> Arc<Issued> {
        self.issued.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Returns what the current certificate says about its holder.
    pub fn principal(&self) -> Principal {
        self.issued().principal.clone()
    }

    /// Writes the profile atomically with mode 0600, making its directory if need be.
    pub fn save(&self, path: &Path) -> Result<(), CredentialsError> {
        let profile = toml::to_string(&Profile {
            address: self.current_address().to_string(),
            ca: self.ca_pem.clone(),
            certificate: self.certificate_pem(),
            key: self.key.expose_pem(),
        })
        .map_err(|error| CredentialsError::Invalid(error.to_string()))?;
        let identity = self.identity();
        write(
            path,
            &format!("# Whoever can read this mpictl profile can act as {identity}.\n{profile}"),
        )
    }

    /// Checks that `save` could write to `path`. Call this before spending a token.
    pub fn check_writable(path: &Path) -> Result<(), CredentialsError> {
        let probe = || {
            let directory = std::path::absolute(path)?.with_file_name("");
            DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
            tempfile::tempfile_in(directory).map(drop)
        };
        probe().map_err(|cause| CredentialsError::Write { path: path.to_owned(), cause })
    }

    pub fn identity(&self) -> Identity {
        self.principal().identity
    }

    /// Returns the address that the credentials were made or loaded with.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Returns the address that is dialled now.
    pub fn current_address(&self) -> Address {
        self.current_address.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Has all clones dial this address from now on, and saves it in the profile.
    pub fn move_to(&self, address: Address) {
        let mut current = self.current_address.write().unwrap_or_else(PoisonError::into_inner);
        let has_moved = std::mem::replace(&mut *current, address) != *current;
        drop(current);
        if has_moved && let Err(error) = self.save_if_ours() {
            tracing::debug!(%error, "cannot save the coordinator's address");
        }
    }

    /// Saves the profile where it came from, unless a later login has replaced that file or it is another
    /// user's. Replacing theirs, as root could, would lock them out of it.
    pub(super) fn save_if_ours(&self) -> Result<(), CredentialsError> {
        let is_ours = |file: &PathBuf| {
            file.metadata().is_ok_and(|found| found.uid() == nix::unistd::geteuid().as_raw())
                && Self::load(file).is_ok_and(|saved| saved.key.hash() == self.key.hash())
        };
        let file = self.file.as_ref().and_then(|file| file.canonicalize().ok());
        file.filter(is_ours).map_or(Ok(()), |file| self.save(&file))
    }

    /// Returns the same credentials with a new address, for a coordinator that has moved.
    pub fn at(self, address: Address) -> Self {
        Self { current_address: Arc::new(address.clone().into()), address, ..self }
    }

    pub fn expires(&self) -> SystemTime {
        self.principal().expires
    }

    /// Returns the hash of the CA's key, which tells one cluster from another.
    pub fn pin(&self) -> KeyHash {
        self.pin
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    pub fn certificate_pem(&self) -> String {
        self.issued().pem.clone()
    }

    pub(super) fn tls(&self) -> Arc<ClientConfig> {
        self.issued().tls.clone()
    }

    fn from_profile(text: &str) -> Result<Self, CredentialsError> {
        // The error is written by hand, because the parser's own text quotes the line, which may be
        // the key.
        let profile: Profile = toml::from_str(text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|byte| *byte == b'\n').count();
            CredentialsError::Invalid(format!("line {line}: {}", error.message().escape_debug()))
        })?;
        let address = profile.address.parse::<Address>();
        let address = address.map_err(|error| CredentialsError::Invalid(error.to_string()))?;
        Self::new(address, profile.ca, profile.certificate, Key::from_pem(&profile.key)?)
    }
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Credentials({} at {}, ..)", self.identity(), self.address)
    }
}

pub(super) fn read(path: &Path) -> Result<String, CredentialsError> {
    let mut text = String::new();
    let length = File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|cause| CredentialsError::Read { path: path.to_owned(), cause })?;
    if length as u64 > MAX_FILE_BYTES {
        return Err(CredentialsError::Invalid("it is larger than 64 KiB".into()).in_file(path));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(super) fn write(path: &Path, text: &str) -> Result<(), CredentialsError> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path.parent().unwrap_or(path))
        .and_then(|()| write_private(path, text.as_bytes()))
        .map_err(|cause| CredentialsError::Write { path: path.to_owned(), cause })
}

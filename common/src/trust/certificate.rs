//! Reads and writes what a peer's certificate says. The role is the subject's organizational unit,
//! and the name is its common name. Nothing here verifies a certificate; the handshake does that.

use std::time::{Duration, SystemTime};

use rcgen::{DistinguishedName, DnType};
use rustls::pki_types::CertificateDer;

use super::KeyHash;
use crate::identity::Identity;

/// The name in every coordinator's certificate. It is never looked up.
pub const SERVER_NAME: &str = "coordinator.mpictl.invalid";

/// A client's certificate is dated from this long before it is made.
pub const CLOCK_SKEW: Duration = Duration::from_secs(86_400);

/// The holder of a client certificate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Principal {
    pub identity: Identity,
    pub key: KeyHash,
    pub expires: SystemTime,
    /// The time from the certificate's making until it expires.
    pub life: Duration,
}

impl Principal {
    /// Reads a certificate. Returns `None` if it is not one of an admin, a user or a node.
    pub fn read(der: &CertificateDer<'_>) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let name = certificate.subject().iter_common_name().next()?.as_str().ok()?;
        let identity = identity(
            certificate.subject().iter_organizational_unit().next()?.as_str().ok()?,
            name,
        )?;
        let seconds = certificate.validity().not_after.timestamp().try_into().ok()?;
        let expires = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?;
        let span =
            seconds.checked_sub(certificate.validity().not_before.timestamp().try_into().ok()?)?;
        let life = Duration::from_secs(span).saturating_sub(CLOCK_SKEW);
        Some(Self { identity, key: KeyHash::in_certificate(der)?, expires, life })
    }

    /// Returns the time until the certificate should be renewed, which is after a third of its
    /// life. Renewing that early lets a peer be away for the other two thirds.
    ///
    /// A certificate from the future is due at once. Our clock may be behind, and would then show
    /// the right moment too late.
    pub fn renewal_in(&self) -> Duration {
        let left = self.expires.duration_since(SystemTime::now()).unwrap_or_default();
        if left > self.life + CLOCK_SKEW {
            return Duration::ZERO;
        }
        left.saturating_sub(self.life / 3 * 2)
    }
}

/// Makes an identity from a role and a name as a certificate spells them.
pub fn identity(role: &str, name: &str) -> Option<Identity> {
    match role {
        "admin" => name.parse().ok().map(Identity::Admin),
        "user" => name.parse().ok().map(Identity::User),
        "node" => name.parse().ok().map(Identity::Node),
        _ => None,
    }
}

/// Returns an identity's role and name as a certificate spells them.
pub fn role_and_name(identity: &Identity) -> (&'static str, &str) {
    match identity {
        Identity::Admin(name) => ("admin", name.as_str()),
        Identity::User(name) => ("user", name.as_str()),
        Identity::Node(name) => ("node", name.as_str()),
    }
}

/// Makes the subject of a certificate, which [`Principal::read`] reads back.
pub fn subject(identity: &Identity) -> DistinguishedName {
    let (role, name) = role_and_name(identity);
    let mut subject = DistinguishedName::new();
    subject.push(DnType::OrganizationalUnitName, role);
    subject.push(DnType::CommonName, name);
    subject
}

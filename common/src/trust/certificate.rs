//! What a peer's certificate says: its role is the subject's unit, and its name the common name.
//! Nothing here verifies a certificate; the handshake does that.

use std::time::{Duration, SystemTime};

use rcgen::{DistinguishedName, DnType};
use rustls::pki_types::CertificateDer;

use super::KeyHash;
use crate::identity::Identity;

/// The name in every coordinator's certificate. It is never looked up.
pub const SERVER_NAME: &str = "coordinator.mpictl.invalid";

/// The holder of a client certificate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Principal {
    pub identity: Identity,
    pub key: KeyHash,
    pub expires: SystemTime,
}

impl Principal {
    pub fn read(der: &CertificateDer<'_>) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let name = certificate.subject().iter_common_name().next()?.as_str().ok()?;
        let identity = match certificate.subject().iter_organizational_unit().next()?.as_str() {
            Ok("admin") => Identity::Admin(name.parse().ok()?),
            Ok("user") => Identity::User(name.parse().ok()?),
            Ok("node") => Identity::Node(name.parse().ok()?),
            _ => return None,
        };
        let seconds = certificate.validity().not_after.timestamp().try_into().ok()?;
        let expires = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?;
        Some(Self { identity, key: KeyHash::in_certificate(der)?, expires })
    }
}

pub fn role_and_name(identity: &Identity) -> (&'static str, &str) {
    match identity {
        Identity::Admin(name) => ("admin", name.as_str()),
        Identity::User(name) => ("user", name.as_str()),
        Identity::Node(name) => ("node", name.as_str()),
    }
}

/// The subject that [`Principal::read`] reads back.
pub fn subject(identity: &Identity) -> DistinguishedName {
    let (role, name) = role_and_name(identity);
    let mut subject = DistinguishedName::new();
    subject.push(DnType::OrganizationalUnitName, role);
    subject.push(DnType::CommonName, name);
    subject
}

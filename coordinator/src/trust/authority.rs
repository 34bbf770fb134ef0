//! The cluster's CA. Peers pin its key and not its certificate, so the key is all that is stored.

use std::time::{Duration, SystemTime};

use mpictl_common::identity::Identity;
use mpictl_common::trust::certificate::{CLOCK_SKEW, SERVER_NAME, subject};
use mpictl_common::trust::{Key, KeyHash};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::CertificateDer;

const DAY: Duration = Duration::from_secs(86_400);
/// How long a certificate lasts by default.
pub const VALIDITY: Duration = DAY.saturating_mul(30);
const CA_VALIDITY: Duration = DAY.saturating_mul(36_500);

pub struct Authority {
    key: Key,
    params: CertificateParams,
    certificate: Certificate,
}

impl Authority {
    pub fn new(key: Key) -> Result<Self, rcgen::Error> {
        let mut params = valid_for(CA_VALIDITY, named("mpictl cluster CA"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self { certificate: params.self_signed(key.pair())?, key, params })
    }

    /// Returns the hash of the CA's key, which peers check.
    pub fn pin(&self) -> KeyHash {
        self.key.hash()
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn pem(&self) -> String {
        self.certificate.pem()
    }

    pub fn der(&self) -> CertificateDer<'static> {
        self.certificate.der().clone()
    }

    /// Makes a client's certificate, in PEM. It is not valid for a server.
    pub fn certify(
        &self,
        identity: &Identity,
        key: &impl PublicKeyData,
        life: Duration,
    ) -> Result<String, rcgen::Error> {
        let mut params = valid_for(life, subject(identity));
        // Peers work out from this date when to renew. The coordinator does not hold them to it.
        let made_at = SystemTime::from(params.not_after) - life;
        params.not_before = (made_at - CLOCK_SKEW).max(SystemTime::UNIX_EPOCH).into();
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(self.sign(&params, key)?.pem())
    }

    /// Makes the coordinator's own certificate. The CA's follows it, since peers find there the key
    /// that they pin.
    pub fn server_chain(&self, key: &Key) -> Result<Vec<CertificateDer<'static>>, rcgen::Error> {
        let mut params = valid_for(VALIDITY, named(SERVER_NAME));
        params.subject_alt_names = vec![rcgen::SanType::DnsName(SERVER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        Ok(vec![self.sign(&params, key.pair())?.into(), self.der()])
    }

    fn sign(
        &self,
        params: &CertificateParams,
        key: &impl PublicKeyData,
    ) -> Result<Certificate, rcgen::Error> {
        params.signed_by(key, &Issuer::from_params(&self.params, self.key.pair()))
    }
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// Describes a certificate that expires after `validity`. It is valid at any earlier time, so that
/// neither a clock that is behind nor one that was ahead when it was made does harm.
fn valid_for(validity: Duration, subject: DistinguishedName) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.not_before = SystemTime::UNIX_EPOCH.into();
    params.not_after = (SystemTime::now() + validity).into();
    params.distinguished_name = subject;
    params
}

//! The `Enrolment` and `Certificates` services, which give a certificate in return for a token or
//! for an earlier certificate.

use std::net::SocketAddr;
use std::time::Instant;

use mpictl_common::identity::Identity;
use mpictl_common::trust::KeyHash;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::certificates_server::{Certificates, CertificatesServer};
use mpictl_proto::v1::enrolment_server::{Enrolment, EnrolmentServer};
use mpictl_proto::v1::tokens_server::TokensServer;
use mpictl_proto::v1::users_server::UsersServer;
use rcgen::{CertificateSigningRequestParams, PublicKey};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::ledger::{Refusal, token_id};
use super::{Trust, TrustError};
use crate::clock::wall_clock_ms;
use crate::services::check_version;

/// The largest enrolment request. Anyone may send one, and a real one is under 1 KiB.
const MAX_ENROLMENT_BYTES: usize = 16 << 10;

/// A joiner whose clock is further behind ours may hold a good token that we take for expired.
const MAX_JOINER_LAG_MS: u64 = 60_000;

impl Trust {
    /// Adds the services for enrolment, health, renewal, tokens and users.
    pub fn add_services(&self, routes: Routes) -> Routes {
        self.add_public_services(routes)
            .add_service(CertificatesServer::new(self.clone()))
            .add_service(TokensServer::new(self.clone()))
            .add_service(UsersServer::new(self.clone()))
    }

    /// Adds the services that need no certificate.
    pub(super) fn add_public_services(&self, routes: Routes) -> Routes {
        let enrolment =
            EnrolmentServer::new(self.clone()).max_decoding_message_size(MAX_ENROLMENT_BYTES);
        let health = tonic_health::server::health_reporter()
            .1
            .max_decoding_message_size(MAX_ENROLMENT_BYTES);
        routes.add_service(enrolment).add_service(health)
    }

    /// Spends one use of a token, and certifies the key in the request.
    async fn redeem(
        &self,
        request: pb::EnrolRequest,
        peer: SocketAddr,
    ) -> Result<pb::Certificate, Status> {
        let pb::EnrolRequest { secret, signing_request, node, protocol_version, now_ms } = request;
        check_version(protocol_version)?;
        let node = node.map(|name| name.parse()).transpose()?;
        let (key, token) = (key_of(&signing_request)?, token_id(&secret));
        let hash = KeyHash::of(&key);
        let redeemed = self
            .ledger_thread
            .run(move |ledger, db| ledger.redeem(db, &secret, hash, node))
            .await?;
        let identity = redeemed.map_err(|refusal| match refusal {
            Refusal::NameTaken => Status::already_exists(refusal.to_string()),
            Refusal::Expired if is_far_behind(now_ms) => Status::unavailable(
                "the clocks differ: the token has expired by its clock, which is ahead of this machine's; set both clocks right",
            ),
            _ => Status::permission_denied(refusal.to_string()),
        })?;
        self.audit.record(&identity, "enrol", format!("with token {token} from {}", peer.ip()));
        self.certificate(&identity, &key)
    }

    fn certificate(&self, identity: &Identity, key: &PublicKey) -> Result<pb::Certificate, Status> {
        let certificate_pem =
            self.authority.certify(identity, key, self.ledger.life()).map_err(TrustError::from)?;
        Ok(pb::Certificate { certificate_pem, ca_pem: self.authority.pem() })
    }
}

/// Says whether a joiner has stated a time that is well before ours.
fn is_far_behind(now_ms: Option<u64>) -> bool {
    now_ms.is_some_and(|theirs| wall_clock_ms().saturating_sub(theirs) > MAX_JOINER_LAG_MS)
}

/// Checks a signing request's signature and returns its key. The names and flags that it asks for
/// are ignored.
fn key_of(signing_request: &[u8]) -> Result<PublicKey, Status> {
    let request = CertificateSigningRequestParams::from_der(&signing_request.into());
    Ok(request
        .map_err(|error| {
            Status::invalid_argument(format!("the signing request is unusable: {error}"))
        })?
        .public_key)
}

impl From<TrustError> for Status {
    fn from(error: TrustError) -> Self {
        Self::internal(error.to_string())
    }
}

#[tonic::async_trait]
impl Enrolment for Trust {
    async fn enrol(
        &self,
        request: Request<pb::EnrolRequest>,
    ) -> Result<Response<pb::Certificate>, Status> {
        let peer: SocketAddr = *request
            .extensions()
            .get()
            .ok_or_else(|| Status::unimplemented("enrolment needs the port"))?;
        if !self.throttle.admit(peer.ip(), Instant::now()) {
            return Err(Status::resource_exhausted(
                "too many tries to join have come from this address; wait a few seconds",
            ));
        }
        let certificate = self.redeem(request.into_inner(), peer).await;
        // An agent that waits for its name to be freed holds a good token, and tries again and again.
        if let Some(refusal) =
            certificate.as_ref().err().filter(|it| it.code() != tonic::Code::AlreadyExists)
        {
            self.throttle.refused(peer.ip(), Instant::now());
            self.audit.record(peer.ip(), "refused", format!("enrolment: {}", refusal.message()));
        }
        certificate.map(Response::new)
    }
}

#[tonic::async_trait]
impl Certificates for Trust {
    async fn renew(
        &self,
        request: Request<pb::RenewRequest>,
    ) -> Result<Response<pb::Certificate>, Status> {
        let identity = Identity::of(&request)?.clone();
        let key = key_of(&request.get_ref().signing_request)?;
        let (hash, holder) = (KeyHash::of(&key), identity.clone());
        let own = request.extensions().get() == Some(&hash);
        if !own
            || !self.ledger_thread.run(move |ledger, db| ledger.extend(db, &holder, hash)).await?
        {
            return Err(Status::permission_denied(
                "only the key of the caller's own certificate can be renewed",
            ));
        }
        self.audit.record(&identity, "renew", "");
        self.certificate(&identity, &key).map(Response::new)
    }
}

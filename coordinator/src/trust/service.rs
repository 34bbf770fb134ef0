//! The calls that make tokens and trade them for certificates.

use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::trust::KeyHash;
use mpictl_common::units::MAX_DURATION;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::enrolment_server::{Enrolment, EnrolmentServer};
use mpictl_proto::v1::tokens_server::{Tokens, TokensServer};
use rcgen::CertificateSigningRequestParams;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::ledger::{Grant, Refusal};
use super::{Trust, TrustError};
use crate::services::check_version;

/// Anyone may send an enrolment, and a real one is under 1 KiB.
const MAX_ENROLMENT_BYTES: usize = 16 << 10;
const MAX_USES: u32 = 1_000_000;

impl Trust {
    pub fn add_services(&self, routes: Routes) -> Routes {
        routes.add_service(self.enrolment()).add_service(TokensServer::new(self.clone()))
    }

    pub(super) fn enrolment(&self) -> EnrolmentServer<Self> {
        EnrolmentServer::new(self.clone()).max_decoding_message_size(MAX_ENROLMENT_BYTES)
    }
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
        let pb::EnrolRequest { secret, signing_request, node, protocol_version } =
            request.into_inner();
        check_version(protocol_version)?;
        let node = node.map(|name| name.parse()).transpose()?;
        // Parsing checks the signature. The names and flags that the request asks for are ignored.
        let key = CertificateSigningRequestParams::from_der(&signing_request.as_ref().into())
            .map_err(|error| {
                Status::invalid_argument(format!("the signing request is unusable: {error}"))
            })?
            .public_key;
        let hash = KeyHash::of(&key);
        let identity = self
            .with_ledger(move |ledger| ledger.redeem(&secret, hash, node))
            .await?
            .map_err(|refusal| match refusal {
                Refusal::NameTaken => Status::already_exists(refusal.to_string()),
                _ => Status::permission_denied(refusal.to_string()),
            })?;
        let certificate_pem = self.authority.certify(&identity, &key).map_err(TrustError::from)?;
        tracing::info!(%identity, "enrolled");
        Ok(Response::new(pb::Certificate { certificate_pem, ca_pem: self.authority.pem() }))
    }
}

#[tonic::async_trait]
impl Tokens for Trust {
    async fn create(
        &self,
        request: Request<pb::CreateTokenRequest>,
    ) -> Result<Response<pb::CreateTokenResponse>, Status> {
        let admin = Identity::admin(&request)?;
        let pb::CreateTokenRequest { user, uses, ttl_ms } = request.into_inner();
        let ttl = Duration::from_millis(ttl_ms);
        if !(1..=MAX_USES).contains(&uses) || ttl.is_zero() || ttl > MAX_DURATION {
            return Err(Status::invalid_argument(format!(
                "a token has 1 to {MAX_USES} uses, and lasts from 1ms to 3650d"
            )));
        }
        let grant = Grant {
            creator: Some(admin.clone()),
            user: user.as_deref().map(str::parse).transpose()?,
            uses,
            ttl,
        };
        let token = self.grant(grant).await?;
        tracing::info!(%admin, user, uses, "token made");
        Ok(Response::new(pb::CreateTokenResponse { token: token.expose() }))
    }
}

//! The `Tokens` and `Users` services, which only admins may call.

use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::UserName;
use mpictl_common::trust::KeyHash;
use mpictl_common::units::MAX_DURATION;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::tokens_server::Tokens;
use mpictl_proto::v1::users_server::Users;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use super::Trust;
use super::ledger::{Ledger, TokenTerms, token_id};
use crate::pages;

const MAX_USES: u32 = 1_000_000;
/// The most tokens or users that a client which knows no pages is sent.
const MAX_LISTED: usize = 10_000;

#[tonic::async_trait]
impl Tokens for Trust {
    type ListPagesStream = BoxStream<pb::ListTokensResponse>;

    async fn create(
        &self,
        request: Request<pb::CreateTokenRequest>,
    ) -> Result<Response<pb::CreateTokenResponse>, Status> {
        let admin = Identity::admin(&request)?;
        let pb::CreateTokenRequest { user, uses, ttl_ms, admin: for_admin } = request.into_inner();
        if for_admin && user.is_none() {
            return Err(Status::invalid_argument("a token for an admin must name its user"));
        }
        let ttl = Duration::from_millis(ttl_ms);
        if !(1..=MAX_USES).contains(&uses) || ttl.is_zero() || ttl > MAX_DURATION {
            return Err(Status::invalid_argument(format!(
                "a token has 1 to {MAX_USES} uses, and lasts from 1ms to 3650d"
            )));
        }
        let terms = TokenTerms {
            creator: Some(admin.clone()),
            user: user.as_deref().map(str::parse).transpose()?,
            admin: for_admin,
            uses,
            ttl,
        };
        let token = self.issue_token(terms).await?;
        let role = if for_admin { "admin" } else { "user" };
        let holder = user.map_or("nodes".to_owned(), |user| format!("{role} {user}"));
        self.audit.record(
            Identity::Admin(admin),
            "token create",
            format!("{} for {holder}", token_id(token.secret())),
        );
        Ok(Response::new(pb::CreateTokenResponse { token: token.expose(), admin: for_admin }))
    }

    async fn list(
        &self,
        request: Request<pb::ListTokensRequest>,
    ) -> Result<Response<pb::ListTokensResponse>, Status> {
        Identity::admin(&request)?;
        let mut tokens = self.ledger_thread.run(Ledger::tokens).await?;
        tokens.truncate(MAX_LISTED);
        Ok(Response::new(pb::ListTokensResponse { tokens }))
    }

    async fn list_pages(
        &self,
        request: Request<pb::ListTokensRequest>,
    ) -> Result<Response<Self::ListPagesStream>, Status> {
        Identity::admin(&request)?;
        let tokens = self.ledger_thread.run(Ledger::tokens).await?;
        Ok(Response::new(pages::stream(tokens, |tokens| pb::ListTokensResponse { tokens })))
    }

    async fn revoke(
        &self,
        request: Request<pb::RevokeTokenRequest>,
    ) -> Result<Response<pb::RevokeResponse>, Status> {
        let admin = Identity::admin(&request)?;
        let id = request.into_inner().id.trim().to_ascii_lowercase();
        let wanted = id.clone();
        // The error does not quote the id, because the caller may have given a whole token by mistake.
        if !self.ledger_thread.run(move |ledger, db| ledger.revoke_token(db, &wanted)).await? {
            return Err(Status::not_found(
                "no token has that id; `mpictl token list` shows the ids",
            ));
        }
        self.audit.record(Identity::Admin(admin), "token revoke", id);
        Ok(Response::new(pb::RevokeResponse {}))
    }
}

#[tonic::async_trait]
impl Users for Trust {
    type ListPagesStream = BoxStream<pb::ListUsersResponse>;

    async fn list(
        &self,
        request: Request<pb::ListUsersRequest>,
    ) -> Result<Response<pb::ListUsersResponse>, Status> {
        Identity::admin(&request)?;
        let mut users = self.ledger_thread.run(Ledger::users).await?;
        users.truncate(MAX_LISTED);
        Ok(Response::new(pb::ListUsersResponse { users }))
    }

    async fn list_pages(
        &self,
        request: Request<pb::ListUsersRequest>,
    ) -> Result<Response<Self::ListPagesStream>, Status> {
        Identity::admin(&request)?;
        let users = self.ledger_thread.run(Ledger::users).await?;
        Ok(Response::new(pages::stream(users, |users| pb::ListUsersResponse { users })))
    }

    async fn revoke(
        &self,
        request: Request<pb::RevokeUserRequest>,
    ) -> Result<Response<pb::RevokeResponse>, Status> {
        let (admin, own_key) =
            (Identity::admin(&request)?, request.extensions().get::<KeyHash>().copied());
        let name: UserName = request.into_inner().name.parse()?;
        let user = name.clone();
        if !self.ledger_thread.run(move |ledger, db| ledger.revoke_user(db, &user, own_key)).await?
        {
            return Err(Status::not_found(format!(
                "{name} has no token, and no certificate but the one in use here; `mpictl user list` shows who has"
            )));
        }
        self.audit.record(Identity::Admin(admin), "user revoke", name);
        Ok(Response::new(pb::RevokeResponse {}))
    }
}

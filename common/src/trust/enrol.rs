//! Trades a join token for credentials. The secret is sent only over a connection to the pinned
//! CA's coordinator, and the private key is never sent.

use std::time::{Duration, SystemTime};

use mpictl_proto::PROTOCOL_VERSION;
use mpictl_proto::v1::{self as pb, enrolment_client::EnrolmentClient};
use tonic::Code;

use super::dial::dial;
use super::{Credentials, JoinToken, Key, Tunnel, tls};
use crate::ids::NodeName;
use crate::transport::DialError;
use crate::units::millis;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Makes one try at enrolling `key`. A node token needs `node`, and a user token takes none.
/// Repeating the call with the same key and name spends no further use of the token.
pub async fn enrol(
    token: &JoinToken,
    key: &Key,
    node: Option<&NodeName>,
) -> Result<Credentials, DialError> {
    enrol_through(None, token, key, node).await
}

/// Does what [`enrol`] does. With a tunnel, this call and all later connections go through it.
pub async fn enrol_through(
    tunnel: Option<Tunnel>,
    token: &JoinToken,
    key: &Key,
    node: Option<&NodeName>,
) -> Result<Credentials, DialError> {
    enrol_speaking(PROTOCOL_VERSION, tunnel, token, key, node).await
}

/// Does what [`enrol_through`] does, for a peer that speaks this version of the protocol.
pub async fn enrol_speaking(
    protocol_version: u32,
    tunnel: Option<Tunnel>,
    token: &JoinToken,
    key: &Key,
    node: Option<&NodeName>,
) -> Result<Credentials, DialError> {
    let address = || token.address().to_string();
    let refused = |cause: String| DialError::Refused { address: address(), cause };
    let unreachable =
        |cause: &str| DialError::Unreachable { address: address(), cause: cause.into() };
    let name = node.map_or("", NodeName::as_str);

    let signing_request =
        key.signing_request().map_err(|error| refused(format!("our key cannot sign ({error})")))?;
    let request = pb::EnrolRequest {
        secret: token.secret().to_vec().into(),
        signing_request: signing_request.into(),
        node: node.map(NodeName::to_string),
        protocol_version,
        now_ms: SystemTime::UNIX_EPOCH.elapsed().ok().map(millis),
    };
    let config =
        tls::client_config(token.pin(), None).map_err(|error| refused(error.to_string()))?;
    let connection = dial(token.address(), tunnel.as_ref(), config.into(), name, None).await?;
    let mut client = EnrolmentClient::new(connection.transport);
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, client.enrol(request))
        .await
        .map_err(|_| unreachable("it did not answer the enrolment within 30s"))?
        .map_err(|status| match status.code() {
            Code::AlreadyExists => DialError::NameTaken { address: address(), name: name.into() },
            Code::PermissionDenied
            | Code::InvalidArgument
            | Code::FailedPrecondition
            | Code::Unimplemented => refused(status.message().to_owned()),
            _ => unreachable(status.message()),
        })?
        .into_inner();
    let mut credentials = Credentials::new(
        token.address().clone(),
        answer.ca_pem,
        answer.certificate_pem,
        key.clone(),
    )
    .map_err(|error| refused(format!("its answer is unusable: {error}")))?;
    credentials.tunnel = tunnel;
    Ok(credentials)
}

//! Gets the agent its credentials, from its state directory or else in exchange for a join token.

use std::path::Path;
use std::time::{Duration, SystemTime};

use mpictl_common::backoff::LONGEST_PAUSE;
use mpictl_common::identity::Identity;
use mpictl_common::ids::NodeName;
use mpictl_common::transport::DialError;
use mpictl_common::trust::{Credentials, JoinToken, Key, enrol};

use super::redial::Redial;
use crate::{AgentError, facts};

const CREDENTIALS_FILE: &str = "credentials.toml";
const KEY_FILE: &str = "key.pem";

/// Returns the node's name and credentials. If it has to enrol and the coordinator cannot be
/// reached, it keeps trying for `give_up_after`, or forever.
pub async fn credentials(
    wanted: Option<NodeName>,
    state_dir: Option<&Path>,
    token: Option<JoinToken>,
    give_up_after: Option<Duration>,
) -> Result<(NodeName, Credentials), AgentError> {
    let file = state_dir.map(|dir| dir.join(CREDENTIALS_FILE));
    let saved = file.as_deref().filter(|file| file.exists()).map(Credentials::load).transpose()?;
    let name = match (saved.as_ref().map(Credentials::identity), wanted) {
        (Some(Identity::Node(name)), None) => name,
        (enrolled, wanted) => {
            let wanted = wanted.map_or_else(facts::default_name, Ok)?;
            if let Some(enrolled) = enrolled.filter(|it| *it != Identity::Node(wanted.clone())) {
                return Err(AgentError::OtherName { enrolled, wanted });
            }
            wanted
        }
    };
    let Some(token) = token else { return Ok((name, saved.ok_or(AgentError::NoToken)?)) };
    // Keep the old key. The name stays bound to it, even once its certificate has expired.
    let old_key = saved.as_ref().map(|saved| saved.key().clone());
    let saved = saved.filter(|saved| saved.pin() == token.pin());
    if let (None, Some(dir)) = (&saved, state_dir) {
        crate::store::forget_epoch(dir)?;
    }
    let saved = saved.map(|saved| {
        let address = token.address().followed_by(saved.address());
        saved.at(address)
    });

    // The key is saved first, so that a crash after the token is spent does not lock us out.
    let key_file = state_dir.map(|dir| dir.join(KEY_FILE));
    let new_key = || key_file.as_deref().map_or_else(Key::generate, Key::load_or_create);
    let key = old_key.map_or_else(new_key, Ok)?;
    let mut redial = Redial::new(give_up_after);
    let credentials = loop {
        // Saved credentials win over a token of the same cluster, because a service is given its
        // token on every start, long after it was spent. A clock may be set right between tries.
        if let Some(saved) = saved.as_ref().filter(|saved| saved.expires() > SystemTime::now()) {
            return Ok((name, saved.clone()));
        }
        match (enrol(&token, &key, Some(&name)).await, &saved) {
            (Ok(credentials), _) => break credentials,
            // If both clocks are wrong, the saved certificate will be good again.
            (Err(error @ DialError::Refused { .. }), Some(saved)) if !error.may_pass() => {
                tracing::warn!("{error} (trying the expired certificate)");
                return Ok((name, saved.clone()));
            }
            (Err(error), _) => redial.wait_after(error, LONGEST_PAUSE).await?,
        }
    };
    let Some(file) = file else { return Ok((name, credentials)) };
    credentials.save(&file)?;
    // The key is now in the credentials file alone. So an admin who deletes revoked credentials
    // gets a new key, and copies of the old ones stay revoked.
    if let Some(key_file) = key_file {
        let _ = std::fs::remove_file(key_file);
    }
    Ok((name, credentials.kept_in(&file)))
}

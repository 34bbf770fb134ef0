//! Keeps `admin.toml` usable, so that whoever can read the state directory is an admin.

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, SystemTime};

use mpictl_common::identity::Identity;
use mpictl_common::ids::UserName;
use mpictl_common::trust::Credentials;

use super::ServeError;
use crate::clock;
use crate::trust::Trust;

pub const FILE: &str = "admin.toml";

/// The profile is checked whenever the clock has moved this far, forwards or backwards.
const PROFILE_CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// How often the clock is read for that, so that the admin is soon let in after it was set.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Writes the profile if it is missing, due for renewal, revoked or points elsewhere. An existing profile keeps its
/// user name.
pub async fn refresh(path: &Path, trust: &Trust, first_name: &UserName) -> Result<(), ServeError> {
    let old = path.exists().then(|| Credentials::load(path)).transpose()?;
    let is_good = |old: &&Credentials| {
        let principal = old.principal();
        !principal.renewal_in().is_zero() && trust.is_certified(&principal.identity, principal.key)
    };
    let credentials = match (old.as_ref().filter(is_good), old.as_ref().map(Credentials::identity))
    {
        (Some(good), _) if *good.address() == trust.address() => return Ok(()),
        (Some(good), _) => good.clone().at(trust.address()),
        (None, Some(Identity::Admin(name))) => trust.admin_credentials(name).await?,
        (None, _) => trust.admin_credentials(first_name.clone()).await?,
    };
    Ok(credentials.save(path)?)
}

/// Does so from time to time. It was last done at `checked_at`.
pub async fn keep_fresh(
    path: &Path,
    trust: &Trust,
    first_name: &UserName,
    mut checked_at: SystemTime,
) -> Infallible {
    let interval = PROFILE_CHECK_INTERVAL.min(trust.certificate_life() / 10);
    loop {
        while !clock::has_moved(checked_at, interval) {
            tokio::time::sleep(interval.min(CLOCK_CHECK_INTERVAL)).await;
        }
        checked_at = SystemTime::now();
        if let Err(error) = refresh(path, trust, first_name).await {
            tracing::error!(%error, "cannot renew the admin's profile");
        }
    }
}

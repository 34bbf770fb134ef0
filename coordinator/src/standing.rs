//! A standing coordinator from start to stop: its state directory, its port and the admin's profile.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use mpictl_common::identity::Identity;
use mpictl_common::ids::UserName;
use mpictl_common::state_dir::{StateDir, StateDirError};
use mpictl_common::trust::{Address, Credentials, CredentialsError};

use crate::trust::{Trust, TrustError, own_address};
use crate::{Coordinator, OpenError, Standing};

/// Of the files in the directory. The databases carry their own schema versions.
const LAYOUT_VERSION: u32 = 1;

/// The admin's profile is made afresh when its certificate has less than this left.
const ADMIN_RENEWAL: Duration = Duration::from_secs(20 * 86_400);
const ADMIN_CHECK: Duration = Duration::from_secs(3600);

pub struct Config {
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    /// What tokens and profiles tell peers to dial. By default, whatever `listen` covers.
    pub advertise: Option<Address>,
    /// Whom `admin.toml` is named after when it is first made.
    pub admin: UserName,
    pub settings: Standing,
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    StateDir(#[from] StateDirError),
    #[error("cannot listen on {0}: {1}; choose another address with --listen")]
    Listen(SocketAddr, io::Error),
    #[error("cannot work out this host's address ({0}); give one with --advertise")]
    Advertise(String),
    #[error(transparent)]
    Trust(#[from] TrustError),
    #[error(transparent)]
    Profile(#[from] CredentialsError),
    #[error("cannot open the state in {}: {}", .0.display(), .1)]
    Open(PathBuf, OpenError),
}

/// Serves until `shutdown`. Stopping is the same as being killed: jobs carry on without it.
/// `shutdown` is called once the port is open and the admin's profile is written.
pub async fn serve(
    config: Config,
    shutdown: impl AsyncFnOnce(&Coordinator),
) -> Result<(), ServeError> {
    let dir = StateDir::open(&config.state_dir, "coordinator", LAYOUT_VERSION)?;
    let listen_error = |error| ServeError::Listen(config.listen, error);
    let listener = Trust::listen(config.listen).map_err(listen_error)?;
    let bound = listener.local_addr().map_err(listen_error)?;
    let address =
        config.advertise.map_or_else(|| own_address(bound).map_err(ServeError::Advertise), Ok)?;
    let trust = Trust::open(dir.path(), address.clone())?;
    let coordinator = Coordinator::open(dir.path(), config.settings, trust.clone())
        .map_err(|error| ServeError::Open(dir.path().to_owned(), error))?;

    let profile = dir.path().join("admin.toml");
    refresh_admin(&profile, &trust, &address, &config.admin)?;
    tracing::info!(%bound, advertised = %address, admin_profile = %profile.display(), "listening");
    let keep_fresh = async {
        loop {
            tokio::time::sleep(ADMIN_CHECK).await;
            if let Err(error) = refresh_admin(&profile, &trust, &address, &config.admin) {
                tracing::error!(%error, "cannot renew the admin's profile");
            }
        }
    };
    tokio::select! {
        error = trust.serve(listener, trust.add_services(coordinator.routes())) => return Err(error.into()),
        () = keep_fresh => {}
        () = shutdown(&coordinator) => {}
    }
    Ok(())
}

/// Keeps the profile's name, and writes it again only if it is missing, old or points elsewhere.
fn refresh_admin(
    path: &Path,
    trust: &Trust,
    address: &Address,
    first_name: &UserName,
) -> Result<(), ServeError> {
    let old = path.exists().then(|| Credentials::load(path)).transpose()?;
    if old.as_ref().is_some_and(|old| {
        old.address() == address && old.expires() > SystemTime::now() + ADMIN_RENEWAL
    }) {
        return Ok(());
    }
    let name = match old.map(|old| old.identity()) {
        Some(Identity::Admin(name)) => name,
        _ => first_name.clone(),
    };
    Ok(trust.admin_credentials(name)?.save(path)?)
}

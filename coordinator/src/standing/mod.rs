//! Runs a standing coordinator from start to stop.
//!
//! `state.rs` opens or restores its state, and `services.rs` then serves the cluster. With etcd, `standby.rs` first
//! waits for its turn to lead.

mod admin_profile;
mod services;
mod standby;
mod state;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mpictl_common::ids::UserName;
use mpictl_common::state_dir::{StateDir, StateDirError};
use mpictl_common::text_file::FileError;
use mpictl_common::trust::{Address, Announcement, CredentialsError};
use tokio::signal::unix::{SignalKind, signal};

use self::services::Services;
use self::state::State;
use crate::backup::BackupError;
use crate::database::DatabaseError;
use crate::etcd::EtcdConfig;
use crate::policy_file::PolicyFile;
use crate::trust::{Trust, TrustError, own_address};
use crate::{Coordinator, OpenError, StandingSettings};

/// The version of the layout of the state directory. The database carries its own schema version.
const LAYOUT_VERSION: u32 = 2;

/// Everything that `mpictl coordinator` can be told.
pub struct Config {
    pub state_dir: PathBuf,
    /// Where logs and uploaded files are kept, if not in the state directory.
    pub shared_dir: Option<PathBuf>,
    /// Keeps the state in etcd, where other coordinators can take it over.
    pub etcd: Option<EtcdConfig>,
    /// A backup to start from.
    pub restore: Option<PathBuf>,
    pub listen: SocketAddr,
    /// The address that tokens and profiles tell peers to dial. By default it is made from
    /// `listen`.
    pub advertise: Option<Address>,
    /// The user name in `admin.toml`, when that file is first made.
    pub admin: UserName,
    pub settings: StandingSettings,
    /// The file with the operator's rules. It is read again on SIGHUP.
    pub policy: Option<PathBuf>,
    /// How long a peer's certificate is valid.
    pub certificate_life: Duration,
    /// Start even though a database is missing from the state directory, with an empty one.
    pub accept_lost_state: bool,
    /// Where to serve the web page, if at all.
    pub web: Option<SocketAddr>,
    /// Where to serve the metrics, if at all.
    pub metrics: Option<SocketAddr>,
}

/// Why a standing coordinator could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    StateDir(#[from] StateDirError),
    #[error(
        "{0} is missing or empty, so the cluster's {1} would be lost; restore a backup, \
         or start once with --accept-lost-state"
    )]
    LostState(String, &'static str),
    /// The state is not what the options say. The text gives the remedy.
    #[error("{0}")]
    WrongState(String),
    #[error(transparent)]
    Backup(#[from] BackupError),
    #[error("{0}")]
    EtcdFiles(String),
    #[error("cannot open the cluster's state: {0}")]
    Database(#[from] DatabaseError),
    #[error("cannot use {0:?}: {1}")]
    File(PathBuf, io::Error),
    /// Another coordinator may lead by now. Nothing of this one may go on, so its process must start again.
    #[error("this coordinator no longer leads: {0}")]
    Replaced(String),
    #[error(transparent)]
    Policy(#[from] FileError),
    #[error("cannot start the threads that serve users: {0}")]
    Threads(io::Error),
    #[error("cannot catch SIGHUP: {0}")]
    Signal(io::Error),
    #[error("cannot listen on {0}: {1}; choose another address with {2}")]
    Listen(SocketAddr, io::Error, &'static str),
    #[error("cannot describe the gRPC services: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("cannot work out this host's address ({0}); give one with --advertise")]
    Advertise(String),
    #[error(transparent)]
    Trust(#[from] TrustError),
    #[error(transparent)]
    Profile(#[from] CredentialsError),
    #[error("cannot open the state in {}: {}", .0.display(), .1)]
    Open(PathBuf, OpenError),
}

/// Tells whether a coordinator still works. One that waits for its turn to lead does.
#[derive(Default)]
pub struct Health(OnceLock<Coordinator>);

impl Health {
    pub async fn is_good(&self) -> bool {
        match self.0.get() {
            Some(coordinator) => coordinator.is_healthy().await,
            None => true,
        }
    }
}

/// Serves until `shutdown` returns. Stopping has the same effect as being killed: jobs carry on without the
/// coordinator.
///
/// A coordinator with no standbys calls `shutdown` once the port is open and the admin's profile is written. One
/// with etcd calls it before it waits for etcd.
pub async fn serve(config: Config, shutdown: impl AsyncFnOnce(&Health)) -> Result<(), ServeError> {
    let dir = StateDir::open_to_convert(&config.state_dir, "coordinator", LAYOUT_VERSION)?;
    let policy = config.policy.clone().map(|path| Arc::new(PolicyFile::new(path, dir.path())));
    let hangups = policy
        .as_ref()
        .map(|_| signal(SignalKind::hangup()))
        .transpose()
        .map_err(ServeError::Signal)?;
    policy.as_ref().map(|file| file.read_or_recall()).transpose()?;
    let (listener, bound) = listen(config.listen, "--listen")?;
    let address = config
        .advertise
        .clone()
        .map_or_else(|| own_address(bound).map_err(ServeError::Advertise), Ok)?;
    let (mut state, health) = (State::find(&config, dir)?, Health::default());
    let services = Services {
        config: &config,
        listener,
        bound,
        address,
        policy: policy.zip(hangups),
        health: &health,
    };
    if let Some(etcd) = &config.etcd {
        return standby::serve(etcd, state, services, shutdown(&health)).await;
    }
    let (key, database) = state.open_file()?;
    let announcement = config.advertise.clone().map(|address| Announcement { term: 0, address });
    let serving = services.start(&state, key, database, announcement).await?;
    tokio::select! {
        failed = serving.run() => failed.map(|never: Infallible| match never {}),
        () = shutdown(&health) => Ok(()),
    }
}

/// Opens a port, and returns it with its real address. `option` is the flag that an error names.
fn listen(
    address: SocketAddr,
    option: &'static str,
) -> Result<(tokio::net::TcpListener, SocketAddr), ServeError> {
    let bound = Trust::listen(address)
        .and_then(|listener| listener.local_addr().map(|bound| (listener, bound)));
    bound.map_err(|error| ServeError::Listen(address, error, option))
}

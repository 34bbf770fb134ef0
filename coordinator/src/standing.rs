//! Runs a standing coordinator from start to stop: its state directory, its ports and the admin's
//! profile.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mpictl_common::identity::Identity;
use mpictl_common::ids::UserName;
use mpictl_common::state_dir::{StateDir, StateDirError};
use mpictl_common::task;
use mpictl_common::text_file::FileError;
use mpictl_common::trust::{Address, Credentials, CredentialsError};
use mpictl_proto::v1::pages_server::PagesServer;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tonic::service::Routes;

use crate::policy_file::PolicyFile;
use crate::trust::{Trust, TrustError, own_address};
use crate::web::{self, PageLinks};
use crate::{Coordinator, OpenError, StandingSettings, clock, metrics, plain_http};

/// The version of the layout of the state directory. The databases carry their own schema versions.
const LAYOUT_VERSION: u32 = 1;

/// The admin's profile is checked whenever the clock has moved this far, forwards or backwards.
const PROFILE_CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// How often the clock is read for that, so that the admin is soon let in after it was set.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Everything that `mpictl coordinator` can be told.
pub struct Config {
    pub state_dir: PathBuf,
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
        "{} is missing or empty, so the cluster's {} would be lost; restore the state directory \
         from a backup, or start once with --accept-lost-state",
        .0.display(),
        .1
    )]
    LostState(PathBuf, &'static str),
    #[error(transparent)]
    Policy(#[from] FileError),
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

/// Serves until `shutdown` returns. It is called once the port is open and the admin's profile is
/// written. Stopping has the same effect as being killed: jobs carry on without the coordinator.
pub async fn serve(
    config: Config,
    shutdown: impl AsyncFnOnce(&Coordinator),
) -> Result<(), ServeError> {
    let dir = StateDir::open(&config.state_dir, "coordinator", LAYOUT_VERSION)?;
    if !config.accept_lost_state {
        check_databases(dir.path())?;
    }
    let policy = config.policy.map(|path| Arc::new(PolicyFile::new(path, dir.path())));
    let hangups = policy
        .as_ref()
        .map(|_| signal(SignalKind::hangup()))
        .transpose()
        .map_err(ServeError::Signal)?;
    let rules = policy.as_ref().map(|file| file.read_or_recall()).transpose()?.unwrap_or_default();
    let (listener, bound) = listen(config.listen, "--listen")?;
    let page = config.web.map(|address| listen(address, "--web")).transpose()?;
    let scrapes = config.metrics.map(|address| listen(address, "--metrics")).transpose()?;
    let address =
        config.advertise.map_or_else(|| own_address(bound).map_err(ServeError::Advertise), Ok)?;
    let trust = Trust::open(dir.path(), address.clone(), config.certificate_life)?;
    let coordinator = Coordinator::open(dir.path(), config.settings, rules, trust.clone())
        .map_err(|error| ServeError::Open(dir.path().to_owned(), error))?;

    if let Some((file, hangups)) = policy.zip(hangups) {
        task::spawn(reload_on(hangups, file, coordinator.clone()));
    }

    let profile = dir.path().join("admin.toml");
    let mut checked_at = SystemTime::now();
    refresh_admin(&profile, &trust, &address, &config.admin)?;
    let links = PageLinks::new(trust.clone(), page.as_ref().map(|(_, bound)| *bound));
    if let Some((listener, bound)) = page {
        tracing::info!(url = %format!("http://{bound}/"), "serving the web page");
        let router =
            web::router(coordinator.clone(), Some(links.clone()), bound.ip().is_loopback());
        task::spawn(plain_http::serve(listener, router));
    }
    if let Some((listener, bound)) = scrapes {
        tracing::info!(url = %format!("http://{bound}/metrics"), "serving metrics");
        task::spawn(plain_http::serve(listener, metrics::router(coordinator.clone())));
    }
    let routes = with_reflection(
        trust.add_services(coordinator.routes()).add_service(PagesServer::new(links)),
    )?;
    tracing::info!(%bound, advertised = %address, admin_profile = %profile.display(), "listening");
    let keep_fresh = async {
        let interval = PROFILE_CHECK_INTERVAL.min(config.certificate_life / 10);
        loop {
            while !clock::has_moved(checked_at, interval) {
                tokio::time::sleep(interval.min(CLOCK_CHECK_INTERVAL)).await;
            }
            checked_at = SystemTime::now();
            if let Err(error) = refresh_admin(&profile, &trust, &address, &config.admin) {
                tracing::error!(%error, "cannot renew the admin's profile");
            }
        }
    };
    tokio::select! {
        error = trust.serve(listener, routes) => return Err(error.into()),
        () = keep_fresh => {}
        () = shutdown(&coordinator) => {}
    }
    Ok(())
}

/// Reads the policy again at each signal.
async fn reload_on(mut signals: Signal, file: Arc<PolicyFile>, coordinator: Coordinator) {
    while signals.recv().await.is_some() {
        let file = Arc::clone(&file);
        let read = task::blocking(move || file.read().map_err(|error| error.to_string())).await;
        match read.unwrap_or_else(|error| Err(error.to_string())) {
            Ok(rules) => {
                coordinator.engine.set_rules(rules).await;
                tracing::info!("the policy is read again");
            }
            Err(error) => tracing::error!("{error}; the last good policy stays in force"),
        }
    }
}

/// Refuses a state directory that has lost a database. The first start makes its files in a fixed order,
/// so one that is missing beside a later one was not merely left unmade by a crash.
fn check_databases(dir: &Path) -> Result<(), ServeError> {
    let order = ["trust.db", "jobs.db", "logs", "admin.toml"];
    let contents = ["nodes, users, tokens and revocations", "jobs and queue"];
    for (index, lost) in contents.into_iter().enumerate() {
        let path = dir.join(order[index]);
        let is_there = path.metadata().is_ok_and(|file| file.len() > 0);
        if !is_there && order[index + 1..].iter().any(|later| dir.join(later).exists()) {
            return Err(ServeError::LostState(path, lost));
        }
    }
    Ok(())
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

/// Adds gRPC reflection. Both versions are served, since many tools know only the older.
fn with_reflection(routes: Routes) -> Result<Routes, ServeError> {
    let builder = || {
        let own = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(mpictl_proto::DESCRIPTORS);
        own.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(routes.add_service(builder().build_v1()?).add_service(builder().build_v1alpha()?))
}

/// Writes the admin's profile if it is missing, due for renewal, revoked or points elsewhere. An
/// existing profile keeps its user name.
fn refresh_admin(
    path: &Path,
    trust: &Trust,
    address: &Address,
    first_name: &UserName,
) -> Result<(), ServeError> {
    let old = path.exists().then(|| Credentials::load(path)).transpose()?;
    if old.as_ref().is_some_and(|old| {
        let principal = old.principal();
        old.address() == address
            && !principal.renewal_in().is_zero()
            && trust.is_certified(&principal.identity, principal.key)
    }) {
        return Ok(());
    }
    let name = match old.map(|old| old.identity()) {
        Some(Identity::Admin(name)) => name,
        _ => first_name.clone(),
    };
    Ok(trust.admin_credentials(name)?.save(path)?)
}

//! Starts all that a standing coordinator serves, once it has its state.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use mpictl_common::ids::UserName;
use mpictl_common::task;
use mpictl_common::trust::{Address, Announcement, Key};
use mpictl_proto::v1::backups_server::BackupsServer;
use mpictl_proto::v1::pages_server::PagesServer;
use tokio::net::TcpListener;
use tokio::signal::unix::Signal;
use tonic::service::Routes;

use super::state::State;
use super::{Config, Health, ServeError, admin_profile, listen};
use crate::audit::Audit;
use crate::backup::BackupService;
use crate::database::{Database, DatabaseError};
use crate::policy_file::PolicyFile;
use crate::trust::Trust;
use crate::web::{self, PageLinks};
use crate::{Coordinator, metrics, plain_http};

/// What is ready before the state is.
pub struct Services<'a> {
    pub config: &'a Config,
    pub listener: TcpListener,
    pub bound: SocketAddr,
    /// This coordinator's own address.
    pub address: Address,
    /// The policy's file, and the signals that have it read again.
    pub policy: Option<(Arc<PolicyFile>, Signal)>,
    pub health: &'a Health,
}

/// A coordinator that has yet to take its first connection.
pub struct Serving {
    pub trust: Trust,
    listener: TcpListener,
    routes: Routes,
    profile: PathBuf,
    admin: UserName,
    profile_checked_at: SystemTime,
}

impl Services<'_> {
    /// Starts the coordinator and its plain ports, and writes the admin's profile.
    pub async fn start(
        self,
        state: &State,
        key: Key,
        database: Database,
        announcement: Option<Announcement>,
    ) -> Result<Serving, ServeError> {
        let Self { config, listener, bound, address, policy, health } = self;
        let page = config.web.map(|address| listen(address, "--web")).transpose()?;
        let scrapes = config.metrics.map(|address| listen(address, "--metrics")).transpose()?;
        let rules =
            policy.as_ref().map(|(file, _)| file.read_or_recall()).transpose()?.unwrap_or_default();
        let (ledger, own, life) = (database.clone(), address.clone(), config.certificate_life);
        let mut trust = task::blocking_or_inline(move || Trust::new(key, ledger, own, life))
            .await
            .map_err(DatabaseError::from)??;
        trust.audit = Audit::open(&state.dir)
            .map_err(|error| ServeError::File(state.dir.join("audit.log"), error))?;
        let coordinator = Coordinator::open(
            database.clone(),
            state.directories(),
            config.settings,
            rules,
            trust.clone(),
        );
        let coordinator =
            coordinator.await.map_err(|error| ServeError::Open(state.dir.clone(), error))?;
        let _ = health.0.set(coordinator.clone());
        if let Some(announcement) = announcement {
            trust.announce(announcement);
        }
        if let Some((file, hangups)) = policy {
            task::spawn(reload_on(hangups, file, coordinator.clone()));
        }

        let (profile, profile_checked_at) =
            (state.dir.join(admin_profile::FILE), SystemTime::now());
        admin_profile::refresh(&profile, &trust, &config.admin).await?;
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
        let routes = trust.add_services(coordinator.routes()).add_service(PagesServer::new(links));
        let [state_dir, data_dir] = state.directories().map(PathBuf::from);
        let backups =
            BackupService { coordinator, trust: trust.clone(), database, state_dir, data_dir };
        let routes = with_reflection(routes.add_service(BackupsServer::new(backups)))?;
        tracing::info!(%bound, advertised = %address, admin_profile = %profile.display(), "listening");
        Ok(Serving {
            trust,
            listener,
            routes,
            profile,
            admin: config.admin.clone(),
            profile_checked_at,
        })
    }
}

impl Serving {
    /// Serves the gRPC port. It returns only if that fails.
    pub async fn run(self) -> Result<Infallible, ServeError> {
        let Self { trust, listener, routes, profile, admin, profile_checked_at } = self;
        tokio::select! {
            failed = trust.serve_in_front(listener, routes) => {
                Err(failed.map_or_else(ServeError::Threads, ServeError::Trust))
            }
            never = admin_profile::keep_fresh(&profile, &trust, &admin, profile_checked_at) => Ok(never),
        }
    }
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

/// Adds gRPC reflection. Both versions are served, since many tools know only the older.
fn with_reflection(routes: Routes) -> Result<Routes, ServeError> {
    let builder = || {
        let own = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(mpictl_proto::DESCRIPTORS);
        own.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(routes.add_service(builder().build_v1()?).add_service(builder().build_v1alpha()?))
}

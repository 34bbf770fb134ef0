//! The coordinator of a cluster for one job. It has a throw-away CA, and listens on the network.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::descriptors;
use mpictl_common::ids::{JobId, UserName};
use mpictl_common::task;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Address, Key, Secret};
use mpictl_coordinator::Coordinator;
use mpictl_coordinator::cluster::ProviderNews;
use mpictl_coordinator::database::{Cipher, Database, FolderMirror};
use mpictl_coordinator::files::InputCopies;
use mpictl_coordinator::trust::{Trust, own_address};
use mpictl_proto::v1::{JobStatus, Remains};
use mpictl_providers::ProviderError;
use mpictl_providers::hosting::Hosting;
use mpictl_providers::link::ProviderMessage;
use mpictl_providers::runtime::{HostedCoordinator, LastingState, OpenPort};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::async_trait;

use super::ThisProcess;

pub struct Hosted {
    process: ThisProcess,
    coordinator: Coordinator,
    trust: Trust,
    port: u16,
    accepting: tokio::task::JoinHandle<()>,
    /// This receiver is never marked as seen, so that each clone of it learns of the submission.
    wanted: watch::Receiver<Wanted>,
}

impl Hosted {
    /// Starts the coordinator, and serves its port until the process exits.
    pub async fn open(
        process: ThisProcess,
        hosting: &Hosting,
        ca: Key,
        lasting: Option<LastingState>,
    ) -> Result<Self, ProviderError> {
        let OpenPort { listener, port, address } = open_port(hosting)?;
        descriptors::raise_limit();
        let (database, coordinator) = match lasting {
            Some(lasting) => take_over(lasting, &ca, hosting.node_timeout).await?,
            None => (
                Database::in_memory().map_err(ProviderError::internal)?,
                Coordinator::for_one_job(hosting.node_timeout),
            ),
        };
        // A database that is mirrored may be busy for as long as its folder takes.
        let trust =
            task::blocking_or_inline(move || Trust::for_one_job(ca, database, address)).await;
        let trust = trust.map_err(ProviderError::internal)?.map_err(ProviderError::internal)?;
        let mut wanted = coordinator.wanted().await.map_err(ProviderError::internal)?;
        if coordinator.only_job().await.map_err(ProviderError::internal)?.is_some() {
            wanted.mark_changed();
        }
        let (server, routes) = (trust.clone(), trust.add_services(coordinator.routes()));
        let accepting =
            task::spawn(async move { task::fatal(server.serve(listener, routes).await) });
        Ok(Self { process, coordinator, trust, port, accepting, wanted })
    }
}

#[async_trait]
impl HostedCoordinator for Hosted {
    fn port(&self) -> u16 {
        self.port
    }

    fn user_route(&self) -> Result<Route, ProviderError> {
        self.process.user_route(&self.coordinator)
    }

    fn name_job(&self, job: JobId) {
        self.coordinator.name_next_job(job);
    }

    fn wanted(&self) -> watch::Receiver<Wanted> {
        self.wanted.clone()
    }

    async fn hear(&self, message: ProviderMessage) {
        let news = match message {
            ProviderMessage::Token(uses, ttl, reply) => {
                let token = self.trust.create_token(None, uses, ttl).await;
                return drop(reply.send(token.map_err(|error| error.to_string())));
            }
            ProviderMessage::Lost(node, cause) => return self.coordinator.node_gone(node, cause),
            ProviderMessage::Abandoned(node, cause) => ProviderNews::Abandoned(node, cause),
            ProviderMessage::Progress(text) => ProviderNews::Progress(text),
            ProviderMessage::Failed(verdict) => ProviderNews::Failed(verdict),
            ProviderMessage::Suspended => ProviderNews::Suspended,
            ProviderMessage::Notice(text) => ProviderNews::Notice(text),
            ProviderMessage::Preempting(node, cause) => ProviderNews::Preempting(node, cause),
        };
        self.coordinator.hear_provider(news).await;
    }

    async fn expect_roster(&self, roster: Roster) {
        self.coordinator.expect_roster(roster).await;
    }

    async fn admit_nodes(
        &self,
        count: u32,
        secret: Secret,
        ttl: Duration,
    ) -> Result<(), ProviderError> {
        self.trust.expect_nodes(count, secret, ttl).await.map_err(ProviderError::internal)
    }

    async fn admit_user(
        &self,
        user: UserName,
        uses: u32,
        secret: Secret,
        ttl: Duration,
    ) -> Result<(), ProviderError> {
        self.trust.expect_user(user, uses, secret, ttl).await.map_err(ProviderError::internal)
    }

    async fn dismiss_agents(&self) {
        self.coordinator.dismiss().await;
    }

    fn serve_page(&self, listener: TcpListener) {
        self.coordinator.serve_page(listener);
    }

    async fn user_came(&self) {
        self.trust.user_came().await;
    }

    fn close_port(&self) {
        self.accepting.abort();
    }

    async fn users_gone(&self) {
        self.trust.users_gone().await;
    }

    async fn end_of_job(&self) -> Result<JobStatus, String> {
        self.coordinator.end_of_job().await.map_err(|status| status.message().to_owned())
    }

    async fn remains(&self, status: JobStatus) -> Option<Remains> {
        self.coordinator.export_job(status).await.ok()
    }
}

/// Starts a coordinator on the state that a folder holds, if it holds any.
async fn take_over(
    lasting: LastingState,
    ca: &Key,
    node_timeout: Duration,
) -> Result<(Database, Coordinator), ProviderError> {
    let LastingState { job, folder, working_copy } = lasting;
    let open = async {
        let copies = InputCopies::new(Arc::clone(&folder), Cipher::new(ca)?);
        let (mirror, held) = FolderMirror::open(folder, Cipher::new(ca)?).await?;
        let database =
            Database::take_over(working_copy, Arc::new(mirror), held, Vec::new()).await?;
        Ok::<_, Box<dyn std::error::Error>>((
            database.clone(),
            Coordinator::for_lasting_job(job, node_timeout, database, copies).await?,
        ))
    };
    open.await.map_err(|error| {
        ProviderError::internal(format!("cannot take over the job's state: {error}"))
    })
}

/// Listens on the first free port that the settings allow, and works out how agents reach it.
pub fn open_port(hosting: &Hosting) -> Result<OpenPort, ProviderError> {
    let (listener, bound) = listen(hosting).map_err(|error| {
        ProviderError::internal(format!(
            "cannot listen on {}: {error}; check coordinator.listen and coordinator.ports",
            hosting.listen
        ))
    })?;
    let address = match &hosting.advertise {
        Some(hosts) => {
            Address::with_default_port(hosts, bound.port()).map_err(ProviderError::usage)?
        }
        None => own_address(bound).map_err(|cause| {
            ProviderError::internal(format!(
                "cannot work out this host's address ({cause}); set coordinator.advertise"
            ))
        })?,
    };
    Ok(OpenPort { listener, port: bound.port(), address })
}

fn listen(hosting: &Hosting) -> io::Result<(TcpListener, SocketAddr)> {
    let mut tries =
        hosting.ports.clone().map(|port| Trust::listen(SocketAddr::new(hosting.listen, port)));
    let in_use = |tried: &io::Result<_>| {
        tried.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let listener = tries
        .find(|tried| !in_use(tried))
        .unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))?;
    let bound = listener.local_addr()?;
    Ok((listener, bound))
}

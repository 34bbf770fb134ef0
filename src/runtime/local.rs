//! The coordinator of a job on this machine. It keeps its state in memory and has no leases.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use mpictl_agent::{Config, Join};
use mpictl_common::identity::Identity;
use mpictl_common::ids::NodeName;
use mpictl_common::task;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Address, JoinToken};
use mpictl_coordinator::Coordinator;
use mpictl_coordinator::trust::Trust;
use mpictl_providers::ProviderError;
use mpictl_providers::runtime::{BoxFuture, LocalCoordinator};
use tonic::async_trait;

use super::{ThisProcess, base_agent_config};

pub struct Local {
    process: ThisProcess,
    coordinator: Coordinator,
}

impl Local {
    pub fn new(process: ThisProcess) -> Self {
        Self { process, coordinator: Coordinator::in_memory() }
    }
}

#[async_trait]
impl LocalCoordinator for Local {
    fn user_route(&self) -> Result<Route, ProviderError> {
        self.process.user_route(&self.coordinator)
    }

    fn agent(
        &self,
        name: NodeName,
        job_has_limits: bool,
        stop: BoxFuture<()>,
    ) -> BoxFuture<String> {
        let route = Route::InProcess(self.coordinator.transport(Identity::Node(name.clone())));
        let config =
            Config { name: Some(name), no_early_shepherd: job_has_limits, ..base_agent_config() };
        Box::pin(async move {
            match mpictl_agent::run(config, Join::Route(route), stop).await {
                Ok(()) => "its agent stopped".to_owned(),
                Err(error) => error.to_string(),
            }
        })
    }

    async fn listen(
        &self,
        agents: u32,
        ttl: Duration,
    ) -> Result<(JoinToken, BoxFuture<()>), ProviderError> {
        let no_port = |error| {
            ProviderError::internal(format!(
                "cannot listen on loopback for --local-agents: {error}"
            ))
        };
        let listener =
            Trust::listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).map_err(no_port)?;
        let bound = listener.local_addr().map_err(no_port)?;
        check_route(bound).map_err(|error| {
            ProviderError::internal(format!(
                "local agents cannot reach loopback: {error}; bring it up with `ip link set lo up`"
            ))
        })?;
        let address = bound.to_string().parse::<Address>();
        let address = address.map_err(ProviderError::internal)?;
        let trust = Trust::ephemeral(address).map_err(ProviderError::internal)?;
        let token = trust.create_token(None, agents, ttl).await.map_err(ProviderError::internal)?;
        let coordinator = self.coordinator.clone();
        let server = async move {
            task::fatal(trust.serve(listener, trust.add_services(coordinator.routes())).await);
        };
        Ok((token, Box::pin(server)))
    }

    async fn nodes_registered(&self, count: usize) {
        self.coordinator.nodes_registered(count).await;
    }

    fn node_gone(&self, node: NodeName, cause: String) {
        self.coordinator.node_gone(node, cause);
    }
}

/// Checks that the kernel has a route to an address, and sends nothing. A port can be bound on an
/// interface that is down, and agents would then dial it until the start timeout.
fn check_route(address: SocketAddr) -> std::io::Result<()> {
    UdpSocket::bind((address.ip(), 0))?.connect(address)
}

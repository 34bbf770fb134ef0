//! Jobs on this machine. The coordinator is in `run`. Its one agent is there too, or else
//! `--local-agents` starts several as child processes.
//!
//! Every plain `mpictl run` passes through here, so that path reads no file and opens no socket.

mod children;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::descriptors;
use mpictl_common::ids::NodeName;
use mpictl_common::spec::Spec;
use mpictl_common::task;
use mpictl_common::transport::Route;
use mpictl_common::units::{count, show_duration};
use tokio::sync::mpsc;
use tokio::time::timeout;

use self::children::ChildAgents;
use crate::runtime::LocalCoordinator;
use crate::settings::Settings;
use crate::{Deployer, Deployment, DryRun, NodeKind, Provider, ProviderError, Runtime, Submitter};

#[derive(Debug)]
pub struct LocalProvider;

#[async_trait(?Send)]
impl Provider for LocalProvider {
    fn name(&self) -> &'static str {
        "local"
    }

    fn configure(
        &self,
        _settings: &Settings,
        _submitter: Submitter<'_>,
    ) -> Result<Arc<dyn Deployer>, ProviderError> {
        Ok(Arc::new(LocalAgents::InProcess))
    }
}

/// The agents of a job on this machine.
#[derive(Debug)]
pub enum LocalAgents {
    /// One agent runs inside this process, and is named after the host.
    InProcess,
    /// An agent of each name runs as a child process, and joins over mTLS on loopback.
    Children(Vec<NodeName>),
}

#[async_trait(?Send)]
impl Deployer for LocalAgents {
    fn node_kind(&self) -> NodeKind {
        match self {
            Self::InProcess => NodeKind::ThisProcess,
            Self::Children(_) => NodeKind::ThisMachine,
        }
    }

    fn agent_count(&self) -> Option<u32> {
        match self {
            Self::InProcess => None,
            Self::Children(names) => Some(names.len() as u32),
        }
    }

    async fn dry_run(&self, _spec: &Spec, _runtime: &dyn Runtime) -> Result<DryRun, ProviderError> {
        Ok(DryRun::AskCoordinator)
    }

    /// Returns once every agent has joined.
    async fn deploy(
        &self,
        spec: &Spec,
        runtime: &dyn Runtime,
        deployment: &mut Deployment,
    ) -> Result<Route, ProviderError> {
        let (coordinator, limit) = (runtime.local_coordinator(), spec.start_timeout());
        let (first_loss, mut lost) = mpsc::channel(1);
        let reporter = LossReporter { coordinator: coordinator.clone(), first_loss };
        match self {
            Self::InProcess => start_in_process(spec, reporter, deployment)?,
            Self::Children(names) => start_children(names, limit, reporter, deployment).await?,
        }
        let agents = self.agent_count().unwrap_or(1) as usize;
        tokio::select! {
            joined = timeout(limit, coordinator.nodes_registered(agents)) => joined.map_err(|_| {
                let (agents, limit) = (count(agents, "local agent"), show_duration(limit));
                ProviderError::internal(format!(
                    "{agents} took more than {limit} to join; raise --start-timeout"
                ))
            })?,
            Some((node, cause)) = lost.recv() => {
                return Err(ProviderError::internal(format!("node {node} did not start: {cause}")));
            }
        }
        coordinator.user_route()
    }
}

/// Tells of agents that end: to `deploy` while that waits for them, and later to the coordinator.
struct LossReporter {
    coordinator: Arc<dyn LocalCoordinator>,
    /// It holds one loss, since the first one fails the run.
    first_loss: mpsc::Sender<(NodeName, String)>,
}

impl LossReporter {
    fn report(&self, node: NodeName, cause: String) {
        let _ = self.first_loss.try_send((node.clone(), cause.clone()));
        self.coordinator.node_gone(node, cause);
    }
}

fn start_in_process(
    spec: &Spec,
    reporter: LossReporter,
    deployment: &mut Deployment,
) -> Result<(), ProviderError> {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let name = host.to_string_lossy().parse::<NodeName>().or_else(|_| "localhost".parse());
    let name = name.map_err(ProviderError::internal)?;
    let has_limits = spec.limits() != Default::default();
    let stop = Box::pin(deployment.stopping());
    let mut agent = reporter.coordinator.agent(name.clone(), has_limits, stop);
    let stopping = deployment.stopping();
    deployment.spawn(async move {
        tokio::select! {
            biased;
            () = stopping => drop(agent.await),
            cause = &mut agent => reporter.report(name, cause),
        }
    });
    Ok(())
}

async fn start_children(
    names: &[NodeName],
    token_life: Duration,
    reporter: LossReporter,
    deployment: &mut Deployment,
) -> Result<(), ProviderError> {
    let (token, server) = reporter.coordinator.listen(names.len() as u32, token_life).await?;
    let mut agents = ChildAgents::start(names, &token).await.map_err(ProviderError::internal)?;
    // The limit is raised only now, so that the agents have the user's own to pass on to ranks.
    descriptors::raise_limit();
    task::spawn(server);
    let stopping = deployment.stopping();
    deployment.spawn(async move {
        let mut stopping = pin!(stopping);
        loop {
            tokio::select! {
                biased;
                () = &mut stopping => break,
                (node, cause) = agents.lost() => reporter.report(node, cause),
            }
        }
        agents.stop().await;
    });
    Ok(())
}

//! Jobs inside a batch allocation. One agent runs on each of its hosts, started with the batch
//! system's own launcher.
//!
//! `system` detects an allocation, `allocation` reads what it holds, and `agents` runs the
//! launchers. The set of hosts is fixed, so the coordinator is given a roster and no agent is ever
//! replaced.

mod agent_command;
mod agents;
mod allocation;
mod host_variables;
mod launcher;
mod processes;
pub mod slurm;
mod slurm_job;
mod srun;
mod system;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::sync::Arc;

use async_trait::async_trait;
use mpictl_common::hosts::Hosts;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::trust::Key;

use self::allocation::Allocation;
use self::system::System;
use crate::settings::Settings;
use crate::{
    Deployer, Deployment, DryRun, NodeKind, Provider, ProviderError, Runtime, Submitter, Variables,
};

#[derive(Debug)]
pub struct BatchProvider;

#[async_trait(?Send)]
impl Provider for BatchProvider {
    fn name(&self) -> &'static str {
        "batch"
    }

    fn setting_keys(&self) -> &'static [&'static str] {
        &["batch.launcher", "batch.hostfile", "batch.binary", "batch.token-dir"]
    }

    fn is_detected(&self, variables: Variables<'_>) -> bool {
        System::detect(variables).is_some()
    }

    fn configure(
        &self,
        settings: &Settings,
        submitter: Submitter<'_>,
    ) -> Result<Arc<dyn Deployer>, ProviderError> {
        let allocation = Allocation::read(settings, submitter.variables, submitter.hosts);
        Ok(Arc::new(allocation.map_err(ProviderError::usage)?))
    }

    fn commands(&self) -> &'static [&'static str] {
        &[agent_command::NAME]
    }

    async fn run_command(
        &self,
        _command: &str,
        arguments: &[OsString],
        runtime: &dyn Runtime,
    ) -> Result<(), ProviderError> {
        agent_command::run(arguments, runtime).await
    }
}

#[async_trait(?Send)]
impl Deployer for Allocation {
    fn node_kind(&self) -> NodeKind {
        NodeKind::Hosts
    }

    fn allocated_hosts(&self) -> Option<&Hosts> {
        Some(&self.hosts)
    }

    /// Fills every slot, or under `--ppn` uses every host.
    fn default_ranks(&self, ranks_per_node: Option<u32>, cpus_per_rank: u32) -> Option<u32> {
        let room = self.room(cpus_per_rank).map(|(_, ranks)| ranks);
        Some(match ranks_per_node {
            Some(each) => self.host_count().saturating_mul(each),
            None => room.fold(0, u32::saturating_add).max(1),
        })
    }

    async fn dry_run(&self, spec: &Spec, _runtime: &dyn Runtime) -> Result<DryRun, ProviderError> {
        Ok(DryRun::Nodes(self.roster(spec.limits().cpus.unwrap_or(1))))
    }

    async fn deploy(
        &self,
        spec: &Spec,
        runtime: &dyn Runtime,
        deployment: &mut Deployment,
    ) -> Result<Route, ProviderError> {
        let ca = Key::generate().map_err(ProviderError::internal)?;
        let coordinator = runtime.host_coordinator(&self.hosting, ca, None).await?;
        coordinator.expect_roster(self.roster(spec.limits().cpus.unwrap_or(1))).await;
        let (allocation, spec) = (self.clone(), spec.clone());
        deployment.provide_for(coordinator, |link| agents::provide(allocation, spec, link))
    }
}

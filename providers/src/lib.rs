//! Providers: the ways of getting agents started for a job.
//!
//! Each provider is one folder that implements [`Provider`], and one line in [`PROVIDERS`]. The rest
//! of mpictl reaches providers only through that table. A run goes like this:
//!
//! 1. [`Provider::configure`] reads the user's settings and returns a [`Deployer`].
//! 2. [`Deployer::deploy`] gets a coordinator running, and records what it holds in a [`Deployment`].
//! 3. `run` submits the job. The provider learns through a [`link::ProviderLink`] which agents the
//!    job lacks, starts them, and reports those that it loses.
//! 4. `run` stops and closes the [`Deployment`].
//!
//! This crate uses neither the coordinator nor the agent. It asks a [`Runtime`] to start them.

mod agent_host;
pub mod batch;
mod cluster_coordinator;
mod deployment;
mod error;
pub mod hosting;
pub mod kubernetes;
pub mod link;
pub mod local;
pub mod mesos;
mod name_patterns;
mod provider;
mod remote;
pub mod runtime;
pub mod settings;
mod start_failure;
mod yarn;

use std::sync::Arc;

pub use self::agent_host::AgentHost;
pub use self::deployment::Deployment;
pub use self::error::ProviderError;
pub use self::name_patterns::matches_any;
pub use self::provider::{
    Deployer, Diagnosis, DryRun, NodeKind, PlannedContainer, Provider, Submitter, Variables,
    variable,
};
pub use self::remote::{RemoteCoordinator, RemoteJob, RemoteJobs};
pub use self::runtime::Runtime;

/// Every provider, in the order in which the help lists them.
pub static PROVIDERS: &[&dyn Provider] = &[
    &local::LocalProvider,
    &yarn::YarnProvider,
    &mesos::MesosProvider,
    &batch::BatchProvider,
    &kubernetes::KubernetesProvider,
];

/// Finds the provider that has this `--on` name, in any case.
pub fn named(name: &str) -> Option<&'static dyn Provider> {
    PROVIDERS.iter().copied().find(|provider| provider.name().eq_ignore_ascii_case(name))
}

/// Finds the provider whose allocation this process is inside.
pub fn detect(variables: Variables<'_>) -> Option<&'static dyn Provider> {
    PROVIDERS.iter().copied().find(|provider| provider.is_detected(variables))
}

/// Finds the provider that has this hidden command.
pub fn with_command(command: &str) -> Option<&'static dyn Provider> {
    PROVIDERS.iter().copied().find(|provider| provider.commands().contains(&command))
}

/// Lists every key of `--set` and `config.toml`.
pub fn setting_keys() -> impl Iterator<Item = &'static str> {
    let of_providers = PROVIDERS.iter().flat_map(|provider| provider.setting_keys());
    hosting::KEYS.into_iter().chain(of_providers.copied())
}

/// Finds a job whose coordinator a provider keeps in its cluster. `id` is the job's own id, or the
/// provider's id for it.
pub fn find_job(id: &str, runtime: &Arc<dyn Runtime>) -> Option<Arc<dyn RemoteJob>> {
    PROVIDERS.iter().find_map(|provider| provider.find_job(id, runtime))
}

/// Describes the provider's container that this process is in, or else an ordinary host.
pub fn agent_host() -> AgentHost {
    PROVIDERS.iter().find_map(|provider| provider.agent_host()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keys_and_commands_each_lead_to_one_provider() {
        for (index, provider) in PROVIDERS.iter().enumerate() {
            let name = provider.name();
            assert!(PROVIDERS[..index].iter().all(|earlier| earlier.name() != name));
            assert_eq!(named(&name.to_uppercase()).map(|found| found.name()), Some(name));
            for key in provider.setting_keys() {
                assert!(key.starts_with(&format!("{name}.")), "{key}");
            }
            for command in provider.commands() {
                assert!(command.starts_with(&format!("{name}-")), "{command}");
                assert_eq!(with_command(command).map(|found| found.name()), Some(name));
            }
        }
    }
}

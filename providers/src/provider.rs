//! The traits that every provider implements. Most methods have a default, so a new provider needs
//! only a name, [`Provider::configure`], and the three required methods of [`Deployer`].

use std::ffi::OsString;
use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use mpictl_common::demand::Roster;
use mpictl_common::hosts::Hosts;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::units::Size;

use crate::settings::Settings;
use crate::{AgentHost, Deployment, ProviderError, RemoteJob, RemoteJobs, Runtime};

/// One way of getting agents started. A value of it holds no state.
#[async_trait(?Send)]
pub trait Provider: Debug + Sync {
    /// Returns the value of `--on` and `MPICTL_ON` that chooses this provider.
    fn name(&self) -> &'static str;

    /// Returns the name that messages use for this provider.
    fn title(&self) -> &'static str {
        self.name()
    }

    /// Lists the provider's keys for `--set` and `config.toml`. Each starts with its name and a dot.
    /// For a provider that has none, `run` reads no settings file.
    fn setting_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Says whether the environment shows that this process is inside one of the provider's
    /// allocations. A job then runs there unless the user names another place.
    fn is_detected(&self, _variables: Variables<'_>) -> bool {
        false
    }

    /// Reads and checks the settings. It starts nothing.
    fn configure(
        &self,
        settings: &Settings,
        submitter: Submitter<'_>,
    ) -> Result<Arc<dyn Deployer>, ProviderError>;

    /// Says whether a job can outlive its `run`, as `--detach` needs. Such a provider keeps the
    /// coordinator in its cluster, and implements [`Self::find_job`] and [`Self::jobs`].
    fn can_detach(&self) -> bool {
        false
    }

    /// Finds a job for `status`, `logs`, `wait` or `kill`, by its own id or by the provider's id
    /// for it. Every such command calls this, so it must not use the network.
    fn find_job(&self, _id: &str, _runtime: &Arc<dyn Runtime>) -> Option<Arc<dyn RemoteJob>> {
        None
    }

    /// Returns a way to list the user's jobs, if this host shows a sign that they may have any.
    fn jobs(&self, _runtime: &Arc<dyn Runtime>) -> Option<Box<dyn RemoteJobs>> {
        None
    }

    /// Lists the hidden `mpictl` commands that the provider runs on other hosts. Each starts with
    /// its name and a hyphen.
    fn commands(&self) -> &'static [&'static str] {
        &[]
    }

    /// Runs one of [`Self::commands`] in this process.
    async fn run_command(
        &self,
        command: &str,
        _arguments: &[OsString],
        _runtime: &dyn Runtime,
    ) -> Result<(), ProviderError> {
        Err(ProviderError::usage(format!("{} has no command {command}", self.title())))
    }

    /// Describes the provider's container, if this process is in one.
    fn agent_host(&self) -> Option<AgentHost> {
        None
    }

    /// Checks for `mpictl doctor` that the provider can be used from this host. Returns `None` if
    /// the provider has no such check.
    async fn diagnose(&self, _runtime: &dyn Runtime) -> Option<Diagnosis> {
        None
    }
}

/// A provider together with the user's settings: all that is needed to set up one run.
#[async_trait(?Send)]
pub trait Deployer: Debug + Send + Sync {
    /// Says what the job's nodes will be, which decides some of the job's defaults.
    fn node_kind(&self) -> NodeKind;

    /// Says whether the nodes have the files of an image, so that the submitter's paths mean nothing there.
    fn has_image(&self) -> bool {
        false
    }

    /// Says whether only the provider's cluster can judge constraints, `--spread` and `--pack`. The
    /// coordinator is then given the job without them.
    fn tests_attributes(&self) -> bool {
        false
    }

    /// Returns the number of agents, if the user has stated it. Ranks are then spread over them all.
    fn agent_count(&self) -> Option<u32> {
        None
    }

    /// Returns the hosts and slots that were allocated before the run began.
    fn allocated_hosts(&self) -> Option<&Hosts> {
        None
    }

    /// Returns the number of ranks for a job with neither `-n` nor `--nodes`, if the provider
    /// decides it. `ranks_per_node` is the value of `--ppn`.
    fn default_ranks(&self, _ranks_per_node: Option<u32>, _cpus_per_rank: u32) -> Option<u32> {
        None
    }

    /// Refuses a job that asks for something that this provider can never give. It is called before
    /// [`Self::dry_run`] and [`Self::deploy`].
    fn check(&self, _spec: &Spec) -> Result<(), ProviderError> {
        Ok(())
    }

    /// Works out what the job would get, and starts no rank.
    async fn dry_run(&self, spec: &Spec, runtime: &dyn Runtime) -> Result<DryRun, ProviderError>;

    /// Gets a coordinator running, and returns the route by which the job is submitted to it.
    ///
    /// The inputs of `spec` list their entries.
    ///
    /// A signal may cancel this call at any await. So whatever must be undone goes into
    /// `deployment` at once. The caller closes that, however this call ends.
    async fn deploy(
        &self,
        spec: &Spec,
        runtime: &dyn Runtime,
        deployment: &mut Deployment,
    ) -> Result<Route, ProviderError>;
}

/// What a job's nodes are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeKind {
    /// The only node is an agent inside `run`.
    ThisProcess,
    /// The nodes are agents on the submitter's machine.
    ThisMachine,
    /// The nodes exist whatever the job asks for, and are taken to have the submitter's files.
    Hosts,
    /// The nodes are sized for the job, and have none of the submitter's files.
    Containers,
}

/// What a provider may learn from the command that submits a job, besides its settings.
#[derive(Clone, Copy)]
pub struct Submitter<'a> {
    pub variables: Variables<'a>,
    /// The hosts that the command line names.
    pub hosts: Option<&'a Hosts>,
}

impl Default for Submitter<'_> {
    fn default() -> Self {
        Self { variables: &variable, hosts: None }
    }
}

/// Looks up an environment variable. Tests pass their own in place of [`variable`].
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Reads a variable of this process. A blank one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value)
}

/// A provider's answer to `--dry-run`.
pub enum DryRun {
    /// Deploying costs nothing, so the caller should deploy and ask the coordinator for its plan.
    AskCoordinator,
    /// The job would run on these nodes. The caller works out where each rank would go.
    Nodes(Roster),
    /// The job would get these containers now. If they are too few, `wait` says what it would wait for.
    Containers { containers: Vec<PlannedContainer>, wait: Option<String> },
    /// This text says what the provider would ask its cluster for.
    Summary(String),
}

/// A container that a dry run would have started.
pub struct PlannedContainer {
    pub host: String,
    pub ranks: u32,
    pub cpus: u64,
    pub memory: Size,
}

/// A line of `mpictl doctor`.
pub struct Diagnosis {
    /// The software that was checked.
    pub subject: &'static str,
    /// What was found. It is `Ok(None)` if the software is not installed on this host.
    pub found: Result<Option<String>, ProviderError>,
}

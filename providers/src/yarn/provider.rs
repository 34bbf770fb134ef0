//! YARN as a provider: its settings, its checks of a job, and its hidden commands.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::units::count;

use super::client::{BridgeSetup, YarnClient};
use super::config::{Config, KEYS};
use super::container::{self, MASTER_COMMAND, WORKER_COMMAND};
use super::find::YarnJob;
use super::list::YarnJobs;
use super::record::JobRecord;
use super::{agent_host, submission};
use crate::hosting::Hosting;
use crate::settings::Settings;
use crate::{
    AgentHost, Deployer, Deployment, Diagnosis, DryRun, NodeKind, Provider, ProviderError,
    RemoteJob, RemoteJobs, Runtime, Submitter, variable,
};

#[derive(Debug)]
pub struct YarnProvider;

#[async_trait(?Send)]
impl Provider for YarnProvider {
    fn name(&self) -> &'static str {
        "yarn"
    }

    fn title(&self) -> &'static str {
        "YARN"
    }

    fn setting_keys(&self) -> &'static [&'static str] {
        &KEYS
    }

    fn configure(
        &self,
        settings: &Settings,
        _submitter: Submitter<'_>,
    ) -> Result<Arc<dyn Deployer>, ProviderError> {
        Ok(Arc::new(YarnDeployer::read(settings)?))
    }

    fn can_detach(&self) -> bool {
        true
    }

    fn find_job(&self, id: &str, runtime: &Arc<dyn Runtime>) -> Option<Arc<dyn RemoteJob>> {
        Some(Arc::new(YarnJob::find(id, runtime)?))
    }

    fn jobs(&self, runtime: &Arc<dyn Runtime>) -> Option<Box<dyn RemoteJobs>> {
        let is_installed = runtime.settings().is_ok_and(|settings| is_installed(&settings));
        let may_have_jobs = is_installed || JobRecord::all(&**runtime).next().is_some();
        may_have_jobs.then(|| Box::new(YarnJobs::new(is_installed, runtime)) as Box<dyn RemoteJobs>)
    }

    fn commands(&self) -> &'static [&'static str] {
        &[MASTER_COMMAND, WORKER_COMMAND]
    }

    async fn run_command(
        &self,
        command: &str,
        arguments: &[OsString],
        runtime: &dyn Runtime,
    ) -> Result<(), ProviderError> {
        match (command, arguments) {
            (MASTER_COMMAND, []) => container::run_master(runtime).await,
            (WORKER_COMMAND, []) => container::run_worker(runtime).await,
            _ => Err(ProviderError::usage(format!("{command} takes no arguments"))),
        }
    }

    fn agent_host(&self) -> Option<AgentHost> {
        agent_host::detect(|name| std::env::var_os(name))
    }

    async fn diagnose(&self, runtime: &dyn Runtime) -> Option<Diagnosis> {
        Some(Diagnosis { subject: "Hadoop", found: describe_cluster(runtime).await })
    }
}

/// Tells whether this host shows any sign of Hadoop.
fn is_installed(settings: &Settings) -> bool {
    ["HADOOP_HOME", "HADOOP_CONF_DIR"].into_iter().find_map(variable).is_some()
        || which::which("hadoop").is_ok()
        || settings.text("yarn.classpath").is_some()
}

/// Asks the ResourceManager what it has. Returns `None` if this host shows no sign of Hadoop.
async fn describe_cluster(runtime: &dyn Runtime) -> Result<Option<String>, ProviderError> {
    let settings = runtime.settings()?;
    if !is_installed(&settings) {
        return Ok(None);
    }
    Ok(Some(YarnDeployer::read(&settings)?.connect(runtime).await?.describe().await?))
}

/// What the user has set for a run on YARN.
#[derive(Debug)]
pub(super) struct YarnDeployer {
    pub config: Config,
    pub hosting: Hosting,
}

impl YarnDeployer {
    pub fn read(settings: &Settings) -> Result<Self, ProviderError> {
        Ok(Self { config: Config::read(settings)?, hosting: Hosting::read(settings)? })
    }

    /// Finds the site's Hadoop and starts a bridge to it.
    pub async fn connect(&self, runtime: &dyn Runtime) -> Result<YarnClient, ProviderError> {
        Ok(YarnClient::open(BridgeSetup::find(&self.config, &cache_dir(runtime)?).await?).await?)
    }
}

/// Starts a bridge to the Hadoop that a job was submitted to, or else to the one of the settings.
pub(super) async fn reconnect(
    record: Option<&JobRecord>,
    runtime: &dyn Runtime,
) -> Result<YarnClient, ProviderError> {
    let deployer = YarnDeployer::read(&runtime.settings()?)?;
    match record.and_then(JobRecord::bridge_setup) {
        Some(setup) => {
            Ok(YarnClient::open(setup.renewed(&deployer.config, &cache_dir(runtime)?).await?)
                .await?)
        }
        None => deployer.connect(runtime).await,
    }
}

fn cache_dir(runtime: &dyn Runtime) -> Result<PathBuf, ProviderError> {
    runtime.cache_dir().ok_or_else(|| {
        ProviderError::usage("HOME is not set, so there is nowhere to keep the Java bridge")
    })
}

#[async_trait(?Send)]
impl Deployer for YarnDeployer {
    fn node_kind(&self) -> NodeKind {
        NodeKind::Containers
    }

    /// Refuses what could be judged only after a container had been taken.
    fn check(&self, spec: &Spec) -> Result<(), ProviderError> {
        let layout = spec.layout();
        let mut keys = spec
            .constraints()
            .iter()
            .map(|it| it.key())
            .chain(layout.spread.as_deref())
            .chain(layout.pack.as_deref());
        if let Some(key) = keys.find(|key| ["node", "cpu_model"].contains(key)) {
            return Err(ProviderError::usage(format!(
                "YARN does not report {key}; use host, rack, label or a node attribute"
            )));
        }
        if spec.limits().require_cgroups {
            return Err(ProviderError::usage(
                "YARN gives a container no cgroups of its own: leave out --require-limits",
            ));
        }
        Ok(())
    }

    async fn dry_run(&self, spec: &Spec, runtime: &dyn Runtime) -> Result<DryRun, ProviderError> {
        let plan = self.connect(runtime).await?.prepare(spec, &self.config).await?.plan;
        let (queue, hosts) = (self.config.queue(), count(plan.hosts.len(), "host"));
        Ok(DryRun::Summary(format!("{}, in queue {queue}, on any of {hosts}", plan.describe())))
    }

    async fn deploy(
        &self,
        spec: &Spec,
        runtime: &dyn Runtime,
        deployment: &mut Deployment,
    ) -> Result<Route, ProviderError> {
        submission::submit(self, spec, runtime, deployment).await
    }
}

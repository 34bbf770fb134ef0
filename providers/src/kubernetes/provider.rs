//! Kubernetes as a provider: its settings, its checks of a job, and its hidden commands.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;

use super::cluster::Cluster;
use super::config::{Binary, Config, KEYS};
use super::find::KubernetesJob;
use super::list::KubernetesJobs;
use super::manifests::{Inputs, JobName, Manifests, POD_UID};
use super::mounted::MountedDeployer;
use super::record::JobRecord;
use super::{coordinator_pod, handover, submission, worker_pod};
use crate::hosting::Hosting;
use crate::settings::Settings;
use crate::{
    AgentHost, Deployer, Deployment, DryRun, NodeKind, Provider, ProviderError, RemoteJob,
    RemoteJobs, Runtime, Submitter, variable,
};

#[derive(Debug)]
pub struct KubernetesProvider;

#[async_trait(?Send)]
impl Provider for KubernetesProvider {
    fn name(&self) -> &'static str {
        "kubernetes"
    }

    fn title(&self) -> &'static str {
        "Kubernetes"
    }

    fn setting_keys(&self) -> &'static [&'static str] {
        &KEYS
    }

    fn configure(
        &self,
        settings: &Settings,
        _submitter: Submitter<'_>,
    ) -> Result<Arc<dyn Deployer>, ProviderError> {
        if let Some(deployer) = MountedDeployer::read(settings)? {
            return Ok(Arc::new(deployer));
        }
        Ok(Arc::new(PodDeployer {
            config: Config::read(settings)?,
            cluster: Cluster::of_settings(settings)?,
            node_timeout: Hosting::read(settings)?.node_timeout,
        }))
    }

    fn can_detach(&self) -> bool {
        true
    }

    fn find_job(&self, id: &str, runtime: &Arc<dyn Runtime>) -> Option<Arc<dyn RemoteJob>> {
        Some(Arc::new(KubernetesJob::find(id, runtime)?))
    }

    fn jobs(&self, runtime: &Arc<dyn Runtime>) -> Option<Box<dyn RemoteJobs>> {
        // A kubeconfig alone is no sign that mpictl is used with its cluster.
        let is_named =
            variable("MPICTL_ON").is_some_and(|on| on.trim().eq_ignore_ascii_case(self.name()));
        let is_set_up =
            |settings: &Settings| is_named || KEYS.iter().any(|key| settings.text(key).is_some());
        let cluster =
            runtime.settings().ok().filter(is_set_up).and_then(|it| Cluster::of_settings(&it).ok());
        let may_have_jobs = cluster.is_some() || !JobRecord::all(&**runtime).is_empty();
        may_have_jobs
            .then(|| Box::new(KubernetesJobs::new(cluster, runtime)) as Box<dyn RemoteJobs>)
    }

    fn commands(&self) -> &'static [&'static str] {
        &[coordinator_pod::COMMAND, worker_pod::COMMAND]
    }

    async fn run_command(
        &self,
        command: &str,
        arguments: &[OsString],
        runtime: &dyn Runtime,
    ) -> Result<(), ProviderError> {
        match (command, arguments, variable(POD_UID)) {
            (coordinator_pod::COMMAND, [], Some(_)) => coordinator_pod::run(runtime).await,
            (worker_pod::COMMAND, [], Some(_)) => worker_pod::run(runtime).await,
            _ => Err(ProviderError::usage(format!("only mpictl's own pods run {command}"))),
        }
    }

    fn agent_host(&self) -> Option<AgentHost> {
        // A cache would end with the pod.
        variable(POD_UID).map(|_| AgentHost { home_is_shared: true, ..AgentHost::default() })
    }
}

/// What the user has set for a run whose pods mpictl makes.
#[derive(Debug)]
pub(super) struct PodDeployer {
    pub config: Config,
    pub cluster: Cluster,
    pub node_timeout: Duration,
}

/// A job that has a name and manifests. Nothing of it exists yet.
pub(super) struct Prepared {
    pub name: JobName,
    pub manifests: Manifests,
    /// What pods are sent, unless their image has mpictl.
    pub binary: Option<Bytes>,
}

impl PodDeployer {
    async fn prepare(&self, spec: &Spec, runtime: &dyn Runtime) -> Result<Prepared, ProviderError> {
        let binary = match &self.config.binary {
            Binary::Own => Some(handover::read_binary(Path::new("/proc/self/exe")).await?),
            Binary::File(path) => Some(handover::read_binary(path).await?),
            Binary::Installed(_) => None,
        };
        let name = JobName(JobId::random().map_err(ProviderError::internal)?);
        let (user, binary_bytes) =
            (runtime.user()?, binary.as_ref().map_or(0, |it| it.len() as u64));
        let inputs = Inputs { name, spec, config: &self.config, user: user.as_str(), binary_bytes };
        Ok(Prepared { name, manifests: inputs.manifests().map_err(ProviderError::usage)?, binary })
    }
}

#[async_trait(?Send)]
impl Deployer for PodDeployer {
    fn node_kind(&self) -> NodeKind {
        NodeKind::Containers
    }

    fn has_image(&self) -> bool {
        true
    }

    fn tests_attributes(&self) -> bool {
        true
    }

    fn check(&self, spec: &Spec) -> Result<(), ProviderError> {
        match spec.limits().require_cgroups {
            true => Err(ProviderError::usage(
                "Kubernetes gives a pod no cgroups for each rank: leave out --require-limits",
            )),
            false => Ok(()),
        }
    }

    async fn dry_run(&self, spec: &Spec, runtime: &dyn Runtime) -> Result<DryRun, ProviderError> {
        let manifests = self.prepare(spec, runtime).await?.manifests;
        manifests.show(spec).map(DryRun::Summary).map_err(ProviderError::internal)
    }

    async fn deploy(
        &self,
        spec: &Spec,
        runtime: &dyn Runtime,
        deployment: &mut Deployment,
    ) -> Result<Route, ProviderError> {
        let prepared = self.prepare(spec, runtime).await?;
        submission::submit(self, prepared, spec, runtime, deployment).await
    }
}

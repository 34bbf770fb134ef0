//! Mesos as a provider: joins the settings, the job and this host's ports to the framework.

use std::sync::Arc;

use async_trait::async_trait;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::trust::Key;

use super::binary::Binary;
use super::config::{Config, KEYS, Source};
use super::framework::Framework;
use super::plan::Plan;
use crate::hosting::Hosting;
use crate::settings::Settings;
use crate::{Deployer, Deployment, DryRun, NodeKind, Provider, ProviderError, Runtime, Submitter};

#[derive(Debug)]
pub struct MesosProvider;

#[async_trait(?Send)]
impl Provider for MesosProvider {
    fn name(&self) -> &'static str {
        "mesos"
    }

    fn title(&self) -> &'static str {
        "Mesos"
    }

    fn setting_keys(&self) -> &'static [&'static str] {
        &KEYS
    }

    fn configure(
        &self,
        settings: &Settings,
        _submitter: Submitter<'_>,
    ) -> Result<Arc<dyn Deployer>, ProviderError> {
        let config = Config::read(settings).map_err(ProviderError::usage)?;
        let hosting = Hosting::read(settings)?;
        let (first, last) = hosting.ports.clone().into_inner();
        if config.binary == Source::Served && first == last && first != 0 {
            return Err(ProviderError::usage(
                "serving mpictl to the tasks takes a second port: widen coordinator.ports, or set mesos.binary",
            ));
        }
        Ok(Arc::new(MesosDeployer { config, hosting }))
    }
}

/// What the user has set for a run on Mesos.
#[derive(Debug)]
struct MesosDeployer {
    config: Config,
    hosting: Hosting,
}

#[async_trait(?Send)]
impl Deployer for MesosDeployer {
    fn node_kind(&self) -> NodeKind {
        NodeKind::Containers
    }

    /// Refuses a constraint that no offer could ever meet.
    fn check(&self, spec: &Spec) -> Result<(), ProviderError> {
        if spec.constraints().iter().any(|constraint| constraint.key() == "node") {
            return Err(ProviderError::usage(
                "under Mesos a node is named when its task starts: constrain host",
            ));
        }
        Ok(())
    }

    async fn dry_run(&self, spec: &Spec, _runtime: &dyn Runtime) -> Result<DryRun, ProviderError> {
        Ok(self.framework(spec).preview().await?)
    }

    async fn deploy(
        &self,
        spec: &Spec,
        runtime: &dyn Runtime,
        deployment: &mut Deployment,
    ) -> Result<Route, ProviderError> {
        let (framework, binary) = (self.framework(spec), self.prepare_binary(runtime).await?);
        let ca = Key::generate().map_err(ProviderError::internal)?;
        let coordinator = runtime.host_coordinator(&self.hosting, ca, None).await?;
        let node_timeout = self.hosting.node_timeout;
        deployment.provide_for(coordinator, move |link| async move {
            framework.provide(link, binary, node_timeout).await;
            Ok(())
        })
    }
}

impl MesosDeployer {
    fn framework(&self, spec: &Spec) -> Framework {
        Framework::new(self.config.clone(), Plan::new(spec, &self.config))
    }

    /// Works out the binary's checksum, and starts to serve the binary if tasks download it from us.
    async fn prepare_binary(&self, runtime: &dyn Runtime) -> Result<Binary, ProviderError> {
        // The first port is left to the coordinator, since a forwarded address may depend on it.
        let (first, last) = self.hosting.ports.clone().into_inner();
        let rest =
            Hosting { ports: first.saturating_add(1).min(last)..=last, ..self.hosting.clone() };
        let port = (self.config.binary == Source::Served).then(|| runtime.open_port(&rest));
        Binary::prepare(&self.config, port.transpose()?).await.map_err(|error| {
            ProviderError::internal(format!("cannot read this program's own file: {error}"))
        })
    }
}

//! Jobs on Mesos: joins the settings, the job and this host's ports to the framework.

use mpictl_common::spec::Spec;
use mpictl_proto::v1::Verdict;
use mpictl_providers::hosting::Hosting;
use mpictl_providers::link::Link;
use mpictl_providers::mesos::{Binary, Config, Framework, Plan, Preview, Source};
use mpictl_providers::settings::Settings;

use crate::failure::Failure;
use crate::report::table;
use crate::{console, hosted};

/// What the user has set for a run on Mesos.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    config: Config,
    pub hosting: Hosting,
}

/// A framework that has yet to subscribe.
pub struct Provider {
    framework: Framework,
    binary: Binary,
    hosting: Hosting,
}

impl Request {
    pub fn read(settings: &Settings) -> Result<Self, Failure> {
        let config = Config::read(settings).map_err(Failure::usage)?;
        let hosting = Hosting::read(settings).map_err(Failure::usage)?;
        let (first, last) = hosting.ports.clone().into_inner();
        if config.binary == Source::Served && first == last && first != 0 {
            return Err(Failure::usage(
                "serving mpictl to the tasks takes a second port: widen coordinator.ports, or set mesos.binary",
            ));
        }
        Ok(Self { config, hosting })
    }

    pub async fn provider(&self, spec: &Spec) -> Result<Provider, Failure> {
        let framework = self.framework(spec)?;
        // The first port is the coordinator's, which a forwarded address may depend on.
        let (first, last) = self.hosting.ports.clone().into_inner();
        let rest =
            Hosting { ports: first.saturating_add(1).min(last)..=last, ..self.hosting.clone() };
        let port = (self.config.binary == Source::Served).then(|| hosted::open_port(&rest));
        let binary = Binary::prepare(&self.config, port.transpose()?).await.map_err(|error| {
            Failure::launcher(format!("cannot read this program's own file: {error}"))
        })?;
        Ok(Provider { framework, binary, hosting: self.hosting.clone() })
    }

    /// Prints the tasks that a run would cut from the present offers.
    pub async fn preview(&self, spec: &Spec) -> Result<(), Failure> {
        let preview = self.framework(spec)?.preview().await;
        let Preview { tasks, shortfall } = preview.map_err(|it| Failure::launcher(it.message))?;
        if !tasks.is_empty() {
            let rows = tasks.into_iter().map(|(host, ranks, cpus, memory)| {
                [host, ranks.to_string(), cpus.to_string(), memory.to_string()]
            });
            console::print(&table::render(["HOST", "RANKS", "CPUS", "MEMORY"], rows))?;
        }
        if let Some(shortfall) = shortfall {
            console::say(&format!("the job would wait for more offers: {shortfall}"));
        }
        Ok(())
    }

    fn framework(&self, spec: &Spec) -> Result<Framework, Failure> {
        let plan = Plan::new(spec, &self.config).map_err(Failure::usage)?;
        Ok(Framework::new(self.config.clone(), plan))
    }
}

impl Provider {
    pub async fn provide(self, link: Link) -> Result<(), Verdict> {
        self.framework.provide(link, self.binary, self.hosting.node_timeout).await;
        Ok(())
    }
}

//! Jobs on YARN: the client's side, the two commands that run in containers, and finding a job again.

pub mod container;
mod find;
mod record;
mod submission;

use mpictl_common::spec::Spec;
use mpictl_providers::hosting::Hosting;
use mpictl_providers::settings::Settings;
use mpictl_providers::yarn::{self, Access, Config, Yarn};

pub use self::find::{Found, live_routes};
pub use self::submission::Submission;
use crate::failure::Failure;
use crate::profile::user_directory;

/// What the user has set for a run on YARN.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    config: Config,
    hosting: Hosting,
}

impl Request {
    pub fn read(settings: &Settings) -> Result<Self, Failure> {
        let config = Config::read(settings).map_err(Failure::usage)?;
        Ok(Self { config, hosting: Hosting::read(settings).map_err(Failure::usage)? })
    }

    /// What a run would ask YARN for.
    pub async fn describe(&self, spec: &Spec) -> Result<String, Failure> {
        check(spec)?;
        let plan = self.open().await?.prepare(spec, &self.config).await?.plan;
        let hosts = mpictl_common::units::count(plan.hosts.len(), "host");
        Ok(format!("{}, in queue {}, on any of {hosts}", plan.describe(), self.config.queue))
    }

    /// What the cluster has, if all that a run needs is in order.
    pub async fn probe(&self) -> Result<String, Failure> {
        Ok(self.open().await?.describe().await?)
    }

    async fn open(&self) -> Result<Yarn, Failure> {
        let cache = user_directory("XDG_CACHE_HOME", ".cache");
        let cache = cache.ok_or_else(|| {
            Failure::usage("HOME is not set, so there is nowhere to keep the Java bridge")
        })?;
        open(Access::find(&self.config, &cache).await?).await
    }
}

async fn open(access: Access) -> Result<Yarn, Failure> {
    let verbose =
        std::env::var("MPICTL_LOG").is_ok_and(|level| level.eq_ignore_ascii_case("debug"));
    Ok(Yarn::open(access, verbose).await?)
}

/// Refuses what could be judged only after a container had been taken.
fn check(spec: &Spec) -> Result<(), Failure> {
    let layout = spec.layout();
    let mut keys = spec
        .constraints()
        .iter()
        .map(|it| it.key())
        .chain(layout.spread.as_deref())
        .chain(layout.pack.as_deref());
    if let Some(key) = keys.find(|key| ["node", "cpu_model"].contains(key)) {
        return Err(Failure::usage(format!(
            "YARN does not report {key}; use host, rack, label or a node attribute"
        )));
    }
    if spec.limits().require_cgroups {
        return Err(Failure::usage(
            "YARN gives a container no cgroups of its own: leave out --require-limits",
        ));
    }
    Ok(())
}

impl From<yarn::Error> for Failure {
    fn from(error: yarn::Error) -> Self {
        Self::launcher(mpictl_proto::v1::Verdict::from(error).message)
    }
}

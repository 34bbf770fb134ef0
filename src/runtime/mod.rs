//! This process as providers see it. Their crate cannot import the coordinator, the agent or the
//! terminal, so it reaches them through the [`Runtime`] here.

mod hosted;
mod local;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use mpictl_agent::{AgentError, Config, Join};
use mpictl_common::identity::Identity;
use mpictl_common::ids::{JobId, UserName};
use mpictl_common::task;
use mpictl_common::transport::Route;
use mpictl_common::trust::{JoinToken, Key};
use mpictl_common::verdict::EXIT_USAGE;
use mpictl_coordinator::Coordinator;
use mpictl_proto::v1::Remains;
use mpictl_providers::hosting::Hosting;
use mpictl_providers::runtime::{
    AgentOptions, HostedCoordinator, LastingState, LocalCoordinator, OpenPort,
};
use mpictl_providers::settings::Settings;
use mpictl_providers::{AgentHost, PROVIDERS, ProviderError, RemoteJob, RemoteJobs, Runtime};
use nix::sys::signal::Signal::{SIGUSR1, SIGUSR2};
use tonic::async_trait;
use tracing::level_filters::LevelFilter;

use crate::commands::daemon;
use crate::failure::{EXIT_REFUSED, Failure};
use crate::profile::{unix_user, user_directory};
use crate::signals::Signals;
use crate::streams::live_line::Waiting;
use crate::{console, settings};

/// The [`Runtime`] of the `mpictl` command. Clones share their state.
#[derive(Clone, Default)]
pub struct ThisProcess {
    own_coordinator: Arc<OnceLock<(Coordinator, Identity)>>,
}

impl ThisProcess {
    /// Returns the coordinator in this process that the job is submitted to, and its user. There is
    /// none if the coordinator is elsewhere.
    pub fn own_coordinator(&self) -> Option<&(Coordinator, Identity)> {
        self.own_coordinator.get()
    }

    /// Makes `coordinator` the one that the job is submitted to, and returns the route to it.
    fn user_route(&self, coordinator: &Coordinator) -> Result<Route, ProviderError> {
        // The name is only for show here, so `USER` may save a question to a directory service.
        let named = std::env::var("USER").ok().and_then(|name| name.parse().ok());
        let user = Identity::User(named.map_or_else(unix_user, Ok)?);
        let route = Route::InProcess(coordinator.transport(user.clone()));
        let _ = self.own_coordinator.set((coordinator.clone(), user));
        Ok(route)
    }
}

#[async_trait]
impl Runtime for ThisProcess {
    fn local_coordinator(&self) -> Arc<dyn LocalCoordinator> {
        Arc::new(local::Local::new(self.clone()))
    }

    async fn host_coordinator(
        &self,
        hosting: &Hosting,
        ca: Key,
        lasting: Option<LastingState>,
    ) -> Result<Arc<dyn HostedCoordinator>, ProviderError> {
        Ok(Arc::new(hosted::Hosted::open(self.clone(), hosting, ca, lasting).await?))
    }

    async fn recall_job(&self, job: JobId, remains: Remains) -> Result<Route, ProviderError> {
        let user = Identity::Admin(unix_user()?);
        let coordinator = Coordinator::from_exported_job(job, remains).await;
        Ok(Route::InProcess(coordinator.map_err(ProviderError::internal)?.transport(user)))
    }

    fn open_port(&self, hosting: &Hosting) -> Result<OpenPort, ProviderError> {
        hosted::open_port(hosting)
    }

    async fn run_agent(
        &self,
        token: JoinToken,
        options: AgentOptions,
    ) -> Result<(), ProviderError> {
        let (signalled, reads_input) = (daemon::shutdown()?, options.stop_at_end_of_input);
        let shutdown = async move {
            tokio::select! { () = signalled => {}, () = end_of_input(), if reads_input => {} }
        };
        // A batch job's lists may narrow each other. Offering more than they leave would take other jobs' GPUs.
        let found = (options.open_gpus && options.gpus > 0).then(mpictl_agent::count_gpus);
        let gpus =
            found.filter(|found| *found > 0).map_or(options.gpus, |found| found.min(options.gpus));
        let config = Config {
            name: options.name,
            host: options.host,
            cores: options.cores,
            memory: options.memory,
            gpus,
            open_gpus: options.open_gpus,
            attributes: options.attributes,
            flat_logs: options.flat_log_dir.is_some(),
            log_dir: options.flat_log_dir,
            container: options.container,
            locator: options.locator,
            stops_when_idle: options.stops_when_idle,
            give_up_joining: options.join_timeout,
            give_up_after: options.reconnect_timeout,
            presence_timeout: options.presence_timeout,
            ..base_agent_config()
        };
        let ended = mpictl_agent::run(config, Join::Token(Some(token)), shutdown).await;
        ended.map_err(|error| match error {
            AgentError::GaveUp(..) => ProviderError::internal(format!(
                "{error}; check coordinator.advertise and coordinator.ports"
            )),
            _ => ProviderError::internal(error),
        })
    }

    fn start_log(&self, level: LevelFilter) -> Result<(), ProviderError> {
        Ok(daemon::Logging::default().start(level)?)
    }

    fn survive_user_signals(&self) -> Result<(), ProviderError> {
        // Tokio's handlers stay installed after their listeners are dropped.
        Ok(Signals::listen(&[SIGUSR1, SIGUSR2]).map(drop)?)
    }

    fn settings(&self) -> Result<Settings, ProviderError> {
        Ok(settings::load(&[])?)
    }

    fn user(&self) -> Result<UserName, ProviderError> {
        Ok(unix_user()?)
    }

    fn cache_dir(&self) -> Option<PathBuf> {
        user_directory("XDG_CACHE_HOME", ".cache")
    }

    fn state_dir(&self) -> Option<PathBuf> {
        user_directory("XDG_STATE_HOME", ".local/state")
    }

    fn say(&self, message: &str) {
        console::say(message);
    }

    fn progress_line(&self) -> Box<dyn FnMut(&str)> {
        let mut line = Waiting::default();
        Box::new(move |text| line.show(text))
    }
}

/// Finds a job whose coordinator a provider keeps in its cluster.
pub fn find_remote_job(id: &str) -> Option<Arc<dyn RemoteJob>> {
    let runtime: Arc<dyn Runtime> = Arc::new(ThisProcess::default());
    mpictl_providers::find_job(id, &runtime)
}

/// Returns the ways to ask providers' clusters for the user's jobs, each with its provider's name.
pub fn remote_job_lists() -> Vec<(&'static str, Box<dyn RemoteJobs>)> {
    let runtime: Arc<dyn Runtime> = Arc::new(ThisProcess::default());
    PROVIDERS.iter().filter_map(|it| Some((it.name(), it.jobs(&runtime)?))).collect()
}

/// Returns the configuration that every agent in this process starts from. It describes the
/// provider's container that the process is in, if there is one.
pub fn base_agent_config() -> Config {
    let AgentHost { home_is_shared, staging_env } = mpictl_providers::agent_host();
    Config { home_is_shared, staging_env, ..Config::default() }
}

/// Waits until standard input closes, and discards what it holds. An input that cannot be read
/// will never bring that news, so it ends the wait too, with an error in the log.
pub async fn end_of_input() {
    let discard = || std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    if let Err(error) = task::blocking(discard).await.unwrap_or_else(|error| Err(error.into())) {
        tracing::error!(%error, "stopping, since standard input cannot be watched");
    }
}

impl From<ProviderError> for Failure {
    fn from(error: ProviderError) -> Self {
        match error {
            ProviderError::Usage(message) => Self::usage(message),
            ProviderError::Refused(message) => Self::refused(message),
            ProviderError::Failed(verdict) => Self::launcher(verdict.message),
        }
    }
}

impl From<Failure> for ProviderError {
    fn from(failure: Failure) -> Self {
        match failure.code {
            EXIT_USAGE => Self::Usage(failure.message),
            EXIT_REFUSED => Self::Refused(failure.message),
            _ => Self::internal(failure.message),
        }
    }
}

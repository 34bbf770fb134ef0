//! `mpictl agent`, which offers this machine to a cluster as a node.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use mpictl_agent::{AgentError, Config, HealthConfig, Join};
use mpictl_common::ids::NodeName;
use mpictl_common::units::{Size, parse_duration};
use mpictl_providers::mesos::Attributes;
use tracing::level_filters::LevelFilter;

use super::daemon;
use super::tokens::TokenSource;
use crate::failure::Failure;
use crate::run::options::local_path;
use crate::runtime::{base_agent_config, end_of_input};
use crate::systemd;

/// The most GPUs that one agent offers.
const MAX_GPUS: u32 = 4096;

#[derive(Args)]
pub struct Agent {
    #[command(flatten)]
    token: TokenSource,
    /// Keep the node's key there, so that the token is needed once and jobs survive a restart
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    state_dir: Option<PathBuf>,
    /// The node's name [default: the host's]
    #[arg(long)]
    name: Option<NodeName>,
    /// The host's name, for constraints and --distinct-hosts [default: the kernel's]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Logical CPUs to offer [default: what the affinity mask and the cgroup allow]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    cores: Option<u32>,
    /// Memory to offer [default: what the machine has and the cgroup allows]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// GPUs to offer: a number, or auto for all that the agent finds
    #[arg(long, value_name = "N|auto", default_value = "0", value_parser = gpu_count)]
    gpus: GpuCount,
    /// An attribute of the node; may be repeated
    #[arg(long, value_name = "K=V", value_parser = attribute)]
    attr: Vec<(String, String)>,
    /// Attributes as a Mesos agent is given them, such as 'rack:r1;level:3'
    #[arg(long, value_name = "TEXT")]
    mesos_attributes: Option<Attributes>,
    /// Also keep every job's output there
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    log_dir: Option<PathBuf>,
    /// Where to cache users' files [default: in the state directory, else ~/.cache/mpictl/files]
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    cache_dir: Option<PathBuf>,
    /// How much to cache for each user [default: 10G]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<Size>,
    /// Run jobs of uid 0
    #[arg(long)]
    allow_root: bool,
    /// Fail once the coordinator has been out of reach for this long [default: never]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    give_up_after: Option<Duration>,
    #[command(flatten)]
    health: Health,
    #[command(flatten)]
    logging: daemon::Logging,
    /// Stop when standard input closes, which ties the agent's life to its parent's
    #[arg(long, hide = true)]
    until_eof: bool,
}

#[derive(Args)]
struct Health {
    /// A shell command that is run at intervals; the node is drained while it fails
    #[arg(long, value_name = "COMMAND")]
    health_check: Option<OsString>,
    /// The pause between the node's checks
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "30s")]
    health_interval: Duration,
    /// A shell command to run before each job; if it fails, the job moves and the node is drained
    #[arg(long, value_name = "COMMAND")]
    prolog: Option<OsString>,
    /// A shell command to run after each job; if it fails, the node is drained
    #[arg(long, value_name = "COMMAND")]
    epilog: Option<OsString>,
    /// How long each of those commands may take
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "1m")]
    hook_timeout: Duration,
}

impl From<Health> for HealthConfig {
    fn from(
        Health { health_check, health_interval, prolog, epilog, hook_timeout }: Health,
    ) -> Self {
        Self {
            check: health_check,
            prolog,
            epilog,
            interval: health_interval,
            timeout: hook_timeout,
        }
    }
}

/// The value of `--gpus`.
#[derive(Clone, Copy)]
enum GpuCount {
    Given(u32),
    Auto,
}

impl GpuCount {
    fn resolve(self) -> u32 {
        match self {
            Self::Given(count) => count,
            Self::Auto => {
                let gpus = mpictl_agent::count_gpus().min(MAX_GPUS);
                tracing::info!(gpus, "looked for GPUs");
                gpus
            }
        }
    }
}

impl Agent {
    pub async fn execute(self) -> Result<(), Failure> {
        self.logging.start(if self.until_eof { LevelFilter::WARN } else { LevelFilter::INFO })?;
        if self.health.hook_timeout.is_zero() {
            return Err(Failure::usage("--hook-timeout must be at least 1ms"));
        }
        let token = self.token.read()?;
        let (signalled, until_eof) = (daemon::shutdown()?, self.until_eof);
        let shutdown = async move {
            if until_eof {
                // Any service that we are part of is our parent's to report on.
                tokio::select! { () = signalled => {}, () = end_of_input() => {} }
            } else {
                // The agent has one thread, and its link is polled by the task that polls this.
                systemd::report_until(signalled, async || true).await;
            }
        };
        let Attributes(from_mesos) = self.mesos_attributes.unwrap_or_default();
        let config = Config {
            name: self.name,
            host: self.host,
            state_dir: self.state_dir,
            cores: self.cores,
            memory: self.memory,
            gpus: self.gpus.resolve(),
            attributes: from_mesos.into_iter().chain(self.attr).collect(),
            log_dir: self.log_dir,
            allow_root: self.allow_root,
            cache_dir: self.cache_dir,
            cache_size: self.cache_size,
            give_up_joining: self.give_up_after,
            give_up_after: self.give_up_after,
            // An agent of `--local-agents` has no operator, and its node never comes back.
            health: (!until_eof).then(|| self.health.into()),
            ..base_agent_config()
        };
        mpictl_agent::run(config, Join::Token(token), shutdown).await.map_err(|error| match error {
            AgentError::NoToken | AgentError::HostName(_) | AgentError::OtherName { .. } => {
                Failure::usage(error)
            }
            AgentError::Refused(_) | AgentError::StateDir(_) => Failure::refused(error),
            _ => Failure::launcher(error),
        })
    }
}

fn gpu_count(text: &str) -> Result<GpuCount, String> {
    match text.parse() {
        Ok(count @ ..=MAX_GPUS) => Ok(GpuCount::Given(count)),
        _ if text == "auto" => Ok(GpuCount::Auto),
        _ => Err(format!("write auto, or a number from 0 to {MAX_GPUS}")),
    }
}

fn attribute(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => {
            Ok((key.trim().into(), value.trim().into()))
        }
        _ => Err("write KEY=VALUE"),
    }
}

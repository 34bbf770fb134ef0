//! `mpictl batch-agent`, which a batch system's launcher runs on each host of an allocation.

use std::time::Duration;

use clap::Args;
use mpictl_agent::{AgentError, Config, Join};
use mpictl_common::ids::NodeName;
use mpictl_common::units::parse_duration;
use mpictl_providers::batch::variable;
use nix::sys::signal::Signal::{SIGUSR1, SIGUSR2};
use tracing::level_filters::LevelFilter;

use super::agent::end_of_input;
use super::daemon;
use super::tokens::TokenSource;
use crate::failure::Failure;
use crate::signals::Signals;

/// How long an agent with no input to tie it to its `run` outlasts that.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct BatchAgent {
    #[command(flatten)]
    token: TokenSource,
    /// srun gives every host the same arguments
    #[arg(long, env = "SLURMD_NODENAME")]
    name: NodeName,
    #[arg(long, value_parser = parse_duration)]
    join_timeout: Duration,
}

impl BatchAgent {
    pub async fn execute(self) -> Result<(), Failure> {
        daemon::Logging::default().start(LevelFilter::WARN)?;
        // A batch system sends these to every process of a job, and means them for the ranks.
        let _caught = Signals::listen(&[SIGUSR1, SIGUSR2])?;
        let (token, tied) = (self.token.read()?, self.token.is_input());
        let signalled = daemon::shutdown()?;
        let shutdown = async move {
            tokio::select! { () = signalled => {}, () = end_of_input(), if tied => {} }
        };
        let config = Config {
            host: Some(self.name.to_string()),
            name: Some(self.name),
            gpus: allocated_gpus(),
            open_gpus: true,
            give_up_joining: Some(self.join_timeout),
            give_up_after: (!tied).then_some(ORPHAN_PATIENCE),
            ..super::agent::base_config()
        };
        mpictl_agent::run(config, Join::Token(token), shutdown).await.map_err(|error| match error {
            AgentError::GaveUp(..) => Failure::launcher(format!(
                "{error}; check coordinator.advertise and coordinator.ports"
            )),
            _ => Failure::launcher(error),
        })
    }
}

/// A batch system names a job's GPUs on each host, and writes -1 or NoDevFiles for none.
fn allocated_gpus() -> u32 {
    let list = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().find_map(variable);
    let is_gpu = |name: &&str| !matches!(name.trim(), "" | "-1" | "NoDevFiles");
    list.unwrap_or_default().split(',').filter(is_gpu).count() as u32
}

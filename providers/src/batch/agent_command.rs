//! `mpictl batch-agent`, which a batch system's launcher runs on each host of an allocation.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use mpictl_common::host_names;
use mpictl_common::ids::NodeName;
use mpictl_common::trust::read_token;
use mpictl_common::units::parse_duration;
use tracing::level_filters::LevelFilter;

use crate::runtime::AgentOptions;
use crate::{ProviderError, Runtime, variable};

pub const NAME: &str = "batch-agent";

/// An agent with no input from its `run` stops once it has not reached the coordinator for this long.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Parser)]
#[command(name = NAME, no_binary_name = true)]
struct Arguments {
    /// The file that holds the token, or - for standard input
    #[arg(long)]
    token_file: Option<PathBuf>,
    /// The node's name. srun gives every host the same arguments, so there it comes from a variable
    #[arg(long, env = "SLURMD_NODENAME")]
    name: NodeName,
    /// How long to try to reach the coordinator at the start
    #[arg(long, value_parser = parse_duration)]
    join_timeout: Duration,
}

/// Runs the host's agent until the job is over.
pub async fn run(arguments: &[OsString], runtime: &dyn Runtime) -> Result<(), ProviderError> {
    let Arguments { token_file, name, join_timeout } =
        Arguments::try_parse_from(arguments).map_err(ProviderError::usage)?;
    runtime.start_log(LevelFilter::WARN)?;
    // A batch system sends these to every process of a job, and means them for the ranks.
    runtime.survive_user_signals()?;
    let has_input = token_file.as_deref() == Some(Path::new("-"));
    let remedy = "if the launcher passes no input, set batch.token-dir";
    let token = read_token(token_file.as_deref(), remedy).map_err(ProviderError::usage)?;
    let token =
        token.ok_or_else(|| ProviderError::usage("give --token-file, or set MPICTL_TOKEN"))?;
    let options = AgentOptions {
        // A name such as `localhost` does not say which host this is, so the agent finds that out.
        host: (!host_names::is_loopback(name.as_str())).then(|| name.to_string()),
        name: Some(name),
        gpus: allocated_gpus(),
        open_gpus: true,
        join_timeout: Some(join_timeout),
        reconnect_timeout: (!has_input).then_some(ORPHAN_TIMEOUT),
        stop_at_end_of_input: has_input,
        ..AgentOptions::default()
    };
    runtime.run_agent(token, options).await
}

/// Counts the GPUs that the batch system names for the job on this host. For none, it writes -1 or
/// NoDevFiles.
fn allocated_gpus() -> u32 {
    let list = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().find_map(variable);
    let is_gpu = |name: &&str| !matches!(name.trim(), "" | "-1" | "NoDevFiles");
    list.unwrap_or_default().split(',').filter(is_gpu).count() as u32
}

//! `mpictl batch-agent`, which a batch system's launcher runs on each host of an allocation.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use mpictl_common::host_names;
use mpictl_common::ids::NodeName;
use mpictl_common::task;
use mpictl_common::trust::{JoinToken, read_token};
use mpictl_common::units::{parse_duration, show_duration};
use mpictl_proto::v1::Container;
use tracing::level_filters::LevelFilter;

use super::host_variables;
use crate::runtime::AgentOptions;
use crate::{ProviderError, Runtime, variable};

pub const NAME: &str = "batch-agent";

/// An agent with no input from its `run` stops once it has not reached the coordinator for this long.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(600);

/// The least time that an agent waits for its token. Otherwise it waits for `--join-timeout`.
const MIN_TOKEN_TIMEOUT: Duration = Duration::from_secs(5);
/// How many of the processes above an agent are taken to be the batch system's.
const MAX_ANCESTORS: usize = 64;

/// What to do when no token arrives on standard input.
pub const NO_INPUT_REMEDY: &str =
    "if the launcher passes no input, set batch.token-dir to a directory that every host shares";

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
    let token = match has_input {
        true => await_token(join_timeout.max(MIN_TOKEN_TIMEOUT)).await?,
        false => token(token_file.as_deref())?,
    };
    let variables = host_variables::for_ranks(std::env::vars_os());
    let options = AgentOptions {
        // A name such as `localhost` does not say which host this is, so the agent finds that out.
        host: (!host_names::is_loopback(name.as_str())).then(|| name.to_string()),
        name: Some(name),
        gpus: allocated_gpus(),
        open_gpus: true,
        join_timeout: Some(join_timeout),
        reconnect_timeout: (!has_input).then_some(ORPHAN_TIMEOUT),
        // `run` gives its node timeout as the time to join.
        presence_timeout: Some(join_timeout),
        stop_at_end_of_input: has_input,
        container: Some(Container { batch_pids: ancestors(), ..variables }),
        ..AgentOptions::default()
    };
    runtime.run_agent(token, options).await
}

fn token(file: Option<&Path>) -> Result<JoinToken, ProviderError> {
    let token = read_token(file, NO_INPUT_REMEDY).map_err(ProviderError::usage)?;
    token.ok_or_else(|| ProviderError::usage("give --token-file, or set MPICTL_TOKEN"))
}

/// Reads the token from standard input. A launcher may leave that open and never write to it.
async fn await_token(limit: Duration) -> Result<JoinToken, ProviderError> {
    let reading = task::blocking(|| token(Some(Path::new("-"))));
    let Ok(read) = tokio::time::timeout(limit, reading).await else {
        let limit = show_duration(limit);
        return Err(ProviderError::usage(format!(
            "no token arrived on standard input within {limit}; {NO_INPUT_REMEDY}"
        )));
    };
    read.map_err(ProviderError::internal)?
}

/// Lists the pids of this process's parent, of its parent, and so on.
fn ancestors() -> Vec<u32> {
    let parent_of = |pid: &u32| {
        let stat = procfs::process::Process::new(*pid as i32).ok()?.stat().ok()?;
        stat.ppid.try_into().ok()
    };
    let all = std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of);
    all.take_while(|pid| *pid != 0).take(MAX_ANCESTORS).collect()
}

/// Counts the GPUs that the batch system names for the job on this host. For none, it writes -1 or
/// NoDevFiles.
fn allocated_gpus() -> u32 {
    let lists =
        ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"];
    let list = lists.into_iter().find_map(variable);
    let is_gpu = |name: &&str| !matches!(name.trim(), "" | "-1" | "NoDevFiles");
    list.unwrap_or_default().split(',').filter(is_gpu).count() as u32
}

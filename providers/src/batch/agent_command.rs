//! `mpictl batch-agent`, which a batch system's launcher runs on each host of an allocation.

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use mpictl_common::ids::NodeName;
use mpictl_common::text_file;
use mpictl_common::trust::JoinToken;
use mpictl_common::units::parse_duration;
use tracing::level_filters::LevelFilter;

use crate::runtime::AgentOptions;
use crate::{ProviderError, Runtime, variable};

pub const NAME: &str = "batch-agent";

/// An agent with no input from its `run` stops once it has not reached the coordinator for this long.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(600);
/// A longer line of input is cut, and so is refused as a token.
const MAX_TOKEN_BYTES: u64 = 64 << 10;

#[derive(Parser)]
#[command(name = NAME, no_binary_name = true)]
struct Arguments {
    /// The file that holds the token, or - for standard input
    #[arg(long)]
    token_file: PathBuf,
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
    let has_input = token_file == Path::new("-");
    let token = if has_input { token_from_input() } else { token_from_file(&token_file) };
    let token =
        token.map_err(|cause| ProviderError::usage(format!("cannot read a token from {cause}")))?;
    let options = AgentOptions {
        host: Some(name.to_string()),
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

/// Reads the first line that is not blank. The input stays open for as long as `run` lives.
fn token_from_input() -> Result<JoinToken, String> {
    let mut lines = io::stdin().lock().take(MAX_TOKEN_BYTES).lines();
    let token = match lines.find(|line| !line.as_ref().is_ok_and(|line| line.trim().is_empty())) {
        Some(Ok(line)) => parse_token(&line),
        Some(Err(error)) => Err(error.to_string()),
        None => Err("there is none; if the launcher passes no input, set batch.token-dir".into()),
    };
    token.map_err(|cause| format!("standard input: {cause}"))
}

fn token_from_file(path: &Path) -> Result<JoinToken, String> {
    let text = text_file::read(path).map_err(|error| error.to_string())?;
    parse_token(&text).map_err(|cause| format!("{}: {cause}", path.display()))
}

fn parse_token(text: &str) -> Result<JoinToken, String> {
    text.trim().parse::<JoinToken>().map_err(|error| error.to_string())
}

/// Counts the GPUs that the batch system names for the job on this host. For none, it writes -1 or
/// NoDevFiles.
fn allocated_gpus() -> u32 {
    let list = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().find_map(variable);
    let is_gpu = |name: &&str| !matches!(name.trim(), "" | "-1" | "NoDevFiles");
    list.unwrap_or_default().split(',').filter(is_gpu).count() as u32
}

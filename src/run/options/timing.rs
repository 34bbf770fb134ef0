//! The options that limit a job's time, and say when it is tried again.

use std::ffi::OsString;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use mpictl_common::signal::Signal;
use mpictl_common::units::{millis, parse_duration};
use mpictl_proto::v1 as pb;
use mpictl_storage::Uri;

use super::{absolute, rank_count};
use crate::failure::Failure;
use crate::run::place::Place;

#[derive(Debug, Args)]
#[command(next_help_heading = "Time and restarts")]
pub struct Timing {
    /// End the job this long after it first runs, with exit code 124
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// When the timeout passes, first say where each rank is
    #[arg(long, requires = "timeout")]
    stacks_on_timeout: bool,
    /// Fail an attempt in which no rank writes anything for this long, with exit code 124
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    stall_timeout: Option<Duration>,
    /// Time between asking ranks to stop and SIGKILL
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "10s")]
    grace: Duration,
    /// The longest wait for nodes, including ones that have not joined yet
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    queue_timeout: Option<Duration>,
    /// The longest time from placement until every rank has started
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "5m")]
    start_timeout: Duration,
    /// How many more attempts may follow the first
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// Which failures lead to another attempt; --torch makes the default any
    #[arg(long, value_name = "CAUSE", ignore_case = true, default_value = "node-loss")]
    #[arg(default_value_if("torch", "true", "any"))]
    restart_on: RestartOn,
    /// Stop an attempt of --nodes MIN:MAX that has run this long and could be larger, and restart it larger
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    grow_after: Option<Duration>,
    /// What happens when a rank dies or a node is lost
    #[arg(long, value_name = "ACTION", ignore_case = true, default_value = "abort")]
    on_rank_failure: OnRankFailure,
    /// With --on-rank-failure continue, fail when fewer ranks are left [default: 1]
    #[arg(long, value_name = "N", value_parser = rank_count())]
    min_ranks: Option<u32>,
    /// Send this instead of SIGTERM when the timeout passes, or before the job grows
    #[arg(long, value_name = "SIG")]
    checkpoint_signal: Option<Signal>,
    /// A directory that outlives attempts, given to ranks as MPICTL_CHECKPOINT_DIR; for a URI, each
    /// node has a copy that is saved to it
    #[arg(long, value_name = "DIR|URI", value_parser = OsStringValueParser::new().try_map(path_or_uri))]
    checkpoint_dir: Option<Uri>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum RestartOn {
    NodeLoss,
    Any,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum OnRankFailure {
    Abort,
    Continue,
}

impl Timing {
    pub fn message(&self, place: &Place) -> pb::Timing {
        pb::Timing {
            timeout_ms: self.timeout.map(millis),
            grace_ms: millis(self.grace),
            // No further node can join this machine.
            queue_timeout_ms: self.queue_timeout.filter(|_| !place.is_this_machine()).map(millis),
            start_timeout_ms: millis(self.start_timeout),
            stacks_on_timeout: self.stacks_on_timeout,
            stall_timeout_ms: self.stall_timeout.map(millis),
        }
    }

    pub fn restart_policy(&self) -> Result<pb::RestartPolicy, Failure> {
        Ok(pb::RestartPolicy {
            restarts: self.restarts,
            on_any_failure: self.restart_on == RestartOn::Any,
            checkpoint_signal: self.checkpoint_signal.map(Signal::number),
            checkpoint_dir: absolute(self.checkpoint_dir.as_ref().and_then(Uri::local_path))?,
            grow_after_ms: self.grow_after.map(millis),
        })
    }

    /// The storage that nodes save checkpoints to, unless ranks write them in place.
    pub fn checkpoint_storage(&self) -> Option<&Uri> {
        self.checkpoint_dir.as_ref().filter(|uri| uri.is_reached_by_nodes())
    }

    pub fn min_ranks(&self) -> Result<Option<u32>, Failure> {
        match (self.on_rank_failure, self.min_ranks) {
            (OnRankFailure::Continue, fewest) => Ok(Some(fewest.unwrap_or(1))),
            (OnRankFailure::Abort, None) => Ok(None),
            (OnRankFailure::Abort, Some(_)) => {
                Err(Failure::usage("--min-ranks needs --on-rank-failure continue"))
            }
        }
    }
}

/// Parses a URI, or a path that need not be UTF-8.
fn path_or_uri(text: OsString) -> Result<Uri, String> {
    text.to_str().map_or_else(|| Ok(Uri::local(&text)), crate::run::files::parse_uri)
}

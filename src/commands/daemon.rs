//! Sets up what the coordinator and the agent both need as long-lived processes: a log, and a way
//! to be stopped.

use clap::{Args, ValueEnum};
use nix::sys::signal::Signal::{SIGINT, SIGTERM};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::failure::Failure;
use crate::signals::Signals;

#[derive(Args, Default)]
pub struct Logging {
    /// How to write the log on standard error
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Logging {
    /// Sends the log to stderr. `MPICTL_LOG` overrides `level`. Libraries add only their warnings.
    pub fn start(&self, level: LevelFilter) -> Result<(), Failure> {
        let level = match std::env::var("MPICTL_LOG").ok().filter(|text| !text.is_empty()) {
            None => level,
            Some(text) => text.parse().map_err(|_| {
                Failure::usage(format!(
                    "MPICTL_LOG is {text:?}: write off, error, warn, info or debug"
                ))
            })?,
        };
        let targets =
            Targets::new().with_target("mpictl", level).with_default(level.min(LevelFilter::WARN));
        // A log that cannot be written must not stop the daemon.
        let format = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        let format = match self.log_format {
            Format::Text => format.boxed(),
            Format::Json => format.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry()
            .with(format)
            .with(targets)
            .try_init()
            .map_err(Failure::launcher)
    }
}

/// Starts to catch SIGTERM and SIGINT, and returns a future that completes when one arrives.
pub fn shutdown() -> Result<impl Future<Output = ()>, Failure> {
    let mut signals = Signals::listen(&[SIGTERM, SIGINT])?;
    Ok(async move {
        let signal = signals.next().await;
        tracing::info!(%signal, "stopping");
    })
}

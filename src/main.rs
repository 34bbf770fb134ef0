//! The `mpictl` command: arguments, rendering, and the wiring of the other crates.

mod client;
mod commands;
mod console;
mod failure;
mod live_jobs;
mod profile;
mod report;
mod run;
mod signals;
mod streams;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    // A shepherd forks, so it must start before anything that could make a thread.
    if std::env::args_os().nth(1).is_some_and(|word| word == "shepherd") {
        return mpictl_agent::shepherd::main();
    }
    ExitCode::from(commands::Cli::parse().execute().unwrap_or_else(|failure| {
        console::say(&failure.message);
        failure.code
    }))
}

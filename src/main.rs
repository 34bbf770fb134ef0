//! The `mpictl` command: arguments, rendering, and the wiring of the other crates.

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests may start bare tasks"))]

mod client;
mod commands;
mod console;
mod failure;
mod job_holder;
mod job_list;
mod job_name;
mod live_jobs;
mod mpiexec;
mod profile;
mod report;
mod run;
mod runtime;
mod settings;
mod signals;
mod streams;
mod systemd;

use std::process::ExitCode;

use mpictl_common::verdict::EXIT_USAGE;

fn main() -> ExitCode {
    mpictl_common::task::exit_on_panic();
    // Having freed a block this large, glibc keeps smaller ones for reuse. Otherwise each piece of
    // output costs fresh pages.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(2 << 20)));
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.first().is_some_and(|name| mpiexec::is_called(name)) {
        words.insert(1, "mpiexec".into());
    }
    // A shepherd forks, so it must start before anything that could make a thread.
    let role = words.get(1).and_then(|word| word.to_str());
    match role {
        Some("shepherd") => return mpictl_shepherd::main(),
        Some("pmix") => return mpictl_shepherd::sidecar::main(),
        Some("stage") => return mpictl_shepherd::stager::main(),
        Some("runner") => return mpictl_shepherd::runner_main(),
        Some("trace") => return mpictl_shepherd::tracer::main(),
        _ => {}
    }
    // Whoever started us may have blocked signals. We need them, and so do our children.
    mpictl_shepherd::spawn::unblock_signals();
    if let Some(word) = role
        && let Some(provider) = mpictl_providers::with_command(word)
    {
        return exit_code(commands::execute_for_provider(provider, word, &words[2..]));
    }
    let cli = match run::options::parse_allowing_np::<commands::Cli>(words) {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        // It quotes the user's words, so it is written as plain text.
        Err(mistake) => {
            console::say_lines(&mistake.to_string());
            return ExitCode::from(EXIT_USAGE);
        }
    };
    exit_code(cli.execute())
}

/// Turns a command's result into the exit code of the process, and prints a failure.
fn exit_code(result: Result<u8, failure::Failure>) -> ExitCode {
    ExitCode::from(result.unwrap_or_else(|failure| {
        console::say(&failure.message);
        failure.code
    }))
}

//! Implements `mpictl chapel`, which runs a multi-locale Chapel program.
//!
//! Chapel builds two files: `prog`, which is a launcher, and `prog_real`. GASNet supports starting
//! `prog_real` only through that launcher, and its UDP conduit needs the launcher to connect the
//! locales. So this process execs `prog`, with variables that make it call `mpictl chapel-spawn
//! COUNT COMMAND...` in place of ssh or mpirun. That hidden command runs the job. A program that
//! has no launcher is run directly.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use clap::{Args, Parser};
use mpictl_common::task;
use mpictl_common::verdict;
use mpictl_shepherd::process_tree::{EXIT_POLL_INTERVAL, Process};
use rustix::process::{Signal, getpid, kill_process};

use super::Cli;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::run::options::{Options, rank_count};

/// Carries our command line to `chapel-spawn`, encoded so that launchers' scripts need not quote
/// it.
const COMMAND_LINE_VARIABLE: &str = "MPICTL_CHAPEL";
/// Carries the launcher's process id to `chapel-spawn`.
const LAUNCHER_PID_VARIABLE: &str = "MPICTL_CHAPEL_PID";
/// What Chapel adds to the launcher's name to name the real program, by default.
const REAL_SUFFIX: &str = "_real";
/// Each chooses between PMI and MPI for one of the conduits that can start with either.
const SPAWNER_VARIABLES: [&str; 4] =
    ["GASNET_IBV_SPAWNER", "GASNET_OFI_SPAWNER", "GASNET_UCX_SPAWNER", "GASNET_ARIES_SPAWNER"];
/// These name the command that starts locales: for the PMI spawner, for the MPI spawner or conduit,
/// and for the UDP conduit.
const SPAWN_COMMAND_VARIABLES: [&str; 3] = ["PMIRUN_CMD", "MPIRUN_CMD", "GASNET_CSPAWN_CMD"];

#[derive(Args)]
pub struct Chapel {
    /// How many locales, each on a node of its own
    #[arg(long, value_name = "N", value_parser = rank_count())]
    locales: u32,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Spawn {
    #[arg(value_parser = rank_count())]
    count: u32,
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl Chapel {
    /// Replaces this process with the program's launcher. With no launcher, or for a dry run, it
    /// does the work itself and returns the exit code.
    pub async fn execute(self, profiles: &Profiles) -> Result<u8, Failure> {
        let (program, real) = self.programs()?;
        let mut command = self.options.command().to_vec();
        command
            .splice(..1, [program.clone().into(), "-nl".into(), self.locales.to_string().into()]);
        if program == real || self.options.is_dry_run() {
            command[0] = real.clone().into();
            let spawners = spawners();
            let control = ("GASNET_SPAWN_CONTROL", spawners[0].1);
            let variables = [&spawners[..], &[control]].concat();
            return self.run(command, &real, &variables, profiles).await;
        }
        let variables = launcher_variables()?;
        // Check the options now. A mistake found later would look like a failure of the launcher.
        self.options.into_locales(self.locales, command.clone(), None, &[], profiles)?;
        let error = Command::new(&program).args(&command[1..]).envs(variables).exec();
        let message = format!("cannot run {}: {error}", program.display());
        Err(failure(verdict::not_executable(message)))
    }

    /// Returns the absolute paths of the program that the user named and of the one that locales
    /// run. They are the same if there is no launcher.
    fn programs(&self) -> Result<(PathBuf, PathBuf), Failure> {
        let named = PathBuf::from(self.options.command().first().cloned().unwrap_or_default());
        let search = std::env::var_os("PATH").unwrap_or_default();
        let mut candidates = vec![named.clone()];
        if !named.as_os_str().as_bytes().contains(&b'/') {
            candidates = std::env::split_paths(&search).map(|dir| dir.join(&named)).collect();
        }
        let found =
            candidates.iter().find_map(|it| it.canonicalize().ok().filter(|it| it.is_file()));
        // The path is canonical, because a launcher finds the real program by adding to its own
        // path.
        let program = found.ok_or_else(|| {
            let message = format!("{}: no such program on this machine", named.display());
            failure(verdict::not_found(message))
        })?;
        let mut real = program.clone().into_os_string();
        real.push(std::env::var_os("CHPL_LAUNCHER_SUFFIX").unwrap_or_else(|| REAL_SUFFIX.into()));
        let real = Some(PathBuf::from(real)).filter(|real| real.is_file());
        Ok((program.clone(), real.unwrap_or(program)))
    }

    /// Runs `command` once on each locale, and returns the exit code.
    async fn run(
        self,
        command: Vec<OsString>,
        real: &Path,
        variables: &[(&str, &str)],
        profiles: &Profiles,
    ) -> Result<u8, Failure> {
        let dry = self.options.is_dry_run();
        // Only the UDP conduit starts locales with `sh -c`.
        let is_udp = command.get(1).is_some_and(|word| word == "-c");
        let launch =
            self.options.into_locales(self.locales, command, Some(real), variables, profiles)?;
        let spec = launch.spec.message();
        if is_udp && (spec.detached || spec.detach_on_disconnect) {
            return Err(Failure::usage(
                "the udp conduit needs its launcher to stay: leave out --detach and --on-disconnect",
            ));
        }
        if dry { launch.dry_run().await } else { launch.run().await }
    }
}

impl Spawn {
    /// Recovers the options of `mpictl chapel` from the environment, and runs the launcher's
    /// command as a job.
    pub async fn execute(self) -> Result<u8, Failure> {
        let not_from_launcher =
            || Failure::usage("only the launcher that `mpictl chapel` starts can run this");
        let line = std::env::var(COMMAND_LINE_VARIABLE).map_err(|_| not_from_launcher())?;
        let line = BASE64_URL_SAFE_NO_PAD.decode(line).map_err(|_| not_from_launcher())?;
        let words = line.split(|byte| *byte == 0).map(OsStr::from_bytes);
        let Ok(Cli { profile, command: super::Command::Chapel(mut chapel) }) =
            Cli::try_parse_from(words)
        else {
            return Err(not_from_launcher());
        };
        task::thread("launcher", || _ = end_with_launcher()).map_err(Failure::launcher)?;
        chapel.locales = self.count;
        let (_, real) = chapel.programs()?;
        chapel.run(self.command, &real, &[], &Profiles::new(profile)).await
    }
}

/// Waits for the launcher to exit, and then sends this process SIGTERM. The user signals the
/// launcher, and one that forks does not pass the signal on.
fn end_with_launcher() -> Option<()> {
    let launcher = Process::identify(std::env::var(LAUNCHER_PID_VARIABLE).ok()?.parse().ok()?)?;
    while launcher.is_alive() {
        std::thread::sleep(EXIT_POLL_INTERVAL);
    }
    kill_process(getpid(), Signal::TERM).ok()
}

/// Returns the spawner for each conduit. It is PMI, unless the user has set any of them to MPI, as
/// a GASNet that was built without PMI needs.
fn spawners() -> [(&'static str, &'static str); 4] {
    let asks = |name: &&str| std::env::var(name).is_ok_and(|it| it.eq_ignore_ascii_case("mpi"));
    let spawner = if SPAWNER_VARIABLES.iter().any(asks) { "mpi" } else { "pmi" };
    SPAWNER_VARIABLES.map(|name| (name, spawner))
}

/// Returns the variables that make a launcher call `mpictl chapel-spawn`.
fn launcher_variables() -> Result<Vec<(&'static str, String)>, Failure> {
    let binary = std::env::current_exe().map_err(Failure::launcher)?.display().to_string();
    // GASNet splits these commands at blanks, expands % in them, and may give them to a shell.
    if !binary.chars().all(|c| c.is_alphanumeric() || "/._-+@,:".contains(c)) {
        return Err(Failure::usage(format!(
            "GASNet cannot call {binary:?}: copy mpictl to a path with no blank or special character"
        )));
    }
    let words: Vec<_> = std::env::args_os().map(OsString::into_vec).collect();
    let mut variables = vec![
        (COMMAND_LINE_VARIABLE, BASE64_URL_SAFE_NO_PAD.encode(words.join(&0))),
        (LAUNCHER_PID_VARIABLE, std::process::id().to_string()),
        ("GASNET_SPAWNFN", "C".into()),
    ];
    variables
        .extend(SPAWN_COMMAND_VARIABLES.map(|name| (name, format!("{binary} chapel-spawn %N %C"))));
    variables.extend(spawners().map(|(name, spawner)| (name, spawner.into())));
    Ok(variables)
}

fn failure(verdict: mpictl_proto::v1::Verdict) -> Failure {
    Failure { code: verdict::exit_code(&verdict), message: verdict.message }
}

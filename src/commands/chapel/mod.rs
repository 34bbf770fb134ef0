//! Implements `mpictl chapel`, which runs a multi-locale Chapel program.
//!
//! Chapel builds two files: `prog`, which is a launcher, and `prog_real`. GASNet supports starting
//! `prog_real` only through that launcher, and its UDP conduit needs the launcher to connect the
//! locales. So this process starts `prog`, with variables that make it call `mpictl chapel-spawn` in
//! place of ssh or mpirun. That hidden command hands the locales' command back, and this process runs
//! it as a job. A program that has no launcher is run directly.

mod gasnet;
mod handover;

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::ExitStatus;
use std::time::Duration;

use clap::{Arg, Args};
use mpictl_common::verdict;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::Command;
use tokio::time::timeout;

use self::gasnet::{Locales, Settings};
pub use self::handover::Spawn;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::run::Exit;
use crate::run::options::{Options, rank_count};
use crate::signals::Signals;

/// What Chapel adds to the launcher's name to name the real program, by default.
const REAL_SUFFIX: &str = "_real";
/// How long the launcher has to exit after a job that went well. It is then killed, and the command fails.
const LAUNCHER_EXIT_TIMEOUT: Duration = Duration::from_secs(30);
/// The same after any other job. The UDP conduit's would wait for ever for locales that never started.
const LAUNCHER_FAILURE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(mut_args = hide_if_refused)]
pub struct Chapel {
    /// How many locales, each on a node of its own
    #[arg(long, value_name = "N", value_parser = rank_count())]
    locales: u32,
    #[command(flatten)]
    options: Options,
}

/// Leaves out of the help those options of `run` that `--locales` replaces.
fn hide_if_refused(option: Arg) -> Arg {
    let is_refused = ["ranks", "ppn", "nodes", "programs"].contains(&option.get_id().as_str());
    if is_refused { option.hide(true) } else { option }
}

impl Chapel {
    /// Runs the program. Returns the job's exit code if it failed, and otherwise the launcher's.
    pub async fn execute(self, profiles: &Profiles) -> Result<u8, Failure> {
        let (program, real) = self.programs()?;
        let mut command = self.options.command().to_vec();
        command.splice(..1, [real.clone().into(), "-nl".into(), self.locales.to_string().into()]);
        let settings = Settings::new(self.options.launcher_settings());
        if program == real || self.options.is_dry_run() {
            let locales = settings.without_launcher(self.locales, command);
            return self.run(locales, &real, profiles).await.map(|exit| exit.code);
        }
        let mut signals = Signals::listen(&[Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP])?;
        let mut launcher = Command::new(&program);
        let socket = handover::Socket::offer_to(&mut launcher).map_err(Failure::launcher)?;
        settings.prepare(&mut launcher)?;
        let mut launcher =
            launcher.args(&command[1..]).kill_on_drop(true).spawn().map_err(|error| {
                failure(verdict::not_executable(format!(
                    "cannot run {}: {error}",
                    program.display()
                )))
            })?;
        // This wait has no limit, since a launcher may do the work itself, as for --help.
        let mut asked = pin!(socket.receive());
        let (locales, caller) = loop {
            tokio::select! {
                asked = &mut asked => break asked?,
                ended = launcher.wait() => return exit_code(ended),
                signal = signals.next() => {
                    let _ = launcher.id().map(|pid| kill(Pid::from_raw(pid as i32), signal));
                }
            }
        };
        let is_udp = locales.is_udp();
        let exit = self.run(locales, &real, profiles).await;
        caller.dismiss().await;
        if is_udp && exit.as_ref().is_ok_and(|exit| exit.job_goes_on) {
            // These locales need their launcher for as long as they run.
            return tokio::select! {
                ended = launcher.wait() => exit_code(ended),
                signal = signals.next() => Ok(128 + signal as u8),
            };
        }
        let result = exit.map(|exit| exit.code);
        if result != Ok(0) {
            let _ = timeout(LAUNCHER_FAILURE_TIMEOUT, launcher.wait()).await;
            return result;
        }
        // The UDP conduit's locales exit with 0, and leave the program's code to the launcher.
        exit_code(timeout(LAUNCHER_EXIT_TIMEOUT, launcher.wait()).await.map_err(|_| {
            Failure::launcher(format!("{} did not exit after its locales had", program.display()))
        })?)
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

    /// Runs the locales as a job, and returns how that ended.
    async fn run(
        self,
        locales: Locales,
        real: &Path,
        profiles: &Profiles,
    ) -> Result<Exit, Failure> {
        if locales.are_in_new_allocation() {
            return Err(Failure::usage(
                "the program's launcher has made an allocation of its own: run mpictl chapel inside one, and name the _real file",
            ));
        }
        let (dry, is_udp) = (self.options.is_dry_run(), locales.is_udp());
        let Locales { count, nodes, command, variables } = locales;
        let launch =
            self.options.into_locales(count, nodes, command, real, &variables, profiles)?;
        let spec = launch.spec.message();
        if is_udp && (spec.detached || spec.detach_on_disconnect) {
            return Err(Failure::usage(
                "the udp conduit needs its launcher to stay: leave out --detach and --on-disconnect",
            ));
        }
        match dry {
            true => launch.dry_run().await.map(|code| Exit { code, job_goes_on: false }),
            false => launch.run_or_leave().await,
        }
    }
}

/// Returns the code that a shell would give for the launcher's end.
fn exit_code(ended: std::io::Result<ExitStatus>) -> Result<u8, Failure> {
    let status = ended.map_err(Failure::launcher)?;
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}

fn failure(verdict: mpictl_proto::v1::Verdict) -> Failure {
    Failure { code: verdict::exit_code(&verdict), message: verdict.message }
}

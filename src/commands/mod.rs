//! The command line. Each command has a module with its arguments and what it does.

mod admin;
mod agent;
mod attach;
mod backup;
mod chapel;
mod control;
mod coordinator;
pub mod daemon;
mod doctor;
mod exec;
mod init;
mod inspect;
mod logs;
mod manual;
mod selection;
mod standby;
mod status;
mod tokens;
mod usage;
mod watch;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use mpictl_providers::Provider;
use tokio::runtime::Builder;

pub use self::control::RECONNECT_TIMEOUT;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::run::options::local_path;
use crate::runtime::ThisProcess;
use crate::{mpiexec, run};

/// Launch MPI jobs on many machines over mTLS, with no ssh
#[derive(Parser)]
#[command(name = "mpictl", version, max_term_width = 100)]
#[command(after_help = "Example:\n  mpictl run -n 4 ./pi")]
pub struct Cli {
    /// The cluster to use [default: $MPICTL_PROFILE, else ~/.config/mpictl/profile.toml]
    #[arg(long, global = true, value_name = "FILE", display_order = 900, value_parser = local_path())]
    profile: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a job, and exit with its code
    #[command(override_usage = "mpictl run [OPTIONS] [--] PROGRAM [ARGS...]")]
    #[command(after_help = "Examples:
  mpictl run -n 4 ./pi
  mpictl run --local-agents 3 --ppn 2 --label hostname
  mpictl run --profile cluster.toml -n 512 --timeout 2h --detach ./solver input.dat")]
    Run(Box<run::options::Options>),
    /// Run a job from Hydra's or Open MPI's options, as when called as mpiexec or mpirun
    #[command(
        disable_help_flag = true,
        after_help = "Examples:\n  mpictl mpiexec -n 4 ./pi\n  mpictl mpiexec -help"
    )]
    Mpiexec {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    #[command(hide = true)]
    Bridge(mpiexec::singleton::Bridge),
    /// Run a multi-locale Chapel program
    #[command(override_usage = "mpictl chapel --locales N [OPTIONS] PROGRAM [ARGS...]")]
    #[command(after_help = "Example:\n  mpictl chapel --locales 4 ./jacobi --n=1000")]
    Chapel(Box<chapel::Chapel>),
    /// List jobs, or show what one job is doing or waiting for
    #[command(after_help = "Examples:\n  mpictl status\n  mpictl status 7k2m9x4bq0ta --json")]
    Status(status::Status),
    /// List a cluster's nodes
    #[command(after_help = "Example:\n  mpictl nodes --json")]
    Nodes(status::Nodes),
    /// Show the core, GPU and memory hours that each user has booked and used
    #[command(after_help = "Example:\n  mpictl usage --since 30d --csv > month.csv")]
    Usage(usage::Usage),
    /// Print a job's output
    #[command(after_help = "Example:\n  mpictl logs 7k2m9x4bq0ta --rank 3 --tail 20 --follow")]
    Logs(logs::Logs),
    /// Wait for jobs to end, and exit with the code of the first that fails
    #[command(after_help = "Example:\n  mpictl wait \"$(mpictl run --detach -n 64 ./solver)\"")]
    Wait(control::Wait),
    /// End jobs: SIGTERM, then SIGKILL after their grace
    #[command(
        after_help = "Examples:\n  mpictl kill 7k2m9x4bq0ta\n  mpictl kill --name sweep --state pending"
    )]
    Kill(control::Kill),
    /// Move a waiting job forwards or backwards in the queue
    #[command(after_help = "Example:\n  mpictl priority 7k2m9x4bq0ta -10")]
    Priority(control::Priority),
    /// Deliver a signal to every rank of a job
    #[command(after_help = "Example:\n  mpictl signal 7k2m9x4bq0ta USR1")]
    Signal(control::Deliver),
    /// Run a command beside one of a job's ranks, and exit with its code
    #[command(override_usage = "mpictl exec JOB [--rank R | --all] [--] COMMAND...")]
    #[command(after_help = "Examples:
  mpictl exec 7k2m9x4bq0ta --rank 3 gdb -p {pid}
  mpictl exec 7k2m9x4bq0ta --all uptime")]
    Exec(exec::Exec),
    /// Free a job from its `run` or `attach`, and leave it running
    #[command(after_help = "Example:\n  mpictl detach 7k2m9x4bq0ta")]
    Detach(attach::Detach),
    /// Take up a job's output and input, and exit with its code
    #[command(after_help = "Example:\n  mpictl attach 7k2m9x4bq0ta --tail 20")]
    Attach(attach::Attach),
    /// Show where each of a job's ranks is, with the same stacks grouped
    #[command(after_help = "Example:\n  mpictl stacks 7k2m9x4bq0ta")]
    Stacks(inspect::Stacks),
    /// Print a short-lived link to the cluster's web page, which shows your commands and logs
    #[command(after_help = "Example:\n  xdg-open \"$(mpictl web 7k2m9x4bq0ta)\"")]
    Web(inspect::Web),
    /// Check what usually breaks, and say how to mend it
    #[command(after_help = "Example:\n  mpictl doctor ./solver")]
    Doctor(doctor::Doctor),
    /// Take a node out of service, put it back, or remove it
    #[command(subcommand, after_help = "Example:\n  mpictl node drain n7")]
    Node(admin::Node),
    /// List and revoke users
    #[command(subcommand, after_help = "Example:\n  mpictl user list")]
    User(admin::User),
    /// Make, list and revoke the tokens that let nodes and users join a cluster
    #[command(subcommand, after_help = "Example:\n  mpictl token create --uses 16 > nodes.token")]
    Token(tokens::Token),
    /// Turn a user token into a profile
    #[command(after_help = "Example:\n  mpictl login --token-file analyst.token")]
    Login(tokens::Login),
    /// Copy all that a running coordinator keeps into one file, for `coordinator --restore`
    #[command(after_help = "Example:\n  mpictl backup cluster.backup")]
    Backup(backup::Backup),
    /// Run a standing cluster's coordinator
    #[command(after_help = "Example:
  mpictl coordinator --state-dir /var/lib/mpictl --advertise head.example.org")]
    Coordinator(Box<coordinator::Coordinator>),
    /// Offer this machine to a cluster as a node
    #[command(after_help = "Example:
  mpictl agent --token-file nodes.token --state-dir /var/lib/mpictl-agent --attr rack=r1")]
    Agent(Box<agent::Agent>),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(mpictl completions bash)")]
    Completions(manual::Completions),
    /// Write a man page for each command
    #[command(after_help = "Example:\n  mpictl man-pages ~/.local/share/man/man1")]
    ManPages(manual::ManPages),
    #[command(hide = true)]
    ChapelSpawn(chapel::Spawn),
}

impl Cli {
    /// Runs the command, and returns its exit code.
    pub fn execute(self) -> Result<u8, Failure> {
        // Threads cost start-up time and memory, and only a coordinator has the work for them.
        let builder = match self.command {
            Command::Coordinator(_) => Builder::new_multi_thread(),
            _ => Builder::new_current_thread(),
        };
        // The future is large, and each move of it would touch new pages of the stack.
        block_on(builder, Box::pin(self.command.execute(Profiles::new(self.profile))))
    }
}

/// Runs one of a provider's hidden commands, which read their own arguments.
pub fn execute_for_provider(
    provider: &dyn Provider,
    command: &str,
    arguments: &[OsString],
) -> Result<u8, Failure> {
    block_on(Builder::new_current_thread(), async {
        if std::process::id() == 1 {
            return init::supervise().await;
        }
        provider.run_command(command, arguments, &ThisProcess::default()).await?;
        Ok(0)
    })
}

fn block_on(
    mut builder: Builder,
    command: impl Future<Output = Result<u8, Failure>>,
) -> Result<u8, Failure> {
    let runtime = builder.enable_all().build();
    let runtime = runtime.map_err(|error| Failure::launcher(format!("cannot start: {error}")))?;
    let result = runtime.block_on(command);
    // A thread that is blocked on a read or a name look-up must not hold up the exit.
    runtime.shutdown_background();
    result
}

impl Command {
    async fn execute(self, profiles: Profiles) -> Result<u8, Failure> {
        match self {
            Self::Run(mut options) => {
                options.resolve_predecessors(&profiles).await?;
                let (is_dry_run, launch) = (options.is_dry_run(), options.into_launch(&profiles)?);
                return if is_dry_run { launch.dry_run().await } else { launch.run().await };
            }
            Self::Mpiexec { words } => return mpiexec::execute(words, profiles).await,
            Self::Bridge(bridge) => bridge.execute().await,
            Self::Chapel(chapel) => return chapel.execute(&profiles).await,
            Self::ChapelSpawn(spawn) => return spawn.execute().await,
            Self::Wait(wait) => return wait.execute(&profiles).await,
            Self::Exec(exec) => return exec.execute(&profiles).await,
            Self::Attach(attach) => return attach.execute(&profiles).await,
            Self::Detach(detach) => detach.execute(&profiles).await,
            Self::Status(status) => status.execute(&profiles).await,
            Self::Nodes(nodes) => nodes.execute(&profiles).await,
            Self::Backup(backup) => backup.execute(&profiles).await,
            Self::Usage(usage) => usage.execute(&profiles).await,
            Self::Priority(priority) => priority.execute(&profiles).await,
            Self::Logs(logs) => logs.execute(&profiles).await,
            Self::Kill(kill) => kill.execute(&profiles).await,
            Self::Signal(deliver) => deliver.execute(&profiles).await,
            Self::Stacks(stacks) => stacks.execute(&profiles).await,
            Self::Web(web) => web.execute(&profiles).await,
            Self::Doctor(doctor) => return doctor.execute(&profiles).await,
            Self::Node(node) => node.execute(&profiles).await,
            Self::User(user) => user.execute(&profiles).await,
            Self::Token(token) => token.execute(&profiles).await,
            Self::Login(login) => login.execute(&profiles).await,
            Self::Coordinator(coordinator) => coordinator.execute().await,
            Self::Agent(_) if std::process::id() == 1 => return init::supervise().await,
            Self::Agent(agent) => agent.execute().await,
            Self::Completions(completions) => completions.execute(),
            Self::ManPages(pages) => pages.execute(),
        }
        .map(|()| 0)
    }
}

#[cfg(test)]
mod tests {
    use std::any::TypeId;

    use clap::CommandFactory;

    use super::*;

    /// Each command's help has an example, and the docs name each of its options.
    fn check(command: &clap::Command) {
        let name = command.get_name();
        let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(examples.starts_with("Example") && examples.contains(name), "{name}");
        let options = command.get_arguments().filter(|option| !option.is_hide_set());
        for option in options.filter_map(clap::Arg::get_long) {
            assert!(
                include_str!("../../docs/commands.md").contains(&format!("--{option}")),
                "{option}"
            );
        }
        command.get_subcommands().filter(|command| !command.is_hide_set()).for_each(check);
    }

    fn help(command: &mut clap::Command) -> String {
        let own = command.render_help().to_string();
        let shown =
            command.get_subcommands_mut().filter(|it| !it.is_hide_set() && it.get_name() != "help");
        shown.fold(own, |all, command| format!("{all}\n=====\n{}", help(command)))
    }

    #[test]
    fn the_help_reads_as_it_did() {
        let mut command = Cli::command().term_width(100);
        command.build();
        insta::assert_snapshot!(help(&mut command));
    }

    /// Checks that each of a command's options that takes a path refuses a URI.
    fn check_paths(command: &clap::Command) {
        let takes_path =
            |it: &&clap::Arg| it.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        for option in command.get_arguments().filter(takes_path) {
            let alone = clap::Arg::new("path").value_parser(option.get_value_parser().clone());
            let parsed =
                clap::Command::new("c").arg(alone).try_get_matches_from(["c", "hdfs:///x"]);
            assert!(parsed.is_err(), "{} {}", command.get_name(), option.get_id());
        }
        command.get_subcommands().for_each(check_paths);
    }

    #[test]
    fn no_option_takes_a_uri_for_a_path() {
        let mut command = Cli::command();
        command.build();
        check_paths(&command);
    }

    #[test]
    fn every_command_is_consistent_and_documented() {
        Cli::command().debug_assert();
        check(&Cli::command());
    }
}

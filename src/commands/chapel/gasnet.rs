//! Knows GASNet's launchers, `gasnetrun` and `amudprun`: the variables that make them call
//! `mpictl chapel-spawn`, and how to read that call.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use tokio::process::Command;

use crate::failure::Failure;

/// What `chapel-spawn` prints when it has no arguments, which is how `gasnetrun` asks what it is. On the
/// word `mpiexec`, that leaves the environment and the arguments alone. Otherwise it would copy every
/// variable to the command line, and encode the values. The word `ppn`, or another launcher's name, would
/// make it add options.
pub const SELF_DESCRIPTION: &str =
    "this starts the locales for `mpictl chapel`, as an mpiexec would";
/// The variables that name the command which starts locales, and its arguments. They are for the PMI
/// spawner, for the MPI spawner or conduit, and for the UDP conduit. Without `%M`, the number of nodes,
/// `gasnetrun` warns about the layout. To the UDP conduit, `%M` means something else.
const SPAWN_COMMANDS: [(&str, &str); 3] =
    [("PMIRUN_CMD", "%N %M %C"), ("MPIRUN_CMD", "%N %M %C"), ("GASNET_CSPAWN_CMD", "%N %C")];
/// Each chooses between PMI and MPI for one of the conduits that can start with either.
const SPAWNERS: [&str; 4] =
    ["GASNET_IBV_SPAWNER", "GASNET_OFI_SPAWNER", "GASNET_UCX_SPAWNER", "GASNET_ARIES_SPAWNER"];
/// Names the variable from which a locale of the UDP conduit takes its number.
const WORKER_RANK: &str = "GASNET_WORKER_RANK";
/// The launcher is not shown this. It would refuse more locales than LSF has given hosts, even for a job
/// that runs elsewhere.
const LSF_HOSTS: &str = "LSB_MCPU_HOSTS";
/// The launcher's scripts set these for their own shell and Perl, and not for the locales.
const SCRIPTS_OWN: [&str; 8] =
    ["LANG", "LC_ALL", "PERL", "PERLSTART_FLAGS", "OLDPWD", "PWD", "SHLVL", "_"];

/// The processes that a launcher asks for.
pub struct Locales {
    pub count: u32,
    pub nodes: u32,
    pub command: Vec<OsString>,
    /// What they must have besides the user's variables.
    pub variables: Vec<(OsString, OsString)>,
}

impl Locales {
    /// Reads the arguments and the environment of `chapel-spawn`. Returns `None` if the arguments are not
    /// `COUNT [NODES] COMMAND...`.
    pub fn from_call(mut words: Vec<OsString>, env: Vec<(OsString, OsString)>) -> Option<Self> {
        let number = |index: usize| words.get(index)?.to_str()?.parse::<u32>().ok();
        // A command starts with an absolute path, so it is never taken for a number.
        let (count, nodes) = (number(0).filter(|count| *count > 0)?, number(1));
        let command = words.split_off(1 + usize::from(nodes.is_some()));
        let is_for_locales = |(name, value): &(OsString, OsString)| {
            let commands = SPAWN_COMMANDS.iter().map(|(name, _)| name);
            std::env::var_os(name).as_ref() != Some(value)
                && !name.as_bytes().starts_with(b"MPICTL_")
                && !commands.chain(&SCRIPTS_OWN).any(|it| name == it)
        };
        let variables = env.into_iter().filter(is_for_locales).collect();
        let nodes = nodes.unwrap_or(count).clamp(1, count);
        (!command.is_empty()).then_some(Self { count, nodes, command, variables })
    }

    /// Whether the launcher has got an allocation from a batch system, which this process is not inside.
    pub fn are_in_new_allocation(&self) -> bool {
        let job_ids = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];
        self.variables.iter().any(|(name, _)| job_ids.iter().any(|it| name == it))
    }

    /// Whether the UDP conduit asked for them. Only that starts locales with `sh -c`.
    pub fn is_udp(&self) -> bool {
        self.command.get(1).is_some_and(|word| word == "-c")
    }
}

/// What the user has set for Chapel and GASNet with `--env`.
pub struct Settings(BTreeMap<OsString, OsString>);

impl Settings {
    pub fn new(assigned: impl Iterator<Item = (OsString, OsString)>) -> Self {
        Self(assigned.collect())
    }

    /// Describes locales that are started directly.
    pub fn without_launcher(&self, count: u32, command: Vec<OsString>) -> Locales {
        let names = SPAWNERS.iter().chain(&["GASNET_SPAWN_CONTROL"]);
        let variables = names.map(|name| (name.into(), self.spawner().into())).collect();
        Locales { count, nodes: count, command, variables }
    }

    /// Gives a launcher these settings, and the variables that make it call `mpictl chapel-spawn`.
    pub fn prepare(&self, launcher: &mut Command) -> Result<(), Failure> {
        let binary = std::env::current_exe().map_err(Failure::launcher)?.display().to_string();
        // GASNet splits these commands at blanks, expands % in them, and may give them to a shell.
        if !binary.chars().all(|c| c.is_alphanumeric() || "/._-+@,:".contains(c)) {
            return Err(Failure::usage(format!(
                "GASNet cannot call {binary:?}: copy mpictl to a path with no blank or special character"
            )));
        }
        let command = |(name, words)| (name, format!("{binary} chapel-spawn {words}"));
        launcher.envs(&self.0).envs(SPAWN_COMMANDS.map(command)).env("GASNET_SPAWNFN", "C");
        launcher.envs(SPAWNERS.map(|name| (name, self.spawner()))).env_remove(LSF_HOSTS);
        // The UDP conduit would number the locales as they connect, and input goes to rank 0.
        launcher.env(WORKER_RANK, self.get(WORKER_RANK).unwrap_or_else(|| "MPICTL_RANK".into()));
        Ok(())
    }

    /// Returns the user's value of a variable, from `--env` or else from our environment.
    fn get(&self, name: &str) -> Option<OsString> {
        self.0.get(&OsString::from(name)).cloned().or_else(|| std::env::var_os(name))
    }

    /// Returns the spawner for all conduits. It is PMI, unless the user has set any of them to MPI, as a
    /// GASNet that was built without PMI needs.
    fn spawner(&self) -> &'static str {
        let asks = |name: &&str| self.get(name).is_some_and(|it| it.eq_ignore_ascii_case("mpi"));
        if SPAWNERS.iter().any(asks) { "mpi" } else { "pmi" }
    }
}

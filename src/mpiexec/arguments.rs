//! What mpiexec's command line asks for, once it has been read.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::hosts::Hosts;

use super::dialect::Dialect;
use super::output::Output;
use super::placement::Placement;
use super::variables::Variables;

/// What the command line asks for.
pub enum Request {
    Run(Box<Arguments>),
    Help,
    Version,
    /// A program that was started alone wants a launcher, and listens on this port.
    Singleton(u16),
}

/// The programs of a job, and the options that apply to all of them.
#[derive(Default)]
pub struct Arguments {
    pub dialect: Dialect,
    pub programs: Vec<Program>,
    pub variables: Variables,
    /// Every host that the line names, for whichever program.
    pub hosts: Option<Hosts>,
    pub ppn: Option<u32>,
    /// Whether `-launcher fork` was given, which starts a local agent for each host.
    pub fork: bool,
    /// Whether ranks may outnumber free cores. It is set when the placement is resolved.
    pub oversubscribe: bool,
    pub placement: Placement,
    pub interface: Option<String>,
    pub universe: Option<Universe>,
    /// The value of `--timeout`, if it was given. That value may itself be "no limit".
    pub timeout: Option<Option<Duration>>,
    pub start_timeout: Option<Duration>,
    pub stacks_on_timeout: bool,
    /// The job goes on without ranks that die.
    pub outlives_ranks: bool,
    /// GPUs for each rank.
    pub gpus: u32,
    pub output: Output,
    /// The value of `--stdin`, if it was given. That value may itself be "no rank".
    pub stdin_rank: Option<Option<u32>>,
    pub list_exit_codes: bool,
    pub profile: Option<PathBuf>,
}

/// One program, with the options that apply only to it.
#[derive(Default)]
pub struct Program {
    pub command: Vec<OsString>,
    pub ranks: Option<u32>,
    /// The program's own hosts. It has them only if hosts are named for several programs, and
    /// otherwise runs on [`Arguments::hosts`].
    pub hosts: Option<Hosts>,
    pub variables: Variables,
    pub directory: Option<PathBuf>,
    pub search_path: Option<OsString>,
}

impl Program {
    /// Counts the slots of the program's own hosts, if it has any. With `ppn`, each has that many.
    pub fn slots(&self, ppn: Option<u32>) -> Option<u32> {
        let hosts = self.hosts.as_ref()?.as_slice().iter();
        Some(hosts.map(|host| ppn.unwrap_or(host.slots)).fold(0, u32::saturating_add))
    }
}

/// The value of `-usize`, which sets `MPI_UNIVERSE_SIZE`.
#[derive(Clone, Copy)]
pub enum Universe {
    Infinite,
    /// The universe is as large as the hosts have slots.
    System,
    Of(u32),
}

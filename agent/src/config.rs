//! The settings that an agent is started with, and the errors that make it stop.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::{NameError, NodeName};
use mpictl_common::state_dir::StateDirError;
use mpictl_common::transport::{DialError, Route};
use mpictl_common::trust::{CredentialsError, JoinToken, Locator};
use mpictl_common::units::{Size, show_duration};
use mpictl_proto::v1::{Container, Variable};

use crate::HealthConfig;

const DEFAULT_CACHE_SIZE: Size = Size(10 << 30);

/// The settings of one agent.
#[derive(Debug, Clone, Default)]
pub struct Config {
    /// The node's name. The default is the name that the agent enrolled under, or else the host's.
    pub name: Option<NodeName>,
    /// The host's name as a provider knows it. The default is the kernel's name for it.
    pub host: Option<String>,
    /// Where the agent keeps its key and its records. With such a directory, jobs outlive the
    /// agent.
    pub state_dir: Option<PathBuf>,
    /// The logical CPUs to offer. The default is what the affinity mask and the cgroup allow.
    pub cores: Option<u32>,
    /// The memory to offer. The default is what the machine has and the cgroup allows.
    pub memory: Option<Size>,
    /// How many GPUs to offer. [`crate::count_gpus`] tells how many there are.
    pub gpus: u32,
    /// The attributes that a job's constraints can test.
    pub attributes: BTreeMap<String, String>,
    /// A directory that receives a copy of every job's output.
    pub log_dir: Option<PathBuf>,
    /// Writes logs straight into `log_dir`, for log collectors that skip directories.
    pub flat_logs: bool,
    /// Allows jobs that run as uid 0.
    pub allow_root: bool,
    /// Starts no spare shepherd before the first job. Set this if the agent may have to divide its
    /// cgroup later, because a waiting shepherd in that group would prevent it.
    pub no_early_shepherd: bool,
    /// Shows every GPU to ranks that ask for none. Set this if the GPUs were allocated to the job.
    pub open_gpus: bool,
    /// Lets the coordinator end the agent's jobs before the agent stops. Set this if the provider kills
    /// an agent that takes too long.
    pub stops_when_idle: bool,
    /// How long to keep trying to enrol while the coordinator cannot be reached. `None` is forever.
    pub give_up_joining: Option<Duration>,
    /// How long to keep dialling, once enrolled, while the coordinator cannot be reached. `None` is
    /// forever.
    pub give_up_after: Option<Duration>,
    /// Lets jobs outlast a suspension that comes without warning. A silent coordinator then counts as
    /// gone only once its process has ended, or its host has not answered for this long.
    pub presence_timeout: Option<Duration>,
    /// Finds a coordinator that has taken over at another address. It is asked while there is no link.
    pub locator: Option<Locator>,
    /// Where users' files are cached. The default is in the state directory, or else in `~/.cache`.
    pub cache_dir: Option<PathBuf>,
    /// The most that the file cache may hold for each user.
    pub cache_size: Option<Size>,
    /// Keeps the cache out of the home directory. Set this if that directory is not the user's own,
    /// as in some containers.
    pub home_is_shared: bool,
    /// Variables that hold this agent's own storage credentials. They are used to stage the files
    /// of jobs that run as the agent's user, and are never given to ranks.
    pub staging_env: Vec<Variable>,
    /// What the provider's container offers to jobs that run as the agent's user.
    pub container: Option<Container>,
    /// Makes the agent check its node, and drain it while it is unwell.
    pub health: Option<HealthConfig>,
}

impl Config {
    /// Returns the cache's directory and size, or `None` if the only place for it is a shared home
    /// directory.
    pub(crate) fn cache(&self) -> Option<(PathBuf, Size)> {
        let variable =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
        let in_home = || {
            let base =
                variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
            Some(base.filter(|_| !self.home_is_shared)?.join("mpictl/files"))
        };
        let in_state = || Some(self.state_dir.as_ref()?.join("cache"));
        let dir = self.cache_dir.clone().or_else(in_state).or_else(in_home)?;
        Some((std::path::absolute(dir).ok()?, self.cache_size.unwrap_or(DEFAULT_CACHE_SIZE)))
    }
}

/// How the agent finds its coordinator.
pub enum Join {
    /// Connects over TLS, and first enrols with the token if it has to. No token is needed once the
    /// state directory holds credentials.
    Token(Option<JoinToken>),
    /// Uses a route that the caller has made, and does not enrol.
    Route(Route),
}

/// Why an agent could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(
        "this agent has not joined a cluster: make a token with `mpictl token create`, \
         and give it with --token-file or MPICTL_TOKEN"
    )]
    NoToken,
    #[error("the host's name cannot name this node, so give --name: {0}")]
    HostName(NameError),
    #[error(
        "the state directory holds the credentials of {enrolled}, not of node {wanted}: \
         change --name, or choose another directory"
    )]
    OtherName { enrolled: Identity, wanted: NodeName },
    #[error("cannot use {path:?}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    StateDir(#[from] StateDirError),
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error(transparent)]
    Refused(DialError),
    #[error("gave up after {}: {}", show_duration(*.0), .1)]
    GaveUp(Duration, DialError),
}

impl AgentError {
    /// Returns a function for `map_err` that adds the path to an I/O error.
    pub(crate) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::File { path: path.into(), cause }
    }
}

//! What an agent is started with, and the reasons that it can stop for.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::ids::{NameError, NodeName};
use mpictl_common::state_dir::StateDirError;
use mpictl_common::transport::{DialError, Route};
use mpictl_common::trust::{CredentialsError, JoinToken};
use mpictl_common::units::{Size, show_duration};
use mpictl_proto::v1::Variable;

const DEFAULT_CACHE_SIZE: Size = Size(10 << 30);

#[derive(Debug, Clone, Default)]
pub struct Config {
    /// By default the name that the agent enrolled under, or else the host's.
    pub name: Option<NodeName>,
    /// The host as a provider knows it, in place of the kernel's name for it.
    pub host: Option<String>,
    /// With one, the agent keeps its key, and its jobs outlive it.
    pub state_dir: Option<PathBuf>,
    /// By default, what the affinity mask and the cgroup allow.
    pub cores: Option<u32>,
    pub memory: Option<Size>,
    pub gpus: u32,
    pub attributes: BTreeMap<String, String>,
    /// Every job's output is also kept here.
    pub log_dir: Option<PathBuf>,
    /// Writes logs straight into `log_dir`, for log collectors that skip directories.
    pub flat_logs: bool,
    pub allow_root: bool,
    /// For an agent that is yet to divide its cgroup, which a waiting shepherd would prevent.
    pub no_early_shepherd: bool,
    /// The GPUs were allocated to the job, so ranks that ask for none see them all.
    pub open_gpus: bool,
    /// Fail if the coordinator cannot be reached for this long: to enrol, and after that.
    pub give_up_joining: Option<Duration>,
    pub give_up_after: Option<Duration>,
    /// Where users' files are cached: by default in the state directory, or else in `~/.cache`.
    pub cache_dir: Option<PathBuf>,
    /// For each user.
    pub cache_size: Option<Size>,
    /// The home directory is not this user's own, as in some containers, so no cache is kept there.
    pub home_is_shared: bool,
    /// Variables that hold this agent's own storage credentials. They are used to stage the files
    /// of jobs that run as the agent's user, and are never given to ranks.
    pub staging_env: Vec<Variable>,
}

impl Config {
    /// The cache's directory and size. None if the only place for it is a shared home directory.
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
    /// No token is needed once the state directory holds credentials.
    Token(Option<JoinToken>),
    Route(Route),
}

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
    pub(crate) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::File { path: path.into(), cause }
    }
}

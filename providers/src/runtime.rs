//! What the `mpictl` command does for providers: it runs coordinators and agents, finds the user's
//! files, and writes to the terminal. This crate cannot import the code that does those things.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::ids::{JobId, NodeName, UserName};
use mpictl_common::state_folder::StateFolder;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Address, JoinToken, Key, Locator, Secret};
use mpictl_common::units::Size;
use mpictl_proto::v1::{Container, JobStatus, Remains};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tracing::level_filters::LevelFilter;

use crate::ProviderError;
use crate::hosting::Hosting;
use crate::link::ProviderMessage;
use crate::settings::Settings;

pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The process that a provider runs in.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// Starts a coordinator in this process for agents on this machine. It opens no port.
    fn local_coordinator(&self) -> Arc<dyn LocalCoordinator>;

    /// Starts a coordinator in this process for one job, with `ca` as the key of its CA. Its port
    /// is served until the process exits. With `lasting`, it carries on from what that folder holds.
    async fn host_coordinator(
        &self,
        hosting: &Hosting,
        ca: Key,
        lasting: Option<LastingState>,
    ) -> Result<Arc<dyn HostedCoordinator>, ProviderError>;

    /// Starts a coordinator in this process that answers questions about a job that has ended.
    async fn recall_job(&self, job: JobId, remains: Remains) -> Result<Route, ProviderError>;

    /// Listens on the first free port that `hosting` allows.
    fn open_port(&self, hosting: &Hosting) -> Result<OpenPort, ProviderError>;

    /// Runs an agent in this process, until it is dismissed or gets SIGTERM or SIGINT.
    async fn run_agent(&self, token: JoinToken, options: AgentOptions)
    -> Result<(), ProviderError>;

    /// Sends this process's log to stderr. `MPICTL_LOG` overrides `level`.
    fn start_log(&self, level: LevelFilter) -> Result<(), ProviderError>;

    /// Keeps SIGUSR1 and SIGUSR2 from ending this process.
    fn survive_user_signals(&self) -> Result<(), ProviderError>;

    /// Reads the site's and the user's `config.toml`.
    fn settings(&self) -> Result<Settings, ProviderError>;

    /// Returns the Unix user of this process.
    fn user(&self) -> Result<UserName, ProviderError>;

    /// Returns the user's directory for files that can be made again. There is none without `HOME`.
    fn cache_dir(&self) -> Option<PathBuf>;

    /// Returns the user's directory for files that later commands need. There is none without `HOME`.
    fn state_dir(&self) -> Option<PathBuf>;

    /// Tells the user something, in one line on stderr.
    fn say(&self, message: &str);

    /// Returns a function that shows what `run` is waiting for. Dropping it erases that line.
    fn progress_line(&self) -> Box<dyn FnMut(&str)>;
}

/// A coordinator in this process whose agents are all on this machine.
#[async_trait]
pub trait LocalCoordinator: Send + Sync {
    /// Returns the route by which `run` submits its job.
    fn user_route(&self) -> Result<Route, ProviderError>;

    /// Returns an agent that runs in this process until `stop`, and then yields why it ended.
    /// `job_has_limits` says that the agent will have to divide its cgroup.
    fn agent(&self, name: NodeName, job_has_limits: bool, stop: BoxFuture<()>)
    -> BoxFuture<String>;

    /// Opens a loopback port. Returns a token for `agents` agents that lasts for `ttl`, and the
    /// server, which the caller spawns.
    async fn listen(
        &self,
        agents: u32,
        ttl: Duration,
    ) -> Result<(JoinToken, BoxFuture<()>), ProviderError>;

    /// Waits until this many agents have registered.
    async fn nodes_registered(&self, count: usize);

    /// Reports that a node's agent has ended.
    fn node_gone(&self, node: NodeName, cause: String);
}

/// A coordinator in this process that serves one job, and that agents reach over the network.
#[async_trait]
pub trait HostedCoordinator: Send + Sync {
    fn port(&self) -> u16;

    /// Returns the route by which a `run` in this process submits its job.
    fn user_route(&self) -> Result<Route, ProviderError>;

    /// Chooses the job's id, before it is submitted.
    fn name_job(&self, job: JobId);

    /// Returns the agents that the job lacks. Each receiver counts the job's submission as its
    /// first change, even one that is made later.
    fn wanted(&self) -> watch::Receiver<Wanted>;

    /// Acts on a provider's message.
    async fn hear(&self, message: ProviderMessage);

    /// Says that the agents are a fixed set. The job is placed once all of them have joined.
    async fn expect_roster(&self, roster: Roster);

    /// Lets `count` nodes enrol within `ttl`, with a secret that was made beforehand.
    async fn admit_nodes(
        &self,
        count: u32,
        secret: Secret,
        ttl: Duration,
    ) -> Result<(), ProviderError>;

    /// Lets `user` enrol `uses` times within `ttl`, with a secret that was made beforehand.
    async fn admit_user(
        &self,
        user: UserName,
        uses: u32,
        secret: Secret,
        ttl: Duration,
    ) -> Result<(), ProviderError>;

    /// Tells the agents of a fixed set to exit.
    async fn dismiss_agents(&self);

    /// Serves the job's read-only web page.
    fn serve_page(&self, listener: TcpListener);

    /// Waits until a user has connected, if none has yet.
    async fn user_came(&self);

    /// Waits until no user is connected.
    async fn users_gone(&self);

    /// Refuses new connections. Those that are open stay.
    fn close_port(&self);

    /// Waits for the job to end, and returns its last status or why there is none.
    async fn end_of_job(&self) -> Result<JobStatus, String>;

    /// Collects what [`Runtime::recall_job`] needs: the status and the end of the job's output.
    async fn remains(&self, status: JobStatus) -> Option<Remains>;
}

/// Where the coordinator of one job saves its state, so that a successor can take the job over.
pub struct LastingState {
    pub job: JobId,
    pub folder: Arc<dyn StateFolder>,
    /// A path on this host for the coordinator's working copy.
    pub working_copy: PathBuf,
}

/// A listening socket.
pub struct OpenPort {
    pub listener: TcpListener,
    pub port: u16,
    /// The address by which other hosts reach it.
    pub address: Address,
}

/// How a provider's hidden command sets up its agent. The agent finds out whatever is `None`.
#[derive(Default)]
pub struct AgentOptions {
    pub name: Option<NodeName>,
    /// The provider's name for the host.
    pub host: Option<String>,
    pub cores: Option<u32>,
    pub memory: Option<Size>,
    pub gpus: u32,
    /// The GPUs were allocated to the job, so ranks that ask for none see them all.
    pub open_gpus: bool,
    pub attributes: BTreeMap<String, String>,
    /// Output is also written here, with no subdirectories, for the provider's log collector.
    pub flat_log_dir: Option<PathBuf>,
    /// The agent fails if it cannot enrol within this time. With `None`, it tries for ever.
    pub join_timeout: Option<Duration>,
    /// The agent fails if it later loses the coordinator for this long. With `None`, it never does.
    pub reconnect_timeout: Option<Duration>,
    /// The job may be suspended without warning. A silent coordinator then counts as gone only once its
    /// process has ended, or its host has not answered for this long.
    pub presence_timeout: Option<Duration>,
    /// The agent stops when its standard input closes.
    pub stop_at_end_of_input: bool,
    /// After SIGTERM, the agent waits for the coordinator to end its jobs.
    pub stops_when_idle: bool,
    /// Finds a coordinator that has taken over at another address.
    pub locator: Option<Locator>,
    /// What the provider's container offers to the job.
    pub container: Option<Container>,
}

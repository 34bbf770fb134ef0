//! What a run sets up in order to have a coordinator to talk to, and takes down afterwards.
//!
//! Call `open`, then `publish` once the job has an id, attend the job inside `keep_up`, and `close`
//! whatever came of those.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use mpictl_agent::Join;
use mpictl_common::demand::Roster;
use mpictl_common::descriptors;
use mpictl_common::files::Digest;
use mpictl_common::identity::Identity;
use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Address, Key};
use mpictl_common::units::{count, show_duration};
use mpictl_coordinator::Coordinator;
use mpictl_coordinator::trust::Trust;
use mpictl_proto::v1::Verdict;
use mpictl_providers::batch;
use mpictl_providers::kubernetes::{self, Pair};
use mpictl_providers::link::Link;
use mpictl_providers::local::LocalAgents;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Unstarted;
use super::place::Place;
use crate::client::Client;
use crate::failure::Failure;
use crate::hosted::Hosted;
use crate::yarn::Submission;
use crate::{live_jobs, profile};

/// Dead runs' sockets are swept once a job has lasted this long, which keeps it off the launch path.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

/// Empty for a standing cluster.
#[derive(Default)]
pub struct Site {
    coordinator: Option<(Coordinator, Identity)>,
    /// The agent inside this process, which yields its name and why it stopped.
    own_agent: JoinSet<(NodeName, String)>,
    local_agents: LocalAgents,
    yarn: Submission,
    /// The provider of a coordinator in this process.
    provider: JoinSet<()>,
    socket: JoinSet<()>,
    closing: watch::Sender<()>,
    is_this_machine: bool,
}

impl Site {
    /// Returns once the place's nodes have joined, if they are this machine's.
    pub async fn open(&mut self, place: &Place, spec: &Spec) -> Result<Client, Unstarted> {
        self.is_this_machine = place.is_this_machine();
        let patience = spec.start_timeout();
        let route = match place {
            Place::Cluster(profile) => profile::route(profile)?,
            Place::Yarn(request) => self.yarn.open(request, spec).await?,
            Place::Mesos(request) => {
                let provider = request.provider(spec).await?;
                let hosted = Hosted::open(&request.hosting, new_ca()?).await?;
                self.host(hosted, |link| provider.provide(link))?
            }
            Place::Batch(allocation) => {
                let hosted = Hosted::open(&allocation.hosting, new_ca()?).await?;
                hosted.coordinator.expect(allocation.roster(spec.limits().cpus.unwrap_or(1))).await;
                let (allocation, spec) = (*allocation.clone(), spec.clone());
                self.host(hosted, |link| batch::provide(allocation, spec, link))?
            }
            Place::Kubernetes(request) => {
                let (Pair { key, token }, hosting) =
                    request.open_secret().map_err(Failure::usage)?;
                let (workers, ttl) = (request.workers, spec.queue_timeout().unwrap_or(patience));
                let hosted = Hosted::open(&hosting, key).await?;
                // Workers are already dialling, so nothing may be awaited before their token is known.
                let expected = hosted.trust.expect_nodes(workers, *token.secret(), ttl).await;
                expected.map_err(Failure::launcher)?;
                hosted
                    .coordinator
                    .expect(Roster { size: workers as usize, ..Roster::default() })
                    .await;
                self.host(hosted, move |link| kubernetes::provide(workers, link))?
            }
            Place::Local => {
                let coordinator = self.start_own_agent(spec)?;
                self.await_nodes(coordinator, 1, patience).await?
            }
            Place::LocalAgents(names) => {
                let coordinator = self.start_local_agents(names, patience).await?;
                self.await_nodes(coordinator, names.len(), patience).await?
            }
        };
        Ok(Client::connect(route).await.map_err(Failure::from)?)
    }

    async fn await_nodes(
        &mut self,
        coordinator: Coordinator,
        nodes: usize,
        patience: Duration,
    ) -> Result<Route, Failure> {
        tokio::select! {
            joined = timeout(patience, coordinator.nodes_registered(nodes)) => joined.map_err(|_| {
                let (nodes, patience) = (count(nodes, "local agent"), show_duration(patience));
                Failure::launcher(format!("{nodes} took more than {patience} to join; raise --start-timeout"))
            })?,
            (node, cause) = self.lost() => {
                return Err(Failure::launcher(format!("node {node} did not start: {cause}")));
            }
        }
        self.hold(coordinator)
    }

    /// Runs a provider from the job's submission until `close`.
    fn host<F>(
        &mut self,
        hosted: Hosted,
        provider: impl FnOnce(Link) -> F + Send + 'static,
    ) -> Result<Route, Failure>
    where
        F: Future<Output = Result<(), Verdict>> + Send,
    {
        let (coordinator, closed) = (hosted.coordinator.clone(), self.closed());
        self.provider.spawn(async move { hosted.provide(closed, provider).await });
        self.hold(coordinator)
    }

    fn hold(&mut self, coordinator: Coordinator) -> Result<Route, Failure> {
        let user = own_identity()?;
        let route = Route::InProcess(coordinator.transport(user.clone()));
        self.coordinator = Some((coordinator, user));
        Ok(route)
    }

    /// Spares a file its upload if the whole job is on this machine, and says whether it is.
    pub fn lend(&self, digest: Digest, path: &Path, size: u64) -> bool {
        let Some((coordinator, Identity::User(user))) =
            self.coordinator.as_ref().filter(|_| self.is_this_machine)
        else {
            return false;
        };
        coordinator.lend(user, digest, path.into(), size);
        true
    }

    /// Lets the user's other commands find the job. An attached run does not depend on that working.
    pub fn publish(&mut self, job: JobId) -> Result<(), Failure> {
        self.serve_socket(job);
        self.yarn.publish(job)
    }

    /// Leaves the job running.
    pub fn detach(&mut self) {
        self.yarn.detach();
    }

    /// Resolves if a coordinator elsewhere is known to have ended.
    pub fn doom(&self) -> impl Future<Output = Verdict> + use<> {
        self.yarn.failure()
    }

    fn serve_socket(&mut self, job: JobId) {
        let Some((coordinator, user)) = self.coordinator.clone() else { return };
        let Ok(directory) = live_jobs::Directory::open() else { return };
        let Ok((listener, entry)) = directory.publish(job) else { return };
        let closed = self.closed();
        self.socket.spawn(async move {
            let stop = async {
                let sweep = async {
                    sleep(SWEEP_DELAY).await;
                    directory.sweep().await;
                    std::future::pending().await
                };
                tokio::select! { () = closed => {}, () = sweep => {} }
                drop(entry);
            };
            coordinator.serve_unix(listener, user, stop).await;
        });
    }

    /// Tells the coordinator of agents that die while `work` goes on.
    pub async fn keep_up<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return done,
                (node, cause) = self.lost() => if let Some((coordinator, _)) = &self.coordinator {
                    coordinator.node_gone(node, cause);
                },
            }
        }
    }

    /// Returns when the agents have cleaned up, and other commands have had their last answers.
    /// What it returns is to be closed once the job's output is written.
    #[must_use]
    pub async fn close(self) -> Submission {
        self.closing.send_replace(());
        tokio::join!(
            self.own_agent.join_all(),
            self.local_agents.stop(),
            self.provider.join_all(),
            self.socket.join_all()
        );
        self.yarn
    }

    fn start_own_agent(&mut self, spec: &Spec) -> Result<Coordinator, Failure> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let name = host.to_string_lossy().parse::<NodeName>().or_else(|_| "localhost".parse());
        let name = name.map_err(Failure::launcher)?;
        let coordinator = Coordinator::in_memory();
        let route = Route::InProcess(coordinator.transport(Identity::Node(name.clone())));
        let config = mpictl_agent::Config {
            name: Some(name.clone()),
            no_early_shepherd: spec.limits() != Default::default(),
            ..crate::commands::agent::base_config()
        };
        let agent = mpictl_agent::run(config, Join::Route(route), self.closed());
        self.own_agent.spawn(async move {
            (
                name,
                agent.await.map_or_else(|error| error.to_string(), |()| "its agent stopped".into()),
            )
        });
        Ok(coordinator)
    }

    async fn start_local_agents(
        &mut self,
        names: &[NodeName],
        ttl: Duration,
    ) -> Result<Coordinator, Failure> {
        let no_port = |error| {
            Failure::launcher(format!("cannot listen on loopback for --local-agents: {error}"))
        };
        let listener =
            Trust::listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).map_err(no_port)?;
        let address = listener.local_addr().map_err(no_port)?.to_string().parse::<Address>();
        let trust =
            Trust::ephemeral(address.map_err(Failure::launcher)?).map_err(Failure::launcher)?;
        let token =
            trust.create_token(None, names.len() as u32, ttl).await.map_err(Failure::launcher)?;
        let coordinator = Coordinator::in_memory();
        self.local_agents = LocalAgents::start(names, &token).await.map_err(Failure::launcher)?;
        // Only now, so that the agents have the user's own limit to pass on to ranks.
        descriptors::raise_limit();
        let routes = trust.add_services(coordinator.routes());
        tokio::spawn(async move { trust.serve(listener, routes).await });
        Ok(coordinator)
    }

    async fn lost(&mut self) -> (NodeName, String) {
        tokio::select! {
            Some(Ok(loss)) = self.own_agent.join_next() => loss,
            loss = self.local_agents.lost() => loss,
        }
    }

    fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut closing = self.closing.subscribe();
        async move { drop(closing.changed().await) }
    }
}

fn new_ca() -> Result<Key, Failure> {
    Key::generate().map_err(Failure::launcher)
}

/// The name is only for show here, so `USER` may save a question to a directory service.
fn own_identity() -> Result<Identity, Failure> {
    let named = std::env::var("USER").ok().and_then(|name| name.parse().ok());
    named.map_or_else(profile::unix_user, Ok).map(Identity::User)
}

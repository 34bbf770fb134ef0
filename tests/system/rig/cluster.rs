//! A standing cluster, set up with the commands that an admin would type.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use super::Invocation;
use super::{Client, Network, Process, Sandbox, wait_until};

/// How many cores each agent offers, whatever the machine has.
const CORES: u32 = 4;

/// A coordinator and its agents. Dropping it stops them.
pub struct Cluster<'a> {
    /// A client on the coordinator's host that has no profile.
    head: Client<'a>,
    pub address: SocketAddr,
    state_dir: PathBuf,
    options: &'a str,
    coordinator: Option<Process>,
    agents: Vec<Process>,
}

impl<'a> Cluster<'a> {
    /// Starts a coordinator on loopback, and agents n1 to n`count`.
    pub fn with_agents(sandbox: &'a Sandbox, count: usize) -> Self {
        let mut cluster = Self::start(sandbox.client(), Self::free_address(), "coordinator", "");
        for number in 1..=count {
            cluster.add_agent(&format!("n{number}"), "");
        }
        cluster
    }

    /// Starts a coordinator on the network's first host, and on each other host an agent named after it.
    pub fn across(network: &Network<'a>) -> Self {
        let address = (network.address(0), 7000).into();
        let mut cluster = Self::start(network.client(0), address, "coordinator", "");
        for host in 1..network.hosts() {
            let name = Network::name(host);
            let agent = cluster.agent(&network.client(host), &name, &cluster.token(""));
            cluster.adopt(&name, agent.start_resident());
        }
        cluster
    }

    /// Returns a port on a random loopback address. No other test uses that address, and the kernel gives
    /// the port to no socket that asks for any, so it stays free while it is unbound.
    pub fn free_address() -> SocketAddr {
        let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        (ip, fastrand::u16(20_000..32_000)).into()
    }

    /// Starts a coordinator with no agents. `state` names its state directory, so the same name gives
    /// the same cluster again.
    pub fn start(head: Client<'a>, address: SocketAddr, state: &str, options: &'a str) -> Self {
        let state_dir = head.sandbox.root().join(state);
        let mut cluster =
            Self { head, address, state_dir, options, coordinator: None, agents: Vec::new() };
        cluster.start_coordinator();
        cluster
    }

    /// Chooses the build of mpictl for every daemon and client that is made from now on.
    pub fn set_binary(&mut self, binary: &Path) {
        self.head = self.head.clone().with_binary(binary);
    }

    /// Chooses the options that the coordinator is next started with.
    pub fn set_options(&mut self, options: &'a str) {
        self.options = options;
    }

    /// Starts the coordinator, and waits until it answers.
    #[track_caller]
    pub fn start_coordinator(&mut self) {
        let command = self.head.mpictl(&format!("coordinator --listen {}", self.address));
        let command = command.words(self.options).arg("--state-dir").arg(&self.state_dir);
        let mut coordinator = command.start_resident();
        wait_until("the coordinator to answer", || {
            assert!(coordinator.is_running(), "the coordinator has exited");
            self.admin().mpictl("nodes").finish().code == 0
        });
        self.coordinator = Some(coordinator);
    }

    #[track_caller]
    pub fn stop_coordinator(&mut self, signal: Signal) {
        let coordinator = self.coordinator.take().unwrap();
        coordinator.signal(signal);
        coordinator.finish();
    }

    pub fn signal_coordinator(&self, signal: Signal) {
        self.coordinator.as_ref().unwrap().signal(signal);
    }

    /// Returns what the running coordinator has logged.
    pub fn log(&self) -> String {
        self.coordinator.as_ref().unwrap().stderr()
    }

    pub fn admin_profile(&self) -> PathBuf {
        self.state_dir.join("admin.toml")
    }

    pub fn admin(&self) -> Client<'a> {
        self.head.clone().with_profile(self.admin_profile())
    }

    /// Runs `mpictl token create` with these options, and returns the token.
    #[track_caller]
    pub fn token(&self, options: &str) -> String {
        self.admin().mpictl("token create").words(options).succeed()
    }

    /// Logs in as the user `name`, and returns a client with that profile.
    #[track_caller]
    pub fn user(&self, name: &str) -> Client<'a> {
        let profile = self.head.sandbox.root().join(format!("{name}.toml"));
        let login = self.head.mpictl("login --token-file - --profile").arg(&profile);
        let outcome = login.input(self.token(&format!("--user {name}"))).finish();
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        self.head.clone().with_profile(profile)
    }

    pub fn agent_dir(&self, name: &str) -> PathBuf {
        self.head.sandbox.root().join("agents").join(name)
    }

    /// Builds the command for an agent whose state directory is named `name`, and does not start it.
    pub fn agent(&self, host: &Client<'a>, name: &str, token: &str) -> Invocation<'a> {
        host.mpictl(&format!("agent --token-file - --cores {CORES} --allow-root --state-dir"))
            .arg(self.agent_dir(name))
            .input(token)
    }

    /// Starts an agent on the coordinator's host, and waits until it is in service.
    #[track_caller]
    pub fn add_agent(&mut self, name: &str, options: &str) {
        let agent = self.agent(&self.head, name, &self.token(""));
        self.adopt(name, agent.arg("--name").arg(name).words(options).start_resident());
    }

    /// Waits until the agent is in service, and arranges to stop it with the cluster.
    #[track_caller]
    pub fn adopt(&mut self, name: &str, mut agent: Process) {
        wait_until(&format!("node {name} to be in service"), || {
            assert!(agent.is_running(), "the agent of {name} has exited");
            let nodes = self.admin().json("nodes");
            let mut nodes = nodes.as_array().unwrap().iter();
            nodes.any(|node| node["name"] == name && node["state"] == "INITIALIZED")
        });
        self.agents.push(agent);
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        // After a panic the sandbox reports on them as they are, and then kills them.
        if !std::thread::panicking() {
            for daemon in self.agents.drain(..).chain(self.coordinator.take()) {
                let outcome = daemon.terminate();
                assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
            }
        }
    }
}

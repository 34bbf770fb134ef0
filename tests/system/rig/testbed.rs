//! A standing cluster whose daemons and network links a test may break. Nodes count from 1, and node K is
//! named nK. In namespaces, host 0 holds the coordinator and one more host holds the user's client.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::processes::{command_line, parent};
use super::{Client, Cluster, Network, Process, Sandbox, wait_until};

/// A cluster with a handle on each agent, so that a test can stop, freeze or cut off any part.
pub struct Testbed<'a> {
    sandbox: &'a Sandbox,
    /// The build of mpictl that new daemons and clients run.
    binary: PathBuf,
    agents: BTreeMap<usize, Process>,
    pub cluster: Cluster<'a>,
    network: Option<Network<'a>>,
    /// The host on which the commands of [`Self::user`] run.
    pub client_host: usize,
}

impl<'a> Testbed<'a> {
    /// Starts a cluster on this machine's loopback. `options` are the coordinator's.
    pub fn on_loopback(sandbox: &'a Sandbox, nodes: usize, options: &'a str) -> Self {
        Self::on_loopback_with_binary(sandbox, nodes, options, &super::binary())
    }

    /// Does what [`Self::on_loopback`] does, with another build of mpictl.
    pub fn on_loopback_with_binary(
        sandbox: &'a Sandbox,
        nodes: usize,
        options: &'a str,
        binary: &Path,
    ) -> Self {
        let head = sandbox.client().with_binary(binary);
        let cluster = Cluster::start(head, Cluster::free_address(), "state", options);
        Self::enrol(sandbox, binary, cluster, None, nodes)
    }

    /// Starts a cluster with each daemon on its own host, so that links can be cut and reset.
    /// Skips the test and returns `None` where that is not possible.
    pub fn in_namespaces(sandbox: &'a Sandbox, nodes: usize, options: &'a str) -> Option<Self> {
        let network = Network::new(sandbox, nodes + 1)?;
        network.can_cut()?;
        let address = (network.address(0), 7000).into();
        let cluster = Cluster::start(network.client(0), address, "state", options);
        Some(Self::enrol(sandbox, &super::binary(), cluster, Some(network), nodes))
    }

    fn enrol(
        sandbox: &'a Sandbox,
        binary: &Path,
        cluster: Cluster<'a>,
        network: Option<Network<'a>>,
        nodes: usize,
    ) -> Self {
        let mut bed = Self {
            sandbox,
            binary: binary.to_owned(),
            agents: BTreeMap::new(),
            cluster,
            network,
            client_host: nodes + 1,
        };
        for node in 1..=nodes {
            let name = format!("n{node}");
            let agent = bed.cluster.agent(&bed.host(node), &name, &bed.cluster.token(""));
            bed.agents.insert(node, agent.arg("--name").arg(name).start_resident());
        }
        (1..=nodes).for_each(|node| bed.wait_for_node(node, "INITIALIZED"));
        bed
    }

    /// Chooses the build of mpictl for every daemon and client that is made from now on.
    pub fn set_binary(&mut self, binary: &Path) {
        self.binary = binary.to_owned();
        self.cluster.set_binary(binary);
    }

    /// Returns a client on this host that has no profile.
    pub fn host(&self, host: usize) -> Client<'a> {
        let client = match &self.network {
            Some(network) => network.client(host),
            None => self.sandbox.client(),
        };
        client.with_binary(&self.binary)
    }

    /// Returns a client on the client host that has the admin's profile.
    pub fn user(&self) -> Client<'a> {
        self.host(self.client_host).with_profile(self.cluster.admin_profile())
    }

    /// Starts a node's agent again from its state directory, with no token.
    pub fn start_agent(&mut self, node: usize) {
        let command = self.host(node).mpictl("agent --cores 4 --allow-root --state-dir");
        let command = command.arg(self.cluster.agent_dir(&format!("n{node}")));
        self.agents.insert(node, command.start_resident());
    }

    /// Starts a new agent with no state directory, and waits until the node is in service.
    pub fn start_stateless_agent(&mut self, node: usize) {
        let command = format!("agent --token-file - --cores 4 --allow-root --name n{node}");
        let agent = self.host(node).mpictl(&command).input(self.cluster.token(""));
        self.agents.insert(node, agent.start_resident());
        self.wait_for_node(node, "INITIALIZED");
    }

    #[track_caller]
    pub fn stop_agent(&mut self, node: usize, signal: Signal) {
        let mut agent = self.agents.remove(&node).unwrap();
        assert!(agent.is_running(), "the agent of n{node} has exited");
        agent.signal(signal);
        let stderr = agent.finish().stderr;
        assert!(!stderr.contains("panicked"), "{stderr}");
    }

    pub fn signal_agent(&self, node: usize, signal: Signal) {
        self.agents[&node].signal(signal);
    }

    pub fn signal_coordinator(&self, signal: Signal) {
        kill(self.processes("coordinator")[0], signal).unwrap();
    }

    #[track_caller]
    pub fn shepherd_of(&self, rank: Pid) -> Pid {
        parent(rank).filter(|pid| self.processes("shepherd").contains(pid)).unwrap()
    }

    /// Lists this sandbox's processes of `mpictl ROLE`.
    pub fn processes(&self, role: &str) -> Vec<Pid> {
        let plays = |pid: &Pid| command_line(*pid).split(' ').nth(1) == Some(role);
        self.sandbox.mpictl_processes().into_iter().filter(plays).collect()
    }

    #[track_caller]
    pub fn wait_for_node(&self, node: usize, state: &str) {
        let name = format!("n{node}");
        wait_until(&format!("node {name} to be {state}"), || {
            let nodes = self.cluster.admin().json("nodes");
            nodes.as_array().unwrap().iter().any(|it| it["name"] == name && it["state"] == state)
        });
    }

    /// Returns the hosts. It panics on loopback, so that no test can break this machine's own network.
    fn network(&self) -> &Network<'a> {
        self.network.as_ref().expect("links are broken only in namespaces")
    }

    /// Returns a client in a host's namespaces.
    fn namespace(&self, host: usize) -> Client<'a> {
        self.network().client(host)
    }

    /// Drops all packets to and from the host.
    pub fn cut(&self, host: usize) {
        self.network().cut(host);
    }

    /// Undoes [`Self::cut`].
    pub fn reconnect(&self, host: usize) {
        self.network().reconnect(host);
    }

    /// Resets the host's TCP connections, and returns how many there were.
    pub fn reset(&self, host: usize) -> usize {
        let kill = self.namespace(host).command("ss --kill --tcp --no-header state established");
        kill.finish().text().lines().count()
    }

    /// Waits until no process, job directory, record or booking of any job remains.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.sandbox.assert_nothing_left();
        for node in self.agents.keys() {
            let shares = self.cluster.agent_dir(&format!("n{node}")).join("shares");
            wait_until(&format!("{shares:?} to be empty"), || {
                !shares.exists() || shares.read_dir().unwrap().next().is_none()
            });
        }
        wait_until("every core to be free", || {
            let nodes = self.cluster.admin().json("nodes");
            let mut nodes = nodes.as_array().unwrap().iter();
            nodes.all(|node| node["state"] == "LOST" || node["free_cores"] == node["cores"])
        });
    }
}

impl Drop for Testbed<'_> {
    fn drop(&mut self) {
        while let Some(&node) = self.agents.keys().next().filter(|_| !std::thread::panicking()) {
            self.stop_agent(node, Signal::SIGTERM);
        }
    }
}

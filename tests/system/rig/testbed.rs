//! A standing cluster whose daemons and cables a test may break. Nodes count from 1, and node K is
//! named nK. In namespaces, host 0 holds the coordinator and one more host is the user's desk.

use std::collections::BTreeMap;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::processes::{command_line, parent};
use super::{Client, Cluster, Network, Process, Sandbox, skip, wait_until};

/// Packets vanish, so neither end is told anything.
const CUT: &str = r#"table inet cut {
    chain arriving { type filter hook input priority 0; iifname "eth0" drop; }
    chain leaving { type filter hook postrouting priority 0; oifname "eth0" drop; }
}
"#;

pub struct Testbed<'a> {
    sandbox: &'a Sandbox,
    agents: BTreeMap<usize, Process>,
    pub cluster: Cluster<'a>,
    network: Option<Network<'a>>,
    /// The host where [`Self::user`] sits.
    pub desk: usize,
}

impl<'a> Testbed<'a> {
    /// `options` are the coordinator's.
    pub fn on_loopback(sandbox: &'a Sandbox, nodes: usize, options: &'a str) -> Self {
        let cluster = Cluster::start(sandbox.client(), Cluster::free_address(), "state", options);
        Self::enrol(sandbox, cluster, None, nodes)
    }

    /// `None`, after a skip, where links cannot be cut and reset.
    pub fn in_namespaces(sandbox: &'a Sandbox, nodes: usize, options: &'a str) -> Option<Self> {
        let network = Network::new(sandbox, nodes + 1)?;
        let trial = network.client(0).command("nft --check --file -").input(CUT).finish();
        if trial.code != 0 {
            skip(&format!("it needs nftables: {}", trial.stderr.trim()));
            return None;
        }
        let address = (network.address(0), 7000).into();
        let cluster = Cluster::start(network.client(0), address, "state", options);
        Some(Self::enrol(sandbox, cluster, Some(network), nodes))
    }

    fn enrol(
        sandbox: &'a Sandbox,
        cluster: Cluster<'a>,
        network: Option<Network<'a>>,
        nodes: usize,
    ) -> Self {
        let mut bed = Self { sandbox, agents: BTreeMap::new(), cluster, network, desk: nodes + 1 };
        for node in 1..=nodes {
            let name = format!("n{node}");
            let agent = bed.cluster.agent(&bed.host(node), &name, &bed.cluster.token(""));
            bed.agents.insert(node, agent.arg("--name").arg(name).start_resident());
        }
        (1..=nodes).for_each(|node| bed.wait_for_node(node, "INITIALIZED"));
        bed
    }

    pub fn host(&self, host: usize) -> Client<'a> {
        self.network.as_ref().map_or_else(|| self.sandbox.client(), |network| network.client(host))
    }

    pub fn user(&self) -> Client<'a> {
        self.host(self.desk).with_profile(self.cluster.admin_profile())
    }

    /// Starts it again from its state directory, with no token.
    pub fn start_agent(&mut self, node: usize) {
        let command = self.host(node).mpictl("agent --cores 4 --allow-root --state-dir");
        let command = command.arg(self.cluster.agent_dir(&format!("n{node}")));
        self.agents.insert(node, command.start_resident());
    }

    /// A new agent with no state directory. Returns once the node is in service.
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

    /// This sandbox's processes of `mpictl ROLE`.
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

    /// Never this machine's own network.
    fn namespace(&self, host: usize) -> Client<'a> {
        self.network.as_ref().expect("links are broken only in namespaces").client(host)
    }

    pub fn cut(&self, host: usize) {
        self.namespace(host).command("nft --file -").input(CUT).succeed();
    }

    pub fn mend(&self, host: usize) {
        self.namespace(host).command("nft delete table inet cut").succeed();
    }

    /// Resets the host's TCP connections, and says how many there were.
    pub fn reset(&self, host: usize) -> usize {
        let kill = self.namespace(host).command("ss --kill --tcp --no-header state established");
        kill.finish().text().lines().count()
    }

    /// No process, job directory, record or booking of any job remains.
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

//! A cluster of two coordinators that share an etcd, and the agents n1 and n2. Coordinator 0 leads at first.

use std::net::SocketAddr;
use std::path::PathBuf;

use nix::sys::signal::Signal;

use super::etcd::{Etcd, EtcdHost};
use super::{Client, Cluster, Network, Process, Sandbox, wait_until};

/// In namespaces, hosts 0 and 1 hold the coordinators. They and the client's host each hold a member of etcd.
const AGENT_HOSTS: [usize; 2] = [2, 3];
const CLIENT_HOST: usize = 4;

/// What a coordinator with etcd does.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Leader,
    Standby,
}

impl Role {
    /// Reads from a coordinator's log which role it took up last.
    pub fn in_log(log: &str) -> Option<Self> {
        let (leads, stands_by) = (log.rfind("this coordinator leads"), log.rfind("standing by"));
        stands_by.map(|_| if leads > stands_by { Self::Leader } else { Self::Standby })
    }
}

pub struct Standbys<'a> {
    sandbox: &'a Sandbox,
    options: String,
    pub addresses: [SocketAddr; 2],
    coordinators: [Option<Process>; 2],
    agents: Vec<Process>,
    pub etcd: Etcd<'a>,
    network: Option<Network<'a>>,
}

impl<'a> Standbys<'a> {
    /// Starts everything on loopback, with this many members of etcd. `options` are the coordinators'.
    pub fn on_loopback(sandbox: &'a Sandbox, members: usize, options: &str) -> Option<Self> {
        let addresses = [Cluster::free_address(), Cluster::free_address()];
        Some(Self::start(sandbox, Etcd::on_loopback(sandbox, members)?, None, addresses, options))
    }

    /// Starts everything on hosts that can be cut off, with three members of etcd.
    pub fn in_namespaces(sandbox: &'a Sandbox, options: &str) -> Option<Self> {
        let network = Network::new(sandbox, CLIENT_HOST)?;
        network.can_cut()?;
        let member = |host| EtcdHost {
            client: network.client(host),
            address: (network.address(host), 2379).into(),
            peer_address: (network.address(host), 2380).into(),
        };
        let etcd = Etcd::start(sandbox, [0, 1, CLIENT_HOST].map(member).into())?;
        let addresses = [0, 1].map(|host| (network.address(host), 7000).into());
        Some(Self::start(sandbox, etcd, Some(network), addresses, options))
    }

    fn start(
        sandbox: &'a Sandbox,
        etcd: Etcd<'a>,
        network: Option<Network<'a>>,
        addresses: [SocketAddr; 2],
        options: &str,
    ) -> Self {
        let (options, coordinators) = (format!("{} {options}", etcd.options()), [None, None]);
        let mut bed =
            Self { sandbox, options, addresses, coordinators, agents: Vec::new(), etcd, network };
        bed.start_coordinator(0);
        bed.wait_for_leader(0);
        sandbox.command("cp ../state0/admin.toml ../admin.toml").succeed();
        sandbox.command("install -d -m 700 ../state1").succeed();
        sandbox.command("cp -p ../state0/ca.key ../state1").succeed();
        // The agents join before there is a standby, so they must learn of it.
        for (number, host) in (1..).zip(AGENT_HOSTS) {
            let agent = format!(
                "agent --token-file - --cores 4 --allow-root --name n{number} --state-dir ../n{number}"
            );
            let token = bed.admin().mpictl("token create").succeed();
            bed.agents.push(bed.host(host).mpictl(&agent).input(token).start_resident());
        }
        bed.wait_for_nodes();
        bed.start_coordinator(1);
        bed.wait_for_standby(1);
        for file in ["../admin.toml", "../n1/credentials.toml", "../n2/credentials.toml"] {
            wait_until(&format!("{file} to name the standby"), || {
                bed.admin().mpictl("nodes").succeed();
                sandbox.read(file).contains(&addresses[1].ip().to_string())
            });
        }
        bed
    }

    fn host(&self, host: usize) -> Client<'a> {
        self.network.as_ref().map_or_else(|| self.sandbox.client(), |network| network.client(host))
    }

    /// Returns a client that has no profile.
    pub fn stranger(&self) -> Client<'a> {
        self.host(CLIENT_HOST)
    }

    pub fn admin(&self) -> Client<'a> {
        self.stranger().with_profile(self.sandbox.root().join("admin.toml"))
    }

    /// Logs in with a token, and returns a client with the profile, which is named `name`.
    #[track_caller]
    pub fn log_in(&self, name: &str, token: &str) -> Client<'a> {
        let profile: PathBuf = self.sandbox.root().join(format!("{name}.toml"));
        self.stranger()
            .mpictl("login --token-file - --profile")
            .arg(&profile)
            .input(token)
            .finish()
            .finished();
        self.stranger().with_profile(profile)
    }

    pub fn start_coordinator(&mut self, number: usize) {
        let command =
            format!("coordinator --listen {} --state-dir ../state{number}", self.addresses[number]);
        self.coordinators[number] =
            Some(self.host(number).mpictl(&command).words(&self.options).start_resident());
    }

    pub fn signal_coordinator(&self, number: usize, signal: Signal) {
        self.coordinators[number].as_ref().unwrap().signal(signal);
    }

    #[track_caller]
    pub fn stop_coordinator(&mut self, number: usize, signal: Signal) {
        self.signal_coordinator(number, signal);
        let stderr = self.coordinators[number].take().unwrap().finish().stderr;
        assert!(!stderr.contains("panicked"), "{stderr}");
    }

    /// Returns the hosts. It panics on loopback, so that no test can break this machine's own network.
    pub fn network(&self) -> &Network<'a> {
        self.network.as_ref().expect("links are broken only in namespaces")
    }

    #[track_caller]
    pub fn wait_for_leader(&mut self, number: usize) {
        self.wait_for_role(number, Role::Leader);
    }

    #[track_caller]
    pub fn wait_for_standby(&mut self, number: usize) {
        self.wait_for_role(number, Role::Standby);
    }

    /// Returns what a running coordinator has logged.
    pub fn log(&self, number: usize) -> String {
        self.coordinators[number].as_ref().unwrap().stderr()
    }

    #[track_caller]
    fn wait_for_role(&mut self, number: usize, role: Role) {
        wait_until(&format!("coordinator {number} to be a {role:?}"), || {
            assert!(
                self.coordinators[number].as_mut().unwrap().is_running(),
                "{}",
                self.log(number)
            );
            Role::in_log(&self.log(number)) == Some(role)
        });
    }

    /// Waits until both nodes are in service.
    #[track_caller]
    pub fn wait_for_nodes(&self) {
        wait_until("both nodes to be in service", || {
            self.admin().mpictl("nodes").finish().text().matches("INITIALIZED").count()
                == AGENT_HOSTS.len()
        });
    }
}

impl Drop for Standbys<'_> {
    fn drop(&mut self) {
        // After a panic the sandbox reports on them as they are, and then kills them.
        if !std::thread::panicking() {
            for daemon in
                self.agents.drain(..).chain(self.coordinators.iter_mut().flat_map(Option::take))
            {
                let outcome = daemon.terminate();
                assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
            }
        }
    }
}

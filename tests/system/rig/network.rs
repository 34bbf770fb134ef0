//! Several hosts on one machine. Each has its own network, host name, IPC and /dev/shm, no name
//! service and no server of any kind. They are joined by a bridge in one more namespace, so the
//! machine's own network is never touched. No namespace has a name: each lasts as long as the
//! process that holds it.

use std::net::Ipv4Addr;

use super::{Client, Process, Sandbox, root, skip};

/// Sets up a new host, and then holds its namespaces open. It mounts /sys again, because MPI
/// libraries list network devices there, and /sys shows those of the namespace that mounted it.
const SET_UP_HOST: &str = r#"set -e
hostname "$0"
mkdir "../$0" "../$0/cgroup"
echo '127.0.0.1 localhost' > "../$0/hosts"
mount --bind "../$0/hosts" /etc/hosts
[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
mount -t tmpfs tmpfs /dev/shm
mount --rbind /sys/fs/cgroup "../$0/cgroup"
mount -t sysfs sysfs /sys
mount --rbind "../$0/cgroup" /sys/fs/cgroup
echo ready
exec sleep infinity"#;

/// Rules for nftables that drop all of a host's packets, so neither end is told anything.
const CUT: &str = r#"table inet cut {
    chain arriving { type filter hook input priority 0; iifname "eth0" drop; }
    chain leaving { type filter hook postrouting priority 0; oifname "eth0" drop; }
}
"#;

/// A set of hosts, numbered from 0.
pub struct Network<'a> {
    sandbox: &'a Sandbox,
    /// The process that holds each host's namespaces.
    holders: Vec<Process>,
    addresses: Vec<Ipv4Addr>,
}

impl<'a> Network<'a> {
    /// Makes host 0 and `nodes` more. Skips the test and returns `None` where namespaces cannot be made.
    pub fn new(sandbox: &'a Sandbox, nodes: usize) -> Option<Self> {
        root()?;
        let trial =
            sandbox.command("unshare --net --mount ip link add name br0 type bridge").finish();
        if trial.code != 0 {
            skip(&format!("it needs network namespaces and iproute2: {}", trial.stderr.trim()));
            return None;
        }
        let bridge = "ip link add name br0 up type bridge && echo ready && exec sleep infinity";
        let mut switch = sandbox.command("unshare --net").sh(bridge).start_resident();
        switch.wait_for_output("ready", 1);

        // This range is reserved for documentation.
        let addresses = (0..=nodes).map(|host| Ipv4Addr::new(192, 0, 2, 10 + host as u8)).collect();
        let mut network = Self { sandbox, holders: Vec::new(), addresses };
        for host in 0..=nodes {
            let unshare = sandbox.command("unshare --net --uts --ipc --mount");
            let mut holder = unshare.sh(SET_UP_HOST).arg(Self::name(host)).start_resident();
            holder.wait_for_output("ready", 1);
            let add_link = format!(
                "link add name port{host} up master br0 type veth peer name eth0 netns {}\n",
                holder.pid()
            );
            network.holders.push(holder);
            let at_switch = format!("nsenter --target {} --net ip -batch -", switch.pid());
            sandbox.command(&at_switch).input(add_link).succeed();
            let add_address = format!(
                "link set lo up\naddress add {}/24 dev eth0\nlink set eth0 up\n",
                network.address(host)
            );
            network.client(host).command("ip -batch -").input(add_address).succeed();
        }
        Some(network)
    }

    /// Checks that [`Self::cut`] works here. If not, it skips the test and returns `None`.
    pub fn can_cut(&self) -> Option<()> {
        let trial = self.client(0).command("nft --check --file -").input(CUT).finish();
        if trial.code != 0 {
            skip(&format!("it needs nftables: {}", trial.stderr.trim()));
        }
        (trial.code == 0).then_some(())
    }

    /// Drops all packets to and from the host.
    pub fn cut(&self, host: usize) {
        self.client(host).command("nft --file -").input(CUT).succeed();
    }

    /// Undoes [`Self::cut`].
    pub fn reconnect(&self, host: usize) {
        self.client(host).command("nft delete table inet cut").succeed();
    }

    pub fn hosts(&self) -> usize {
        self.holders.len()
    }

    pub fn name(host: usize) -> String {
        format!("host{host}")
    }

    pub fn address(&self, host: usize) -> Ipv4Addr {
        self.addresses[host]
    }

    /// Gives two hosts each other's number. They keep their addresses and processes.
    pub fn swap(&mut self, first: usize, second: usize) {
        self.holders.swap(first, second);
        self.addresses.swap(first, second);
    }

    /// Returns the words that run a command on a host.
    pub fn entry(&self, host: usize) -> String {
        format!("nsenter --target {} --net --uts --ipc --mount", self.holders[host].pid())
    }

    pub fn client(&self, host: usize) -> Client<'a> {
        self.sandbox.client().entering(self.entry(host).split(' ').map(str::to_owned).collect())
    }
}

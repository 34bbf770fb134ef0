//! Gathers what a node tells the coordinator about itself. Every `mpictl run` waits for this, so it
//! reads only a few small files and asks no name server.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

use mpictl_common::ids::NodeName;
use mpictl_proto::v1::{CpuUnit, InterfaceAddress, NodeFacts, UnitCount};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use nix::unistd::Uid;

use crate::cgroup::Membership;
use crate::{AgentError, Config};

/// The most addresses that a node states. The rest are never chosen for a job.
const MAX_ADDRESSES: usize = 64;

/// Returns the node's facts. It leaves out the addresses, which each link fills in, and `enforcement`,
/// `only_user` and `units`, which the agent adds when it joins.
pub fn gather(config: &Config) -> NodeFacts {
    NodeFacts {
        host: config.host.clone().unwrap_or_else(host),
        arch: std::env::consts::ARCH.to_owned(),
        cpu_model: cpu_model().unwrap_or_default(),
        cores: config.cores.unwrap_or_else(cores),
        memory_bytes: config.memory.map_or_else(memory_bytes, |size| size.0),
        gpus: config.gpus,
        attributes: config.attributes.clone().into_iter().collect(),
        allow_root: config.allow_root,
        capabilities: Some(mpictl_common::capability::own()),
        ..NodeFacts::default()
    }
}

/// Returns the name of an agent that was given none, which is the host's name.
pub fn default_name() -> Result<NodeName, AgentError> {
    host().parse().map_err(AgentError::HostName)
}

/// Returns the one user whose jobs an unprivileged agent can run, or `None` for a root agent. This
/// may block on a directory service.
pub fn only_user() -> Option<String> {
    let uid = Uid::effective();
    (!uid.is_root()).then(|| crate::shares::name_of(uid))
}

/// Counts the node's threads, cores, NUMA nodes and sockets, which mpiexec maps ranks by. The list is
/// empty where the kernel does not show them.
pub fn units() -> Vec<UnitCount> {
    let kinds = [CpuUnit::Thread, CpuUnit::Core, CpuUnit::Numa, CpuUnit::Socket];
    mpictl_common::topology::count_units(&kinds).unwrap_or_default()
}

/// Lists the addresses at which other hosts might reach this one. `first` leads the list, if it is one
/// of them.
pub fn interfaces(first: IpAddr) -> Vec<InterfaceAddress> {
    let ip = |socket: SockaddrStorage| {
        let v4 = socket.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        v4.or_else(|| socket.as_sockaddr_in6().map(|it| it.ip().into()))
    };
    let usable = |entry: nix::ifaddrs::InterfaceAddress| {
        let flags = entry.flags & (InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOOPBACK);
        let address = ip(entry.address?).filter(|_| flags == InterfaceFlags::IFF_UP)?;
        match (address, ip(entry.netmask?)?) {
            (IpAddr::V6(v6), _) if v6.is_unicast_link_local() => None,
            (_, IpAddr::V4(mask)) => Some((address, mask.to_bits().count_ones())),
            (_, IpAddr::V6(mask)) => Some((address, mask.to_bits().count_ones())),
        }
    };
    let mut all: Vec<_> =
        nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(usable).collect();
    all.sort_by_key(|(address, _)| *address != first.to_canonical());
    let stated = |(address, prefix_bits): (IpAddr, u32)| InterfaceAddress {
        address: address.to_string(),
        prefix_bits,
    };
    all.into_iter().take(MAX_ADDRESSES).map(stated).collect()
}

fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Counts the usable CPUs. The standard library takes the lesser of the affinity mask and the
/// cgroup's quota, under v1 or v2.
fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

/// Returns the first CPU's model name.
///
/// This does not use `procfs`, which reads all of `/proc/cpuinfo`. The kernel builds that file as
/// it is read, at more than 1 KiB for each CPU, and every launch would wait for it on a large
/// machine.
fn cpu_model() -> Option<String> {
    let lines = BufReader::with_capacity(512, File::open("/proc/cpuinfo").ok()?).lines();
    let model =
        |line: String| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().to_owned());
    lines.map_while(Result::ok).take_while(|line| !line.is_empty()).find_map(model)
}

/// Returns the installed memory, or the cgroup's limit if that is lower.
fn memory_bytes() -> u64 {
    let installed = nix::sys::sysinfo::sysinfo().map_or(0, |system| system.ram_total());
    Membership::own().memory_limit().map_or(installed, |limit| limit.min(installed))
}

#[cfg(test)]
mod tests {
    use mpictl_common::units::Size;

    use super::*;

    #[test]
    fn what_is_configured_replaces_what_is_found() {
        let found = gather(&Config::default());
        assert!(found.cores >= 1 && found.memory_bytes >= 1 << 20, "{found:?}");
        let config = Config { cores: Some(999), memory: Some(Size(5)), ..Config::default() };
        assert_eq!(gather(&config), NodeFacts { cores: 999, memory_bytes: 5, ..found });
    }
}

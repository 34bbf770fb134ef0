//! Steers MPI libraries to the network that the coordinator has found the job's nodes to share.
//!
//! Left alone, a library may pick one such as docker0, which has the same address on every node.
//! Only TCP is steered: RDMA adapters stay the library's choice.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use crate::environment::{Environment, path};

/// The variables that give MPICH this node's own address.
const ADDRESS: [&str; 2] = ["PMI_HOSTNAME", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME"];
const LIBFABRIC: [&str; 2] = ["FI_TCP_IFACE", "FI_SOCKETS_IFACE"];
const UCX: &str = "UCX_NET_DEVICES";
const OPEN_MPI: &str = "OMPI_MCA_btl_tcp_if_include";
const OPEN_MPI_EXCLUDE: &str = "OMPI_MCA_btl_tcp_if_exclude";
/// The variable that `mpiexec -iface` sets. Only MPICH's ch3 device reads it.
const USER_INTERFACE: &str = "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE";

/// This node's address and interface on the job's network.
pub struct Network {
    address: IpAddr,
    /// The interface's name. It is `None` if the node has no other that a library could choose.
    interface: Option<String>,
}

impl Network {
    /// Finds the network on which this node has `address`. Returns `None` for loopback, which says
    /// nothing about the way to other hosts.
    pub fn with_address(address: IpAddr) -> Option<Self> {
        let address = address.to_canonical();
        (!address.is_loopback())
            .then(|| Self { address, interface: interface_among_several(address) })
    }

    fn add_to(&self, env: &mut Environment) {
        // MPICH's TCP code supports only IPv4.
        if self.address.is_ipv4() {
            for name in ADDRESS {
                env.set(name, self.address.to_string());
            }
        }
        if let Some(interface) = &self.interface {
            set_interface(interface, env);
        }
    }
}

/// Steers every library to the interface that the user chose, or else to `network`.
pub fn steer(network: Option<&Network>, env: &mut Environment) {
    let mut settings = ADDRESS.iter().chain(&LIBFABRIC).chain(&[UCX, OPEN_MPI, OPEN_MPI_EXCLUDE]);
    if settings.any(|name| env.get(name).is_some()) {
        return;
    }
    let chosen = env.get(USER_INTERFACE).map(|name| String::from_utf8_lossy(name).into_owned());
    if let Some(chosen) = chosen {
        // No address is set here, because ch3 refuses to be given both an interface and an address.
        if if_nametoindex(chosen.as_str()).is_ok() {
            set_interface(&chosen, env);
        }
    } else if let Some(network) = network {
        network.add_to(env);
    }
}

/// Tells Open MPI to use loopback. By default it does not, so it could not join two agents on a host
/// that has no other network.
pub fn allow_loopback(env: &mut Environment) {
    if env.get(OPEN_MPI_EXCLUDE).is_none()
        && !open_mpi_files(env).any(|file| chooses_interfaces(&file))
    {
        env.set_default(OPEN_MPI, "lo");
    }
}

/// Tells whether this host has no address on any interface but loopback.
pub fn is_offline() -> bool {
    getifaddrs().is_ok_and(|mut all| {
        !all.any(|it| {
            is_up_and_not_loopback(&it) && it.address.is_some_and(|it| it.as_link_addr().is_none())
        })
    })
}

fn is_up_and_not_loopback(entry: &InterfaceAddress) -> bool {
    entry.flags & (InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOOPBACK) == InterfaceFlags::IFF_UP
}

/// Puts the interface's name in each library's variable.
fn set_interface(interface: &str, env: &mut Environment) {
    for name in LIBFABRIC {
        env.set(name, interface);
    }
    if suits_ucx(interface) {
        env.set(UCX, interface);
    }
    if !open_mpi_files(env).any(|file| chooses_interfaces(&file)) {
        env.set(OPEN_MPI, interface);
    }
}

/// Returns an interface's IP address and name.
fn addressed(entry: InterfaceAddress) -> Option<(IpAddr, String)> {
    let socket = entry.address?;
    let v4 = socket.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
    let ip = v4.or_else(|| socket.as_sockaddr_in6().map(|it| it.ip().into()))?;
    // A second address of an interface may be labelled eth0:1.
    Some((ip, entry.interface_name.split(':').next()?.to_owned()))
}

/// Returns the interface that has `address`.
pub fn interface_with(address: IpAddr) -> Option<String> {
    getifaddrs().ok()?.filter_map(addressed).find(|(ip, _)| *ip == address).map(|(_, name)| name)
}

/// Returns the interface that has `address`, but only if another interface is up and has an address too.
fn interface_among_several(address: IpAddr) -> Option<String> {
    let all: Vec<_> =
        getifaddrs().ok()?.filter(is_up_and_not_loopback).filter_map(addressed).collect();
    let (_, name) = all.iter().find(|(ip, _)| *ip == address)?;
    all.iter().any(|(_, other)| other != name).then(|| name.clone())
}

/// Tells whether UCX can be restricted to this interface. UCX has one list for devices of all kinds,
/// so that would hide RDMA adapters. It also ignores bridges.
fn suits_ucx(interface: &str) -> bool {
    let has_rdma = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some());
    !has_rdma && !Path::new("/sys/class/net").join(interface).join("bridge").exists()
}

/// Lists Open MPI's configuration files: the user's, Debian's, and those of the installations in `PATH`.
fn open_mpi_files(env: &Environment) -> impl Iterator<Item = PathBuf> {
    let own = env.get("HOME").and_then(path).map(|home| home.join(".openmpi/mca-params.conf"));
    let programs = env.search_path().split(|byte| *byte == b':').filter_map(path);
    let dirs = programs.map(|bin| bin.join("../etc")).chain(["/etc/openmpi".into()]);
    own.into_iter().chain(dirs.map(|dir| dir.join("openmpi-mca-params.conf")))
}

/// Tells whether a configuration file of Open MPI chooses TCP interfaces. We must then not choose too,
/// because Open MPI gives up TCP if it is told both what to include and what to exclude.
fn chooses_interfaces(file: &Path) -> bool {
    const MAX_BYTES: u64 = 1 << 20;
    let plain = fs::metadata(file).is_ok_and(|it| it.is_file() && it.len() <= MAX_BYTES);
    let chooses = |line: &[u8]| line.trim_ascii_start().starts_with(b"btl_tcp_if_");
    plain && fs::read(file).is_ok_and(|text| text.split(|byte| *byte == b'\n').any(chooses))
}

//! The network on which this node reached the coordinator, and so very likely reaches its peers.
//! Left alone, a library may pick one such as docker0, which has the same address on every node.
//! Only TCP is steered: RDMA adapters stay the library's choice.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use crate::environment::{Environment, path};

const ADDRESS: [&str; 2] = ["PMI_HOSTNAME", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME"];
const LIBFABRIC: [&str; 2] = ["FI_TCP_IFACE", "FI_SOCKETS_IFACE"];
const UCX: &str = "UCX_NET_DEVICES";
const OPEN_MPI: &str = "OMPI_MCA_btl_tcp_if_include";
const OPEN_MPI_EXCLUDE: &str = "OMPI_MCA_btl_tcp_if_exclude";
/// What `mpiexec -iface` sets. Only MPICH's ch3 device reads it.
const CHOSEN: &str = "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE";

pub struct Network {
    address: IpAddr,
    /// Absent if there is no other to mistake it for.
    interface: Option<String>,
}

impl Network {
    /// `None` for loopback, which says nothing about the way to other hosts.
    pub fn around(address: IpAddr) -> Option<Self> {
        let address = address.to_canonical();
        (!address.is_loopback()).then(|| Self { address, interface: among_several(address) })
    }

    fn add_to(&self, env: &mut Environment) {
        // MPICH's TCP code knows no other kind.
        if self.address.is_ipv4() {
            ADDRESS.iter().for_each(|name| env.set(name, self.address.to_string()));
        }
        self.interface.iter().for_each(|interface| name_interface(interface, env));
    }
}

/// Steers every library to the interface that the user chose, or else to `network`.
pub fn steer(network: Option<&Network>, env: &mut Environment) {
    let mut settings = ADDRESS.iter().chain(&LIBFABRIC).chain(&[UCX, OPEN_MPI, OPEN_MPI_EXCLUDE]);
    if settings.any(|name| env.get(name).is_some()) {
        return;
    }
    match env.get(CHOSEN).map(|name| String::from_utf8_lossy(name).into_owned()) {
        // ch3 refuses to be given an address as well.
        Some(chosen) if if_nametoindex(chosen.as_str()).is_ok() => name_interface(&chosen, env),
        Some(_) => {}
        None => network.iter().for_each(|network| network.add_to(env)),
    }
}

/// Open MPI shuns loopback, and so cannot join two agents on a host that has nothing else.
pub fn allow_loopback(env: &mut Environment) {
    if env.get(OPEN_MPI_EXCLUDE).is_none()
        && !open_mpi_files(env).any(|file| chooses_interfaces(&file))
    {
        env.set_default(OPEN_MPI, "lo");
    }
}

pub fn is_offline() -> bool {
    getifaddrs().is_ok_and(|mut all| {
        !all.any(|it| leads_out(&it) && it.address.is_some_and(|it| it.as_link_addr().is_none()))
    })
}

fn leads_out(entry: &InterfaceAddress) -> bool {
    entry.flags & (InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOOPBACK) == InterfaceFlags::IFF_UP
}

fn name_interface(interface: &str, env: &mut Environment) {
    LIBFABRIC.iter().for_each(|name| env.set(name, interface));
    if suits_ucx(interface) {
        env.set(UCX, interface);
    }
    if !open_mpi_files(env).any(|file| chooses_interfaces(&file)) {
        env.set(OPEN_MPI, interface);
    }
}

/// The interface that has `address`, if another is up and has one too.
fn among_several(address: IpAddr) -> Option<String> {
    let addressed = |entry: InterfaceAddress| {
        let socket = entry.address?;
        let v4 = socket.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        let ip = v4.or_else(|| socket.as_sockaddr_in6().map(|it| it.ip().into()))?;
        // A second address of an interface may be labelled eth0:1.
        Some((ip, entry.interface_name.split(':').next()?.to_owned()))
    };
    let all: Vec<_> = getifaddrs().ok()?.filter(leads_out).filter_map(addressed).collect();
    let (_, name) = all.iter().find(|(ip, _)| *ip == address)?;
    all.iter().any(|(_, other)| other != name).then(|| name.clone())
}

/// UCX has one list for devices of all kinds, and passes over bridges.
fn suits_ucx(interface: &str) -> bool {
    let has_rdma = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some());
    !has_rdma && !Path::new("/sys/class/net").join(interface).join("bridge").exists()
}

/// The user's, Debian's, and those of the installations in `PATH`.
fn open_mpi_files(env: &Environment) -> impl Iterator<Item = PathBuf> {
    let own = env.get("HOME").and_then(path).map(|home| home.join(".openmpi/mca-params.conf"));
    let programs = env.search_path().split(|byte| *byte == b':').filter_map(path);
    let dirs = programs.map(|bin| bin.join("../etc")).chain(["/etc/openmpi".into()]);
    own.into_iter().chain(dirs.map(|dir| dir.join("openmpi-mca-params.conf")))
}

/// Open MPI gives up TCP if it is told both what to include and what to exclude.
fn chooses_interfaces(file: &Path) -> bool {
    const MAX_BYTES: u64 = 1 << 20;
    let plain = fs::metadata(file).is_ok_and(|it| it.is_file() && it.len() <= MAX_BYTES);
    let chooses = |line: &[u8]| line.trim_ascii_start().starts_with(b"btl_tcp_if_");
    plain && fs::read(file).is_ok_and(|text| text.split(|byte| *byte == b'\n').any(chooses))
}

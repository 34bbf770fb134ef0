//! Works out the address that peers are told to dial when `--advertise` is not given.

use std::net::{IpAddr, SocketAddr};

use mpictl_common::trust::Address;

/// How many of this host's numeric addresses are advertised, besides its name.
const MAX_ADVERTISED: usize = 4;

/// Lists the ways to reach a port that is bound to `bound`. Numeric addresses come before the
/// host's name, since nodes often cannot resolve it.
pub fn own_address(bound: SocketAddr) -> Result<Address, String> {
    let with_port = |ip| SocketAddr::new(ip, bound.port()).to_string();
    let mut hosts = vec![with_port(bound.ip())];
    if bound.ip().is_unspecified() {
        let interfaces = nix::ifaddrs::getifaddrs().map_err(|error| error.to_string())?;
        let ips = interfaces.filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
            let v6 = address
                .as_sockaddr_in6()
                .map(|v6| v6.ip())
                .filter(|ip| bound.is_ipv6() && !ip.is_unicast_link_local());
            v4.or(v6.map(IpAddr::V6)).filter(|ip| !ip.is_loopback())
        });
        hosts = ips.take(MAX_ADVERTISED).map(with_port).collect();
        hosts.push(
            nix::unistd::gethostname()
                .map_err(|error| error.to_string())?
                .to_string_lossy()
                .into_owned(),
        );
        // On another host, loopback might lead to some other cluster's coordinator.
        if hosts.len() == 1 {
            hosts.insert(0, with_port(std::net::Ipv4Addr::LOCALHOST.into()));
        }
    }
    Address::with_default_port(&hosts.join(","), bound.port()).map_err(|error| error.to_string())
}

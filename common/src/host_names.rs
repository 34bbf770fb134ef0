//! The one rule that says which node a name means, wherever a user can name a host.
//!
//! A name means the node of that name. If there is none, it means the nodes whose host has that
//! name or address. Letter case does not matter, and either name may leave out the domain. A
//! loopback name such as `localhost` means the machine on which it was written, so it must be
//! replaced before it travels. No name is looked up in DNS.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;

/// What a node can be called.
pub struct NodeNames<'a> {
    pub name: &'a str,
    pub host: &'a str,
    pub address: &'a str,
}

/// Returns the positions of the nodes that `written` means.
pub fn meant_by<'a>(
    written: &str,
    nodes: impl Iterator<Item = NodeNames<'a>> + Clone,
) -> Vec<usize> {
    let matching = |test: &dyn Fn(NodeNames<'a>) -> bool| -> Vec<usize> {
        nodes.clone().enumerate().filter_map(|(index, node)| test(node).then_some(index)).collect()
    };
    let by_name = matching(&|node| node.name.eq_ignore_ascii_case(written));
    if !by_name.is_empty() {
        return by_name;
    }
    matching(&|node| [node.name, node.host, node.address].iter().any(|it| same_host(it, written)))
}

/// Returns whether two names or addresses mean the same host.
pub fn same_host(a: &str, b: &str) -> bool {
    let shortens = |short: &str, long: &str| {
        long.split_once('.').is_some_and(|(first, _)| first.eq_ignore_ascii_case(short))
    };
    match (a.parse::<IpAddr>(), b.parse::<IpAddr>()) {
        (Ok(a), Ok(b)) => a.to_canonical() == b.to_canonical(),
        (Err(_), Err(_)) => a.eq_ignore_ascii_case(b) || shortens(a, b) || shortens(b, a),
        _ => false,
    }
}

/// Returns whether a name means whichever machine it is used on.
pub fn is_loopback(host: &str) -> bool {
    same_host(host, "localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Returns this machine's host name.
pub fn own_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns whether `host` is a name or an address of this machine.
pub fn is_this_machine(host: &str) -> bool {
    is_loopback(host) || same_host(host, &own_name()) || host.parse().is_ok_and(is_own_address)
}

fn is_own_address(wanted: IpAddr) -> bool {
    getifaddrs().into_iter().flatten().filter_map(|interface| interface.address).any(|own| {
        own.as_sockaddr_in().is_some_and(|own| own.ip() == wanted)
            || own.as_sockaddr_in6().is_some_and(|own| own.ip() == wanted)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_name_wins_over_a_hosts_name_or_address() {
        let nodes = [
            ("gpu", "n1.example.org", "10.0.0.1"),
            ("n1", "n1.example.org", "10.0.0.1"),
            ("far", "n2", "fd00::2"),
        ];
        for (written, meant) in [
            ("N1", &[1][..]),
            ("n1.EXAMPLE.org", &[0, 1]),
            ("10.0.0.1", &[0, 1]),
            ("n2.example.org", &[2]),
            ("far.example.org", &[2]),
            ("fd00:0::2", &[2]),
            ("10", &[]),
            ("n", &[]),
            ("localhost", &[]),
        ] {
            let names =
                nodes.iter().map(|&(name, host, address)| NodeNames { name, host, address });
            assert_eq!(meant_by(written, names), meant, "{written}");
        }
    }

    #[test]
    fn this_machine_has_many_names() {
        for name in ["LocalHost", "localhost.localdomain", "127.0.1.1", "::1", &own_name()] {
            assert!(is_this_machine(name), "{name}");
        }
        assert!(!is_this_machine("localhost2") && !is_this_machine("127"));
    }
}

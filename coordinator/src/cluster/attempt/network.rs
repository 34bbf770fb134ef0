//! Chooses the network on which an attempt's nodes reach each other. It sends no packet, and goes by the
//! nodes' addresses and by how each reached the coordinator.
//!
//! A node on another host has shown that its way to the coordinator works. A node *beside* the
//! coordinator has shown nothing, since a host reaches all of its own addresses.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use mpictl_proto::v1 as pb;

use super::Attempt;
use crate::cluster::nodes::{Node, Nodes};

/// The most addresses of one node that are looked at.
const MAX_ADDRESSES: usize = 64;

impl Attempt {
    /// Chooses the network for the attempt's present nodes. Once the leader has an address, its subnet is
    /// kept for as long as all nodes are on it.
    pub(super) fn choose_network(&self, nodes: &Nodes) -> Network {
        let own = self.nodes().filter_map(|name| nodes.get(name)).map(Node::facts);
        let mut hosts: Vec<Host> = own.map(Host::of).collect();
        // Ranks beside the coordinator may yet spawn ranks elsewhere, so another node stands in for those.
        if hosts.iter().all(|host| host.is_beside_coordinator) {
            let others = nodes.iter().filter(|node| !node.is_lost());
            hosts.extend(
                others.map(|node| Host::of(node.facts())).find(|it| !it.is_beside_coordinator),
            );
        }
        Network::among(hosts, self.leader.as_ref().and_then(|leader| parse(&leader.address)))
    }
}

/// An address, with the subnet that it is on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Interface {
    address: IpAddr,
    prefix_bits: u32,
}

impl Interface {
    fn subnet_holds(self, other: IpAddr) -> bool {
        let same_bits = match (self.address, other) {
            (IpAddr::V4(one), IpAddr::V4(other)) => {
                (one.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(one), IpAddr::V6(other)) => {
                (one.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        same_bits >= self.prefix_bits
    }
}

/// What a node has said of its host's networks.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Host {
    /// In order of address.
    interfaces: Vec<Interface>,
    /// Its end of the link to the coordinator, unless that is loopback.
    link: Option<IpAddr>,
    /// The other end.
    coordinator: Option<IpAddr>,
    is_beside_coordinator: bool,
}

impl Host {
    fn of(facts: &pb::NodeFacts) -> Self {
        let (link, coordinator) = (parse(&facts.address), parse(&facts.coordinator_address));
        let stated = facts.interfaces.iter().take(MAX_ADDRESSES).filter_map(|it| {
            Some(Interface { address: parse(&it.address)?, prefix_bits: it.prefix_bits })
        });
        let mut interfaces: Vec<_> = stated.collect();
        let has = |address| interfaces.iter().any(|it| it.address == address);
        let is_beside_coordinator =
            link.is_none() || link == coordinator || coordinator.is_some_and(has);
        // An older agent states only this address.
        if let Some(address) = link.filter(|link| !has(*link)) {
            interfaces
                .push(Interface { address, prefix_bits: if address.is_ipv4() { 32 } else { 128 } });
        }
        interfaces.sort();
        Self { interfaces, link, coordinator, is_beside_coordinator }
    }

    /// Returns the address from which it has reached another host.
    fn proven(&self) -> Option<IpAddr> {
        self.link.filter(|_| !self.is_beside_coordinator)
    }

    /// Lists its interfaces, less those with an address that other hosts have too, such as docker0.
    fn usable<'a>(&'a self, repeated: &'a HashSet<IpAddr>) -> impl Iterator<Item = Interface> + 'a {
        let is_usable =
            |it: &Interface| !repeated.contains(&it.address) || self.proven() == Some(it.address);
        self.interfaces.iter().copied().filter(is_usable)
    }

    /// Returns its address on the subnet of `other`.
    fn address_near(&self, other: Interface, repeated: &HashSet<IpAddr>) -> Option<IpAddr> {
        let all = self.usable(repeated).map(|it| it.address);
        self.proven().into_iter().chain(all).find(|address| other.subnet_holds(*address))
    }
}

/// The way between the nodes of one attempt.
pub struct Network {
    kind: Kind,
    /// The addresses that several hosts have.
    repeated: HashSet<IpAddr>,
}

enum Kind {
    /// All nodes are on the coordinator's host.
    OneHost,
    /// Every node has an address on this interface's subnet.
    Subnet(Interface),
    /// The nodes on other hosts all reach the coordinator at one address, so routers join their subnets.
    /// An older agent does not say which address that is.
    Routed(Option<IpAddr>),
    Unknown,
}

impl Network {
    fn among(mut hosts: Vec<Host>, leader: Option<IpAddr>) -> Self {
        hosts.sort();
        // Agents on one host state the same interfaces.
        let mut owners = HashMap::<IpAddr, usize>::new();
        for same in hosts.chunk_by(|one, other| one.interfaces == other.interfaces) {
            for interface in &same[0].interfaces {
                *owners.entry(interface.address).or_default() += 1;
            }
        }
        let repeated = owners.into_iter().filter(|(_, hosts)| *hosts > 1).map(|it| it.0).collect();

        let proven: Vec<IpAddr> = hosts.iter().filter_map(Host::proven).collect();
        let remote = hosts.iter().filter(|host| !host.is_beside_coordinator);
        let entrances: BTreeSet<IpAddr> = remote.filter_map(|host| host.coordinator).collect();
        let evidence = |subnet: &Interface| {
            let links = proven.iter().filter(|link| subnet.subnet_holds(**link)).count();
            (leader.is_some_and(|leader| subnet.subnet_holds(leader)), links)
        };
        // A subnet that all hosts share is among those of any one. This takes one that has stated its own.
        let widest = hosts.iter().max_by_key(|host| host.interfaces.len());
        let mut shared: Vec<_> = widest.iter().flat_map(|host| host.usable(&repeated)).collect();
        shared.retain(|it| hosts.iter().all(|host| host.address_near(*it, &repeated).is_some()));
        // Of equals, the last is taken, and that should be IPv4.
        let kind = match shared.into_iter().rev().max_by_key(evidence) {
            _ if proven.is_empty() => Kind::OneHost,
            Some(subnet) if evidence(&subnet) != (false, 0) => Kind::Subnet(subnet),
            _ if entrances.len() <= 1 => Kind::Routed(entrances.first().copied()),
            Some(subnet) => Kind::Subnet(subnet),
            None => Kind::Unknown,
        };
        Self { kind, repeated }
    }

    /// Returns a node's address on the network, or `None` if its libraries are better left to choose.
    pub fn address_of(&self, facts: &pb::NodeFacts) -> Option<IpAddr> {
        let host = Host::of(facts);
        let chosen = match self.kind {
            Kind::OneHost => return host.link,
            Kind::Subnet(subnet) => host.address_near(subnet, &self.repeated),
            Kind::Routed(entrance) => {
                let is_own =
                    |address: &IpAddr| host.interfaces.iter().any(|it| it.address == *address);
                host.proven().or(entrance.filter(is_own))
            }
            Kind::Unknown => None,
        };
        // A node that has no other way out cannot be led astray.
        chosen.or_else(|| {
            let link = host.link?;
            let usable = host.usable(&self.repeated).map(|it| it.address);
            usable.filter(|address| address.is_ipv4() == link.is_ipv4()).eq([link]).then_some(link)
        })
    }
}

/// Parses an address. Returns `None` for loopback, which says nothing about the way to other hosts.
fn parse(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|address: IpAddr| address.to_canonical()).filter(|it| !it.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes the two ends of the node's link, and then its interfaces.
    fn node(words: &str) -> pb::NodeFacts {
        let mut words = words.split(' ').map(str::to_owned);
        let (address, coordinator_address) = (words.next().unwrap(), words.next().unwrap());
        let interface = |word: String| {
            let (address, bits) = word.split_once('/').unwrap();
            pb::InterfaceAddress { address: address.into(), prefix_bits: bits.parse().unwrap() }
        };
        let interfaces = words.map(interface).collect();
        pb::NodeFacts { address, coordinator_address, interfaces, ..Default::default() }
    }

    fn chosen_with(leader: &str, nodes: &[&str]) -> String {
        let nodes: Vec<_> = nodes.iter().map(|words| node(words)).collect();
        let network = Network::among(nodes.iter().map(Host::of).collect(), parse(leader));
        let shown = |node| network.address_of(node).map_or("-".into(), |it| it.to_string());
        nodes.iter().map(shown).collect::<Vec<_>>().join(" ")
    }

    fn chosen(nodes: &[&str]) -> String {
        chosen_with("", nodes)
    }

    #[test]
    fn a_subnet_that_all_nodes_share_wins_over_the_ways_that_some_took() {
        let remote = "10.2.0.3 10.2.0.1 10.2.0.3/24 172.17.0.1/16";
        for link in ["10.1.0.1", "172.17.0.1", "127.0.0.1"] {
            let head = format!("{link} {link} 10.1.0.1/24 172.17.0.1/16 10.2.0.1/24");
            assert_eq!(chosen(&[&head, remote]), "10.2.0.1 10.2.0.3");
            assert_eq!(chosen(&[&head, &head, "10.2.0.3 10.2.0.1"]), "10.2.0.1 10.2.0.1 10.2.0.3");
        }
        let both = "10.1.0.2 10.1.0.1 10.1.0.2/24 10.2.0.2/24";
        assert_eq!(chosen(&[both, remote]), "10.2.0.2 10.2.0.3");
        let v6 = ["fd01::2 fd01::1 fd01::2/64 fd02::2/64", "fd02::3 fd02::1 fd02::3/64"];
        assert_eq!(chosen(&v6), "fd02::2 fd02::3");
    }

    #[test]
    fn of_several_shared_subnets_the_leaders_is_kept_and_else_the_most_used() {
        let node = |own: u8, net: u8| {
            format!("10.{net}.0.{own} 10.{net}.0.1 10.1.0.{own}/24 10.2.0.{own}/24")
        };
        let nodes = [node(2, 1), node(3, 2), node(4, 2)];
        let nodes = nodes.each_ref().map(String::as_str);
        assert_eq!(chosen(&nodes), "10.2.0.2 10.2.0.3 10.2.0.4");
        assert_eq!(chosen_with("10.1.0.2", &nodes), "10.1.0.2 10.1.0.3 10.1.0.4");
    }

    #[test]
    fn routed_nodes_keep_their_own_addresses() {
        // Pods dial a service, whose address is on no interface.
        let pods = ["10.244.1.5 10.96.0.9 10.244.1.5/24", "10.244.2.7 10.96.0.9 10.244.2.7/24"];
        assert_eq!(chosen(&pods), "10.244.1.5 10.244.2.7");
        assert_eq!(
            chosen(&["10.244.0.2 10.244.0.2 10.244.0.2/24", pods[0]]),
            "10.244.0.2 10.244.1.5"
        );
        let head = "10.9.0.1 10.9.0.1 10.9.0.1/24 10.1.0.1/24";
        let racked = "10.2.0.2 10.1.0.1 10.2.0.2/24 10.8.0.2/24";
        assert_eq!(chosen(&[head, racked]), "10.1.0.1 10.2.0.2");
    }

    #[test]
    fn without_a_known_way_only_nodes_that_have_no_choice_get_an_address() {
        let lone = "10.1.0.2 10.1.0.1 10.1.0.2/24 172.17.0.1/16";
        let other = "10.2.0.3 10.2.0.1 10.2.0.3/24 10.3.0.3/24 172.17.0.1/16";
        assert_eq!(chosen(&[lone, other]), "10.1.0.2 -");
        let joined = "10.1.0.2 10.1.0.1 10.1.0.2/24 10.3.0.2/24";
        assert_eq!(chosen(&[joined, other]), "10.3.0.2 10.3.0.3");
        assert_eq!(chosen(&["127.0.0.1 127.0.0.1 10.1.0.1/24", " "]), "- -");
    }
}

//! Chooses the address and the port at which an attempt's ranks can meet rank 0.

use std::net::{IpAddr, Ipv4Addr};

use mpictl_common::plan;
use mpictl_proto::v1::{self as pb, to_node::Message};

use super::Attempt;
use crate::cluster::Effect;
use crate::cluster::nodes::{Node, Nodes, PortOffer};

impl Attempt {
    /// Chooses the leader's address and port, unless that is done or its node has run out of ports. No
    /// share is assigned until then.
    pub fn choose_leader(&mut self, nodes: &mut Nodes, effects: &mut Vec<Effect>) {
        if self.leader.is_some() {
            return;
        }
        let shares = self.worlds.first().map(|world| plan::shares(&world.plan)).unwrap_or_default();
        let Some(first) = shares.first().and_then(|number| self.share(*number)) else { return };
        // An agent that has all ranks finds a port itself.
        let offer = (shares.len() > 1).then(|| nodes.take_free_port(&first.node));
        let port = match offer {
            Some(PortOffer::Later) => return,
            Some(PortOffer::Never) | None => 0,
            Some(PortOffer::Taken(port)) => {
                let wanted = Message::PortWanted(pb::PortWanted {});
                effects.push(Effect::Send(first.node.clone(), wanted.into()));
                port
            }
        };
        let all = self.nodes().filter_map(|name| nodes.get(name)).map(Node::facts);
        let network = self.choose_network(nodes);
        let address = nodes.get(&first.node).map(Node::facts).map(|facts| {
            network.address_of(facts).map_or_else(|| address_of(facts, all), |ip| ip.to_string())
        });
        self.leader = Some(pb::Leader { address: address.unwrap_or_default(), port });
    }
}

/// Guesses the address at which `all` nodes reach a `leader` that is not known to be on their network.
fn address_of<'a>(
    leader: &pb::NodeFacts,
    mut all: impl Iterator<Item = &'a pb::NodeFacts>,
) -> String {
    let is_beside_coordinator =
        |node: &pb::NodeFacts| node.address.parse().ok().is_none_or(|ip: IpAddr| ip.is_loopback());
    if !is_beside_coordinator(leader) {
        return leader.address.clone();
    }
    // A node on another host finds the leader where it finds the coordinator.
    match all.find(|node| !is_beside_coordinator(node)) {
        Some(remote) if !remote.coordinator_address.is_empty() => {
            remote.coordinator_address.clone()
        }
        Some(_) => leader.host.clone(),
        None => Ipv4Addr::LOCALHOST.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_given_only_to_nodes_that_all_share_the_coordinators_host() {
        let node = |address: &str, coordinator: &str| pb::NodeFacts {
            host: "head".into(),
            address: address.into(),
            coordinator_address: coordinator.into(),
            ..Default::default()
        };
        let (beside, remote) = (node("127.0.0.1", "127.0.0.1"), node("10.0.0.2", "10.0.0.1"));
        let address = |all: &[&pb::NodeFacts]| address_of(all[0], all.iter().copied());
        assert_eq!(address(&[&remote, &beside]), "10.0.0.2");
        assert_eq!(address(&[&beside, &remote]), "10.0.0.1");
        assert_eq!(address(&[&beside, &node("10.0.0.2", "")]), "head");
        assert_eq!(address(&[&node("", ""), &beside]), "127.0.0.1");
    }
}

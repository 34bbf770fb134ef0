//! Keeps the TCP ports that agents offer in advance, so that an attempt's nodes can all be told rank 0's
//! port without first asking its node.

use std::collections::VecDeque;

use mpictl_common::ids::NodeName;

use super::Nodes;

/// The most ports that are kept for one node. Further offers are dropped.
const MAX_FREE_PORTS: usize = 64;

/// The ports that a node has offered on its present link, oldest first. It is `None` for an agent that
/// offers none.
pub type FreePorts = Option<VecDeque<u32>>;

/// What came of asking for one of a node's ports.
pub enum PortOffer {
    /// The port is the caller's. The node must be asked for another.
    Taken(u32),
    /// The node will offer one soon, or else be lost.
    Later,
    /// The node's agent offers no ports.
    Never,
}

/// Takes in the ports of a Hello.
pub fn offered(ports: &[u32]) -> FreePorts {
    (!ports.is_empty()).then(|| ports.iter().copied().take(MAX_FREE_PORTS).collect())
}

impl Nodes {
    /// Takes the oldest port that a node has offered.
    pub fn take_free_port(&mut self, name: &NodeName) -> PortOffer {
        let node = self.by_name.get_mut(name).filter(|node| node.is_linked());
        match node.map(|node| &mut node.free_ports) {
            None => PortOffer::Later,
            Some(None) => PortOffer::Never,
            Some(Some(ports)) => ports.pop_front().map_or(PortOffer::Later, PortOffer::Taken),
        }
    }

    /// Adds a port that a node has offered. Returns whether the node had run out of them.
    pub fn add_free_port(&mut self, name: &NodeName, port: u32) -> bool {
        let ports = self.by_name.get_mut(name).and_then(|node| node.free_ports.as_mut());
        let Some(ports) = ports.filter(|ports| ports.len() < MAX_FREE_PORTS) else { return false };
        ports.push_back(port);
        ports.len() == 1
    }
}

//! The control link of each connected node. A node has at most one, and a new link replaces the old.

use std::collections::HashMap;

use mpictl_common::ids::NodeName;
use mpictl_proto::v1 as pb;
use tokio::sync::{mpsc, oneshot, watch};

/// Tells a node's current link from the ones that it replaced, whose messages may still be queued.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkId(u64);

/// The engine's end of one `Control.Link` call. Dropping it ends the call in both directions.
pub struct NodeLink {
    /// Carries messages to the node.
    pub outbox: mpsc::Sender<pb::ToNode>,
    /// Stops the task that reads from the node when it is dropped.
    pub _keep_open: oneshot::Sender<()>,
}

/// The node has fallen so far behind that its link can take no more messages, or its call has ended.
pub struct CannotSend;

#[derive(Default)]
pub struct NodeLinks {
    links: HashMap<NodeName, (LinkId, NodeLink)>,
    count: watch::Sender<usize>,
    last_id: u64,
}

impl NodeLinks {
    /// Makes this the node's current link, and closes the one before it.
    pub fn insert(&mut self, node: NodeName, link: NodeLink) -> LinkId {
        self.last_id += 1;
        let id = LinkId(self.last_id);
        self.links.insert(node, (id, link));
        self.count.send_replace(self.links.len());
        id
    }

    /// Closes the node's link. Returns false if it had none.
    pub fn remove(&mut self, node: &NodeName) -> bool {
        let removed = self.links.remove(node).is_some();
        if removed {
            self.count.send_replace(self.links.len());
        }
        removed
    }

    pub fn is_current(&self, node: &NodeName, id: LinkId) -> bool {
        self.links.get(node).is_some_and(|(current, _)| *current == id)
    }

    /// Queues a message without waiting. A message for a node with no link is dropped, because the
    /// cluster repeats on the next link whatever still holds.
    pub fn send(&self, node: &NodeName, message: pb::to_node::Message) -> Result<(), CannotSend> {
        let Some((_, link)) = self.links.get(node) else { return Ok(()) };
        link.outbox.try_send(pb::ToNode { message: Some(message) }).map_err(|_| CannotSend)
    }

    /// Follows the number of nodes that have a link.
    pub fn watch_count(&self) -> watch::Receiver<usize> {
        self.count.subscribe()
    }
}

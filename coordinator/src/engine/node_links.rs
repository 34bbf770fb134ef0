//! The control link of each connected node. A node has at most one, and a new link replaces the old.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use mpictl_common::ids::NodeName;
use mpictl_common::lanes::{CannotSend, Outbox};
use mpictl_common::task;
use mpictl_proto::v1 as pb;
use tokio::sync::{oneshot, watch};

use crate::cluster::LargeResult;

/// Tells a node's current link from the ones that it replaced, whose messages may still be queued.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkId(u64);

/// The engine's end of one `Control.Link` call. Dropping it ends the call in both directions.
pub struct NodeLink {
    /// Carries messages to the node.
    pub outbox: Outbox<pb::ToNode>,
    /// Stops the task that reads from the node when it is dropped.
    pub _keep_open: oneshot::Sender<()>,
}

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
        link.outbox.send(to_node(message))
    }

    /// Queues a large result for its nodes, and returns those whose link cannot take it. Another
    /// thread joins and compresses it, and each link cuts it into chunks as it has room.
    pub fn send_large_result(&self, mut result: LargeResult) -> Vec<NodeName> {
        let (mut nodes, data) = (std::mem::take(&mut result.nodes), result.data.clone());
        let packing = task::blocking_or_inline(move || data.pack());
        let packed = packing.map(|packed| packed.unwrap_or_else(|bug| task::fatal(bug))).shared();
        let result = Arc::new(result);
        nodes.retain(|node| {
            let Some((_, link)) = self.links.get(node) else { return false };
            let result = Arc::clone(&result);
            let messages = packed.clone().map(move |packed| stream::iter(result.messages(packed)));
            link.outbox.send_lazily(messages.flatten_stream().map(to_node).boxed()).is_err()
        });
        nodes
    }

    /// Follows the number of nodes that have a link.
    pub fn watch_count(&self) -> watch::Receiver<usize> {
        self.count.subscribe()
    }
}

fn to_node(message: pb::to_node::Message) -> pb::ToNode {
    pb::ToNode { message: Some(message), number: 0 }
}

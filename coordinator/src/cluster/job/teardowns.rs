//! Tracks the shares of a job's past attempts that nodes have yet to tear down. The protocol calls a
//! teardown a `Release`.

use std::collections::BTreeSet;

use mpictl_common::ids::NodeName;

/// Each share is named by its node and its attempt's number.
#[derive(Default)]
pub struct Teardowns {
    unordered: Vec<(NodeName, u32)>,
    unconfirmed: BTreeSet<(NodeName, u32)>,
}

impl Teardowns {
    pub fn add(&mut self, node: &NodeName, attempt: u32) {
        self.add_unawaited(node, attempt);
        self.unconfirmed.insert((node.clone(), attempt));
    }

    /// Adds a share whose node is sent the order, and is not waited for.
    pub fn add_unawaited(&mut self, node: &NodeName, attempt: u32) {
        self.unordered.push((node.clone(), attempt));
    }

    /// Takes the shares whose node has not been sent the order.
    pub fn take_unordered(&mut self) -> Vec<(NodeName, u32)> {
        std::mem::take(&mut self.unordered)
    }

    /// Notes that a share is gone. Returns whether another on the same node is still awaited.
    pub fn confirm(&mut self, node: &NodeName, attempt: u32) -> bool {
        self.unconfirmed.remove(&(node.clone(), attempt));
        self.unconfirmed.range((node.clone(), 0)..=(node.clone(), u32::MAX)).next().is_some()
    }

    /// Stops waiting for a node.
    pub fn give_up(&mut self, node: &NodeName) {
        self.unconfirmed.retain(|(awaited, _)| awaited != node);
    }

    pub fn are_done(&self) -> bool {
        self.unconfirmed.is_empty()
    }
}

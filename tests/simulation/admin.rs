//! An admin who drains, resumes and removes nodes, and repeats each command until it is answered.

use std::collections::BTreeMap;

use crate::coordinator::Coordinator;
use crate::environment::{Environment, Ms, RETRY};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeCommand {
    Drain,
    Resume,
    Remove,
}

struct Task {
    command: NodeCommand,
    at: Ms,
    sent: bool,
    /// When to resume the node, after a drain.
    until: Ms,
}

/// It does one thing at a time to each node.
#[derive(Default)]
pub struct Admin {
    tasks: BTreeMap<usize, Task>,
}

impl Admin {
    /// Begins a command, unless another is under way for that node. Returns whether it did.
    pub fn begin(&mut self, node: usize, command: NodeCommand, until: Ms) -> bool {
        let is_free = !self.tasks.contains_key(&node);
        self.tasks.entry(node).or_insert(Task { command, at: 0, sent: false, until });
        is_free
    }

    /// Resumes a node at this time, in place of whatever else was under way for it.
    pub fn resume_later(&mut self, node: usize, at: Ms) {
        self.tasks.insert(node, Task { command: NodeCommand::Resume, at, sent: false, until: at });
    }

    pub fn due(&self) -> Option<Ms> {
        self.tasks.values().map(|task| task.at).min()
    }

    pub fn step(&mut self, coordinator: &mut Coordinator, env: &mut Environment) {
        let Some((&node, task)) = self.tasks.iter_mut().find(|(_, task)| task.at <= env.now) else {
            return;
        };
        if !task.sent || !coordinator.calls.is_answered(node) {
            (task.sent, task.at) = (true, env.now + RETRY);
            coordinator.change_node(node, task.command, env);
        } else if task.command == NodeCommand::Drain {
            (task.command, task.sent, task.at) = (NodeCommand::Resume, false, task.until);
        } else {
            self.tasks.remove(&node);
        }
    }
}

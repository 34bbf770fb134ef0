//! The coordinator's record of which key each node's name is bound to.

use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key(u32);

#[derive(Default)]
pub struct Ledger {
    keys: u32,
    bound: BTreeMap<usize, Key>,
}

impl Ledger {
    /// Binds a node's name to a new key. `None` if the name is taken.
    pub fn enrol(&mut self, node: usize) -> Option<Key> {
        if self.bound.contains_key(&node) {
            return None;
        }
        self.keys += 1;
        Some(*self.bound.entry(node).or_insert(Key(self.keys)))
    }

    pub fn is_valid(&self, node: usize, key: Key) -> bool {
        self.bound.get(&node) == Some(&key)
    }

    /// Revokes the node's key, which frees its name.
    pub fn revoke(&mut self, node: usize) {
        self.bound.remove(&node);
    }
}

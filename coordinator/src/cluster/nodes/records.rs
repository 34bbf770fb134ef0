//! Stores each node that has changed, and says when that is done. A drain is shown and answered only
//! once it is stored, and is taken back if it cannot be.

use mpictl_common::ids::NodeName;

use super::{NodeChange, Nodes};
use crate::cluster::saving::Saving;
use crate::cluster::{Effect, Time};

/// A node whose record may differ from the stored one.
#[derive(Default)]
pub struct Unsaved {
    revision: u64,
    saving: Saving<u64>,
    /// The node's drain, as the write in progress has it.
    written_drain: Option<String>,
}

impl Nodes {
    /// Notes that the node's record must be written, or deleted if the node is gone.
    pub(super) fn record_changed(&mut self, name: &NodeName) {
        self.unsaved.entry(name.clone()).or_default().revision += 1;
    }

    /// Begins the writes that are due, and returns when a failed one is next to be tried again.
    pub fn save_changed(&mut self, now: Time, effects: &mut Vec<Effect>) -> Option<Time> {
        for (name, unsaved) in &mut self.unsaved {
            if unsaved.saving.begin(unsaved.revision, now) {
                let node = self.by_name.get(name);
                unsaved.written_drain = node.and_then(|node| node.drain.clone());
                effects.push(match node {
                    Some(node) => Effect::SaveNode(name.clone(), node.stored()),
                    None => Effect::ForgetNode(name.clone()),
                });
            }
        }
        self.unsaved.values().filter_map(|unsaved| unsaved.saving.retry_at()).min()
    }

    /// Takes in the result of a write. Returns the answer for those who wait, if it was the last needed.
    pub fn saved(
        &mut self,
        name: &NodeName,
        result: Result<(), String>,
        now: Time,
    ) -> Option<Result<(), String>> {
        let unsaved = self.unsaved.get_mut(name)?;
        let mut node = self.by_name.get_mut(name);
        if let (Some(node), Ok(())) = (&mut node, &result) {
            node.stored_drain = unsaved.written_drain.take();
        }
        unsaved.saving.finish(result, now);
        if unsaved.saving.has_stored(unsaved.revision) {
            self.unsaved.remove(name);
            return Some(Ok(()));
        }
        let cause = unsaved.saving.failure(unsaved.revision)?.to_owned();
        if let Some(node) = node.filter(|node| node.drain != node.stored_drain) {
            node.drain.clone_from(&node.stored_drain);
            self.note(NodeChange::Membership);
        }
        Some(Err(cause))
    }
}

//! Finds the shares of a stopped attempt that have never answered, though their nodes do.

use mpictl_common::ids::NodeName;
use mpictl_proto::v1::ShareState;

use super::Attempt;
use crate::cluster::Time;

impl Attempt {
    /// Notes that the attempt is being stopped.
    pub fn note_stopping(&mut self, now: Time) {
        self.stop_sent_at.get_or_insert(now);
    }

    /// When the stop was sent, if some share has never answered.
    pub fn unanswered_since(&self) -> Option<Time> {
        self.stop_sent_at.filter(|_| self.silent_shares().next().is_some())
    }

    /// Lists the shares that have never got beyond `ASSIGNED`, on nodes that have a link.
    pub fn silent_shares(&self) -> impl Iterator<Item = (u32, NodeName)> {
        let candidates =
            if self.tally.started < self.shares.len() { &self.shares[..] } else { &[] };
        (0..)
            .zip(candidates)
            .filter(|(_, share)| share.takes_orders() && share.state == ShareState::Assigned)
            .filter(|(number, _)| !self.unlinked.contains(number))
            .map(|(number, share)| (number, share.node.clone()))
    }
}

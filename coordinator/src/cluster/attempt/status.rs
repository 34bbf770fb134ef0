//! Describes an attempt to clients.

use mpictl_common::ids::{NodeName, ProcessId};
use mpictl_common::units::count;
use mpictl_proto::v1::{self as pb, Milestone};

use super::Attempt;

/// How many nodes a line of progress names. It only counts the others.
const NAMED_NODES: usize = 3;

impl Attempt {
    pub fn share_statuses(
        &self,
        state_of: impl Fn(&NodeName) -> Option<pb::NodeState>,
    ) -> Vec<pb::ShareStatus> {
        let statuses = self.shares.iter().map(|share| pb::ShareStatus {
            node: share.node.to_string(),
            state: share.state.into(),
            enforcement: share.enforcement.into(),
            ranks: share.ranks.values().copied().collect(),
            node_state: state_of(&share.node).map(Into::into),
        });
        statuses.collect()
    }

    /// Says how many nodes have started their ranks.
    pub fn describe_start(&self) -> String {
        format!("{} of {} ready", self.tally.started, count(self.shares.len(), "node"))
    }

    /// Says what spawns wait for, if any do.
    pub fn describe_spawns(&self) -> Option<String> {
        let ranks = || count(self.ranks_to_spawn(), "rank");
        (!self.spawns.is_empty())
            .then(|| format!("MPI_Comm_spawn is waiting for room for {}", ranks()))
    }

    /// Names the nodes whose link is down, if there are any.
    pub fn describe_unlinked(&self) -> Option<String> {
        let shares = self.unlinked.iter().filter_map(|number| self.share(*number));
        let names: Vec<&str> = shares.take(NAMED_NODES).map(|share| share.node.as_str()).collect();
        let more = self.unlinked.len() - names.len();
        let others = if more > 0 { format!(" and {more} more") } else { String::new() };
        (!names.is_empty()).then(|| format!("no link to node {}{others}", names.join(", ")))
    }

    /// While files move, says which way, and how far they have got on all nodes together.
    pub fn transfer(&self) -> Option<(&'static str, pb::Transfer)> {
        let direction = match self.results.cleared {
            Milestone::None if self.has_run() => return None,
            Milestone::None => "staging in",
            _ => "staging out",
        };
        let sum = self.shares.iter().fold(pb::Transfer::default(), |sum, share| pb::Transfer {
            done: sum.done.saturating_add(share.transfer.done),
            total: sum.total.saturating_add(share.transfer.total),
        });
        (sum.total > 0).then_some((direction, sum))
    }

    /// Whether a share is running and linked, so that an answer can come from it.
    pub fn can_answer(&self, number: u32) -> bool {
        self.share(number).is_some_and(|share| share.is_open()) && !self.unlinked.contains(&number)
    }

    /// The node that a rank was sent to. `None` if there is no such rank, or its share has ended.
    pub fn open_node_of(&self, process: ProcessId) -> Option<&NodeName> {
        let number = self.worlds.get(process.world as usize)?.share_of(process.rank)?;
        self.share(number).filter(|share| share.takes_orders()).map(|share| &share.node)
    }

    /// The ranks of a share that may still be running. `None` if the share has ended.
    pub fn processes_if_open(&self, number: u32) -> Option<Vec<pb::Process>> {
        let share = self.share(number).filter(|share| share.is_open())?;
        Some(share.ranks.keys().map(|process| (*process).into()).collect())
    }
}

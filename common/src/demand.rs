//! What a coordinator and a provider tell each other about the agents that their one job needs.

use std::collections::BTreeMap;

use crate::ids::NodeName;

/// A snapshot of what the job still lacks. The coordinator publishes it, and the provider starts or
/// releases agents to match.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Wanted {
    /// How many ranks the registered agents have no room for. A provider subtracts the room on the
    /// agents that it has started and that are not yet in `nodes`.
    pub ranks: u32,
    /// How many of those `ranks` would only make an elastic job larger. It can run without them.
    pub optional_ranks: u32,
    /// How many ranks a new agent must have room for, if the job's layout fixes that.
    pub ranks_per_agent: Option<u32>,
    /// Every agent that has registered, and whether it is still alive. One that is not should be released.
    pub nodes: BTreeMap<NodeName, bool>,
    /// Whether some agent is still counted as alive although its link is down.
    pub has_silent_nodes: bool,
    /// The live agents that the job can never use, each with the constraint or option that it fails.
    pub unfit: BTreeMap<NodeName, String>,
    /// Why the registered agents cannot hold an attempt that waits, as in "needs 8 cores, with 4 in
    /// the cluster". If this is `None`, the missing `ranks` are for a spawn, or optional.
    pub unplaced: Option<String>,
}

impl Wanted {
    /// How many ranks the job cannot do without room for.
    pub fn required_ranks(&self) -> u32 {
        self.ranks.saturating_sub(self.optional_ranks)
    }

    /// Whether agents are wanted, and the job can do without them. One that fails to start must not end it.
    pub fn are_all_optional(&self) -> bool {
        self.ranks > 0 && self.required_ranks() == 0
    }
}

/// What a coordinator is told when its agents are a fixed set. The job is placed once all have
/// joined, nothing waits for more, and they are dismissed at the end.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Roster {
    /// How many agents will join.
    pub size: usize,
    /// The cores that these nodes offer, whatever their agents find.
    pub cores: BTreeMap<NodeName, u32>,
}

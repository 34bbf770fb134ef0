//! Tracks the agents of a cluster for one job when they are a fixed set, as in a batch allocation.
//!
//! ```text
//! Gathering -> Complete   every agent has joined: the job may start, and nothing waits for more
//! any       -> Dismissed  the job is over: agents are told to stop, now and as they join
//! ```

use mpictl_common::demand::Roster;
use mpictl_common::ids::NodeName;

pub struct RosterState {
    roster: Roster,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Gathering,
    Complete,
    Dismissed,
}

impl RosterState {
    pub fn new(roster: Roster) -> Self {
        Self { roster, stage: Stage::Gathering }
    }

    pub fn is_gathering(&self) -> bool {
        self.stage == Stage::Gathering
    }

    pub fn is_dismissed(&self) -> bool {
        self.stage == Stage::Dismissed
    }

    /// The cores that the allocation gives a node. They replace what its agent found.
    pub fn cores_of(&self, name: &NodeName) -> Option<u32> {
        self.roster.cores.get(name).copied()
    }

    /// Takes the number of nodes that are present, and returns whether that completed the roster.
    pub fn complete_with(&mut self, present: impl FnOnce() -> usize) -> bool {
        let completed = self.is_gathering() && present() >= self.roster.size;
        if completed {
            self.stage = Stage::Complete;
        }
        completed
    }

    pub fn dismiss(&mut self) {
        self.stage = Stage::Dismissed;
    }
}

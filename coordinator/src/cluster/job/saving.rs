//! Tracks whether a job is stored as it is now.
//!
//! Nothing marks a job as unsaved. Its [`Revision`] is worked out from its parts, and compared with
//! the one that was last written.
//!
//! ```text
//! Unsubmitted -> Writing -> Stored    Stored -> Writing, when the revision differs
//!                Writing -> Failed    Failed -> Writing, after a pause
//! ```

use std::time::Duration;

use mpictl_common::ids::NodeName;

use crate::cluster::{Time, attempt, failure};

/// The pause before a failed write is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A value that is different after each decision that must be stored before anyone acts on it.
/// It never returns to an earlier value, so a job becomes stored only when a write ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Revision {
    pub outcome: failure::Revision,
    /// Absent unless the job is placed.
    pub attempt: Option<attempt::Revision>,
    pub has_left_nodes: bool,
    pub client: u32,
}

#[derive(Default)]
pub struct Saving {
    state: State,
    /// Nodes that take no new job until this one is stored.
    waiting_nodes: Vec<NodeName>,
}

#[derive(Default, Clone, Copy)]
enum State {
    #[default]
    Unsubmitted,
    Writing(Revision, Write),
    Stored(Revision),
    Failed {
        retry_at: Time,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Write {
    First,
    Update,
    /// The write before this one failed.
    Retry,
}

impl Saving {
    /// The state of a job that was read from the store.
    pub fn stored(revision: Revision) -> Self {
        Self { state: State::Stored(revision), waiting_nodes: Vec::new() }
    }

    pub fn has_stored(&self, revision: Revision) -> bool {
        matches!(self.state, State::Stored(stored) if stored == revision)
    }

    /// Whether the last write failed.
    pub fn is_failing(&self) -> bool {
        matches!(self.state, State::Failed { .. } | State::Writing(_, Write::Retry))
    }

    /// Whether the write in progress is that of the job's submission.
    pub fn is_writing_first(&self) -> bool {
        matches!(self.state, State::Writing(_, Write::First))
    }

    /// When a failed write is to be tried again.
    pub fn retry_at(&self) -> Option<Time> {
        if let State::Failed { retry_at } = self.state { Some(retry_at) } else { None }
    }

    /// Begins to write this revision if that is due, and returns whether it is.
    pub fn begin(&mut self, revision: Revision, now: Time) -> bool {
        let write = match self.state {
            State::Unsubmitted => Write::First,
            State::Stored(stored) if stored != revision => Write::Update,
            State::Failed { retry_at } if retry_at <= now => Write::Retry,
            State::Stored(_) | State::Failed { .. } | State::Writing(..) => return false,
        };
        self.state = State::Writing(revision, write);
        true
    }

    /// Takes in the result of the write in progress.
    pub fn finish(&mut self, succeeded: bool, now: Time) {
        if let State::Writing(revision, _) = self.state {
            let failed = State::Failed { retry_at: now + RETRY_PAUSE };
            self.state = if succeeded { State::Stored(revision) } else { failed };
        }
    }

    pub fn add_waiting_node(&mut self, node: NodeName) {
        self.waiting_nodes.push(node);
    }

    pub fn take_waiting_nodes(&mut self) -> Vec<NodeName> {
        std::mem::take(&mut self.waiting_nodes)
    }
}

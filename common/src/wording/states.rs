//! Reads the states in a status that came from a coordinator.
//!
//! A coordinator of a later release may send a value that this release does not know. The generated
//! getters, such as `JobStatus::state`, turn such a value into the enum's first one, which would
//! show an unknown job state as `PENDING`. The functions here take the raw number instead.

use mpictl_proto::v1::{Enforcement, JobState, JobStatus, NodeStatus};

use crate::states::{self, State};

/// Returns the name of the state of type `S` that has this number, or `UNKNOWN`.
pub fn state_name<S: State + TryFrom<i32>>(number: i32) -> &'static str {
    S::try_from(number).map_or("UNKNOWN", State::name)
}

/// Returns the name of a way to enforce limits, or `unknown`. These names are all in lower case.
pub fn enforcement_name(number: i32) -> &'static str {
    Enforcement::try_from(number).map_or("unknown", states::enforcement_name)
}

/// Returns whether the job has ended. A job in an unknown state has ended if it has a verdict.
pub fn has_ended(job: &JobStatus) -> bool {
    JobState::try_from(job.state).map_or(job.verdict.is_some(), State::is_final)
}

/// Says why a node is drained: in an admin's words, in its agent's, or in both.
pub fn drain_reason(node: &NodeStatus) -> Option<String> {
    let given = [node.drain_reason(), &node.fault].into_iter().filter(|text| !text.is_empty());
    given.map(str::to_owned).reduce(|admin, agent| format!("{admin}; {agent}"))
}

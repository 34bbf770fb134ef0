//! Chooses jobs by user, name, state, node or the start of their id.

use mpictl_proto::v1::{JobFilter, JobState, JobStatus};

use crate::states::State;

/// Whether a job passes. `is_readable` says that the asker may read it, and `is_on` whether it has a share
/// on a node. A filter tells nothing of a job that its summary would hide from the asker.
pub fn passes(
    filter: &JobFilter,
    job: &JobStatus,
    is_readable: bool,
    is_on: impl FnOnce(&str) -> bool,
) -> bool {
    let needs_reading = filter.readable || filter.name.is_some() || filter.node.is_some();
    (is_readable || !needs_reading)
        && job.id.starts_with(&filter.id_prefix)
        && filter.user.as_ref().is_none_or(|user| *user == job.user)
        && filter.name.as_ref().is_none_or(|name| *name == job.name)
        && (filter.states.is_empty() || filter.states.contains(&job.state))
        && filter.node.as_deref().is_none_or(is_on)
}

/// Does the same for a status that has its shares.
pub fn passes_whole(filter: &JobFilter, job: &JobStatus, is_readable: bool) -> bool {
    passes(filter, job, is_readable, |node| job.shares.iter().any(|share| share.node == node))
}

/// Whether any job that has ended could pass.
pub fn admits_ended(filter: &JobFilter) -> bool {
    filter.states.is_empty() || filter.states().any(JobState::is_final)
}

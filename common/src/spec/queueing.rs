//! The part of a job that only its coordinator reads: its priority, its predecessors and its array.

use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock};

use mpictl_proto::v1 as pb;

use super::{Spec, SpecError, require};
use crate::ids::JobId;
use crate::{array, capability};

pub const PRIORITIES: RangeInclusive<i32> = -1000..=1000;
/// The most jobs that one job may follow.
pub const MAX_PREDECESSORS: usize = 1000;

pub(super) fn check(spec: &pb::JobSpec) -> Result<(), SpecError> {
    let Some(queueing) = &spec.queueing else { return Ok(()) };
    require!(PRIORITIES.contains(&queueing.priority), "--priority must be from -1000 to 1000");
    require!(
        queueing.after.len() <= MAX_PREDECESSORS,
        "a job may follow at most {MAX_PREDECESSORS} others"
    );
    for predecessor in &queueing.after {
        predecessor.job.parse::<JobId>().map_err(|error| SpecError(error.to_string()))?;
    }
    let Some(array) = &queueing.array else { return Ok(()) };
    array::check(array).map_err(|error| SpecError(format!("--array: {error}")))?;
    require!(
        spec.stdin_rank.is_none() && spec.pty.is_none(),
        "the members of an array have no input: leave out --stdin and --pty"
    );
    require!(
        spec.files.iter().all(|files| files.outputs.is_empty() && files.checkpoints.is_empty()),
        "the members of an array would overwrite each other's --stage-out or checkpoints in a URI: \
         have each write to a path with $MPICTL_INDEX in it"
    );
    Ok(())
}

impl Spec {
    pub fn queueing(&self) -> &pb::Queueing {
        static NONE: LazyLock<pb::Queueing> = LazyLock::new(pb::Queueing::default);
        self.message.queueing.as_ref().unwrap_or(&NONE)
    }

    /// Returns the job that each member of this array is.
    pub fn of_member(&self) -> Self {
        Self { message: Arc::new(self.for_nodes(None)), ..self.clone() }
    }

    /// Makes the message that nodes are sent. A member of an array gets its `index` as a variable, and a
    /// directory of that name for its checkpoints.
    pub fn for_nodes(&self, index: Option<u32>) -> pb::JobSpec {
        let mut message = pb::JobSpec { queueing: None, ..self.message().clone() };
        message.needs = capability::used_by(&message).map(|it| it.name.to_owned()).collect();
        let Some(index) = index else { return message };
        let variable =
            pb::Variable { name: "MPICTL_INDEX".into(), value: index.to_string().into() };
        message.env.push(variable);
        if let Some(policy) = message.restart.as_mut().filter(|it| !it.checkpoint_dir.is_empty()) {
            let own = format!("/{index}");
            policy.checkpoint_dir = [&policy.checkpoint_dir, own.as_bytes()].concat().into();
        }
        message
    }
}

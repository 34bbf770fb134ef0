//! What an operator allows each user of a standing cluster. These are the contents of `--policy`.

use std::collections::HashMap;
use std::time::Duration;

use mpictl_common::ids::UserName;
use mpictl_common::spec::{Spec, SpecError};
use mpictl_common::units::{Size, count, millis, show_duration};

use super::QueueFull;
use super::resources::Resources;

/// The default has no limits.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rules {
    pub order: Order,
    /// For the users who are not in `by_user`.
    pub general: UserRules,
    pub by_user: HashMap<UserName, UserRules>,
}

/// How waiting jobs of the same priority are ordered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Arrival,
    /// Users take turns, and those who have recently booked least go first.
    FairShare,
}

/// The defaults and limits for one user.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct UserRules {
    pub default_timeout: Option<Duration>,
    pub max_timeout: Option<Duration>,
    pub default_memory: Option<Size>,
    /// For all of the user's running jobs together.
    pub max_cores: Option<u64>,
    pub max_queued: Option<u64>,
    pub forbids_oversubscribing: bool,
}

/// Why a submission is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Full(#[from] QueueFull),
    #[error("the cluster's policy makes the job invalid: {0}")]
    Invalid(#[from] SpecError),
    #[error("the cluster's policy allows you a --timeout of at most {}", show_duration(*.0))]
    Timeout(Duration),
    #[error("the cluster's policy does not allow you to --oversubscribe")]
    Oversubscribe,
    #[error("the job needs {}, and the cluster's policy allows you {}", count(*.0, "core"), .1)]
    Cores(u64, u64),
    #[error("the cluster's policy allows you {} in the queue; try again later", count(*.0, "job"))]
    Queued(u64),
}

impl Rules {
    pub fn of(&self, user: &UserName) -> &UserRules {
        self.by_user.get(user).unwrap_or(&self.general)
    }
}

impl UserRules {
    /// Checks a new job, and fills in the defaults. `queued` counts the user's jobs that wait.
    pub fn apply(&self, spec: Spec, queued: impl FnOnce() -> u64) -> Result<Spec, Refusal> {
        if let Some(most) = self.max_timeout.filter(|most| spec.timeout() > Some(*most)) {
            return Err(Refusal::Timeout(most));
        }
        if self.forbids_oversubscribing && spec.layout().oversubscribe {
            return Err(Refusal::Oversubscribe);
        }
        let cores = Resources::least_of(&spec).cores;
        if let Some(most) = self.max_cores.filter(|most| cores > *most) {
            return Err(Refusal::Cores(cores, most));
        }
        if let Some(most) = self.max_queued.filter(|most| queued() >= *most) {
            return Err(Refusal::Queued(most));
        }
        let usual = [self.default_timeout, self.max_timeout].into_iter().flatten().min();
        let timeout = spec.timeout().or(usual);
        let memory = spec.limits().memory_bytes.or(self.default_memory.map(|size| size.0));
        if (timeout, memory) == (spec.timeout(), spec.limits().memory_bytes) {
            return Ok(spec);
        }
        let mut message = spec.message().clone();
        message.timing.get_or_insert_default().timeout_ms = timeout.map(millis);
        message.limits.get_or_insert_default().memory_bytes = memory;
        Ok(message.try_into()?)
    }
}

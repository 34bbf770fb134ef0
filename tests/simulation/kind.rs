//! The kinds of cluster. They differ in their coordinator's policy, and in how they get agents.

use mpictl_coordinator::cluster::Policy;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Many jobs, a store on disk, and agents that come back.
    Standing,
    /// One job, with agents that are children of its `run`.
    OneMachine,
    /// One job on a fixed set of agents, as in a batch allocation.
    Roster,
    /// One job whose agents are started on demand, as under YARN.
    OnDemand,
}

impl Kind {
    pub fn policy(self) -> Policy {
        match self {
            Self::Standing => Policy::STANDING,
            Self::OneMachine => Policy::ONE_MACHINE,
            Self::Roster | Self::OnDemand => Policy::ONE_JOB,
        }
    }

    pub fn is_standing(self) -> bool {
        self == Self::Standing
    }
}

//! The rules that differ between the ways of running a coordinator.

use super::{Caps, Timeouts};

/// What a coordinator is started with.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub timeouts: Timeouts,
    pub policy: Policy,
}

/// One value for each rule. The cluster reads these fields, and never asks which preset it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    pub leases: LeaseRule,
    /// A job ends when its attached client has been silent for the node timeout.
    pub watches_clients: bool,
    /// Ranks run as the user who submitted the job. Otherwise they run as their agent's user.
    pub runs_as_submitter: bool,
    /// A draining node will return to service, so a job may wait for it.
    pub drained_nodes_return: bool,
    /// A provider starts agents on demand. Jobs wait for them, and the provider is told what is
    /// lacking.
    pub has_provider: bool,
    /// How a user gets more nodes. It ends the verdict on a job that can never fit.
    pub more_nodes_hint: &'static str,
    pub caps: Caps,
}

/// How long ranks may run after their node last heard from the coordinator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LeaseRule {
    /// There are no leases. Ranks die with their agent.
    None,
    /// The node timeout. The coordinator cannot come back, and it is suspended with its job.
    NodeTimeout,
    /// The orphan timeout, so that a job outlives a restart of the coordinator. An attempt that may
    /// be followed by another, or go on without a node, gets only the node timeout.
    OrphanTimeout,
}

impl Policy {
    /// For one `run` whose agents are all on its own machine and end with it.
    pub const ONE_MACHINE: Self = Self {
        leases: LeaseRule::None,
        watches_clients: false,
        runs_as_submitter: false,
        drained_nodes_return: false,
        has_provider: false,
        more_nodes_hint: "use --local-agents if it lacks only nodes",
        caps: Caps::DEFAULT,
    };

    /// For one job whose agents a provider brings.
    pub const ONE_JOB: Self = Self {
        leases: LeaseRule::NodeTimeout,
        watches_clients: true,
        runs_as_submitter: false,
        drained_nodes_return: false,
        has_provider: true,
        more_nodes_hint: Self::STANDING.more_nodes_hint,
        caps: Caps::DEFAULT,
    };

    /// For a cluster that many users and jobs share.
    pub const STANDING: Self = Self {
        leases: LeaseRule::OrphanTimeout,
        watches_clients: true,
        runs_as_submitter: true,
        drained_nodes_return: true,
        has_provider: false,
        more_nodes_hint: "wait for more nodes with --queue-timeout",
        caps: Caps::DEFAULT,
    };
}

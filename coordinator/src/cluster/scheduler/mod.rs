//! Decides where ranks go. Every function here is pure: it reads a [`Snapshot`] and returns
//! decisions, which the caller carries out.
//!
//! Spawns come first, since their parents hold cores while they wait. Jobs then start in order of
//! arrival, each only when all of its ranks fit, so a large job is never starved. A job that the
//! enrolled nodes could not hold even when idle blocks nobody. An elastic job takes as many nodes as are
//! free, and a running one grows only while nothing waits.

mod arrangement;
mod candidates;
mod demand;
mod elastic;
mod named_hosts;
mod spawns;
#[cfg(test)]
mod tests;
mod wanted;

use std::collections::HashMap;

use mpictl_common::ids::{JobId, NodeName, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::{capability, plan};
use mpictl_proto::v1 as pb;

use self::candidates::Basis;
pub use self::elastic::GrowingJob;
pub use self::spawns::{SpawnRun, SpawningJob};
pub use self::wanted::{Lack, LackingJob};
use super::attempt::RequestId;
use super::nodes::Nodes;
use super::resources::Resources;
use super::{Policy, Time};

/// The nodes as they are at one moment.
pub struct Snapshot<'a> {
    nodes: &'a Nodes,
    policy: Policy,
    now: Time,
    /// What earlier decisions of the same pass will book.
    promised: HashMap<NodeName, Resources>,
}

/// A job in the queue that the enrolled nodes could hold.
pub struct WaitingJob<'a> {
    pub id: JobId,
    pub spec: &'a Spec,
    pub owner: &'a UserName,
    /// It may not start yet, and keeps its place meanwhile.
    pub is_delayed: bool,
    /// It is elastic, and more nodes are about to join, so it starts only at its largest size.
    pub is_gathering: bool,
    /// It was stopped to grow from this many nodes, and takes no more if a job waits behind it.
    pub grows_from: Option<u32>,
}

/// Where the ranks of world 0 go.
pub struct JobPlacement {
    /// For each share, its node and what it books there.
    pub shares: Vec<(NodeName, Resources)>,
    pub plan: pb::WorldPlan,
}

/// What is to happen to one job.
pub enum Decision {
    Start(JobPlacement),
    /// The job is first in line, and lacks this.
    Wait(String),
    /// The job could have this many nodes, and is to be stopped for that.
    Grow(u32),
    Spawn(RequestId, Vec<SpawnRun>),
    /// The spawn fails, for this cause.
    RefuseSpawn(RequestId, String),
}

/// Whether the enrolled nodes could hold a job if they were idle.
pub enum Prospect {
    Fits,
    /// They could not. The text says what it lacks, as in "needs 8 cores, with 4 in the cluster".
    NeverFits(String),
}

impl<'a> Snapshot<'a> {
    pub fn new(nodes: &'a Nodes, policy: Policy, now: Time) -> Self {
        Self { nodes, policy, now, promised: HashMap::new() }
    }

    /// Makes one pass over the waiting spawns and jobs. `waiting` is in order of arrival, and is read
    /// only as far as the first job that cannot start.
    pub fn schedule<'j>(
        mut self,
        spawning: impl Iterator<Item = SpawningJob<'j>>,
        waiting: impl Iterator<Item = WaitingJob<'j>>,
        mut growing: impl Iterator<Item = GrowingJob<'j>>,
    ) -> Vec<(JobId, Decision)> {
        let (mut decisions, mut spawns_wait) = (Vec::new(), false);
        for job in spawning {
            let decided = self.place_spawns(&job);
            spawns_wait |= decided.len() < job.pending.len();
            decisions.extend(decided.into_iter().map(|it| (job.id, it)));
        }
        // Until all agents of a fixed set have joined, where ranks went would depend on which were
        // quickest.
        if self.nodes.is_gathering() {
            return decisions;
        }
        let mut waiting = waiting.peekable();
        while let Some(job) = waiting.next() {
            // No later job passes a delayed one, since its spawns could take the cores left for that.
            if job.is_delayed {
                return decisions;
            }
            match self.place_waiting(&job, spawns_wait || waiting.peek().is_some()) {
                Ok(placement) => {
                    placement
                        .shares
                        .iter()
                        .for_each(|(node, booking)| self.promise(node, *booking));
                    decisions.push((job.id, Decision::Start(placement)));
                }
                Err(shortfall) => {
                    decisions.push((job.id, Decision::Wait(shortfall)));
                    return decisions;
                }
            }
        }
        if !spawns_wait {
            decisions.extend(growing.find_map(|job| Some((job.id, self.grow(&job)?))));
        }
        decisions
    }

    pub fn assess(&self, spec: &Spec, owner: &UserName) -> Prospect {
        match self.candidates(spec, owner, Basis::Ever).place() {
            Ok(_) => Prospect::Fits,
            Err(shortfall) => Prospect::NeverFits(shortfall),
        }
    }

    /// Says where a job would go now. If it would have to wait, says why, and where it would go on
    /// idle nodes.
    pub fn preview(&self, spec: &Spec, owner: &UserName, is_behind: bool) -> pb::PlanResponse {
        let now = match is_behind {
            true => Err("is behind earlier jobs".to_owned()),
            false => self.place(spec, owner, Basis::Now),
        };
        let (placement, obstacle) = match now {
            Ok(placement) => (Some(placement), String::new()),
            Err(obstacle) => match self.place(spec, owner, Basis::Ever) {
                Ok(placement) => (Some(placement), obstacle),
                Err(shortfall) => (None, shortfall),
            },
        };
        let shares = placement.iter().flat_map(|placement| &placement.shares);
        pb::PlanResponse {
            nodes: shares.map(|(node, _)| node.to_string()).collect(),
            plan: placement.map(|placement| placement.plan),
            obstacle,
            capabilities: Some(capability::own()),
        }
    }

    /// Places world 0, or says what it lacks.
    fn place(&self, spec: &Spec, owner: &UserName, basis: Basis) -> Result<JobPlacement, String> {
        let candidates = self.candidates(spec, owner, basis);
        let allotment = candidates.place()?;
        let portions = allotment.portions.iter();
        let shares = portions.map(|it| (candidates.nodes[it.offer].name().clone(), it.booking));
        Ok(JobPlacement { shares: shares.collect(), plan: plan::from_runs(0, allotment.runs) })
    }

    fn promise(&mut self, node: &NodeName, booking: Resources) {
        let promised = self.promised.entry(node.clone()).or_default();
        *promised = *promised + booking;
    }
}

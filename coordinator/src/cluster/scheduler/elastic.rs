//! Chooses the size at which an elastic job starts, and finds the running ones that could be larger.

use std::collections::HashMap;

use mpictl_common::ids::{JobId, NodeName, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::units::count;

use super::candidates::Basis;
use super::{Decision, JobPlacement, Snapshot, WaitingJob};
use crate::cluster::resources::Resources;

/// A running elastic job that may be stopped to grow.
pub struct GrowingJob<'a> {
    pub id: JobId,
    pub spec: &'a Spec,
    pub owner: &'a UserName,
    pub avoided: &'a [NodeName],
    /// What it would give back on each of its nodes.
    pub holdings: HashMap<&'a NodeName, Resources>,
}

/// Returns an elastic job at the largest size that needs at most this many cores, and any other job unchanged.
pub(super) fn within_cores(spec: &Spec, cores: u64) -> Spec {
    let each = Resources::of_rank(spec).times(spec.layout().ranks_per_node()).cores;
    let nodes = cores.checked_div(each).and_then(|nodes| nodes.try_into().ok());
    spec.on_nodes(nodes.unwrap_or(u32::MAX))
}

/// Refuses a placement below the job's largest size while more nodes are about to join.
pub(super) fn if_gathered(
    job: &WaitingJob<'_>,
    placement: JobPlacement,
) -> Result<JobPlacement, String> {
    let (nodes, most) = (placement.shares.len() as u32, job.spec.layout().nodes());
    match job.is_gathering && nodes < most {
        true => Err(format!("has {nodes} of up to {}", count(most, "node"))),
        false => Ok(placement),
    }
}

impl Snapshot<'_> {
    /// Decides that a job is to grow, if its own nodes and the free ones hold a larger attempt.
    pub(super) fn grow(&self, job: &GrowingJob<'_>) -> Option<Decision> {
        let own: u64 = job.holdings.values().map(|holding| holding.cores).sum();
        let allowed = self.cores_left(job.owner).map(|(left, _)| left + own);
        if allowed.is_some_and(|cores| cores < Resources::least_of(job.spec).cores) {
            return None;
        }
        let spec = within_cores(job.spec, allowed.unwrap_or(u64::MAX));
        let mut candidates = self.candidates(&spec, job.owner, Basis::Now).avoiding(job.avoided);
        for (node, offer) in candidates.nodes.iter().zip(&mut candidates.offers) {
            *offer = *offer + job.holdings.get(node.name()).copied().unwrap_or_default();
        }
        let nodes = candidates.place().ok()?.portions.len();
        (nodes > job.holdings.len()).then_some(Decision::Grow(nodes as u32))
    }
}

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
    /// What it would give back on each of its nodes.
    pub holdings: HashMap<&'a NodeName, Resources>,
}

impl Snapshot<'_> {
    /// Places the job that is first in line, or says what it waits for.
    pub(super) fn place_waiting(
        &self,
        job: &WaitingJob<'_>,
        others_wait: bool,
    ) -> Result<JobPlacement, String> {
        let capped = job
            .grows_from
            .filter(|_| others_wait)
            .map(|nodes| job.spec.on_nodes(nodes.max(job.spec.layout().min_nodes())));
        let placement = self.place(capped.as_ref().unwrap_or(job.spec), job.owner, Basis::Now)?;
        let (nodes, most) = (placement.shares.len() as u32, job.spec.layout().nodes());
        match job.is_gathering && nodes < most {
            true => Err(format!("has {nodes} of up to {}", count(most, "node"))),
            false => Ok(placement),
        }
    }

    /// Decides that a job is to grow, if its own nodes and the free ones hold a larger attempt.
    pub(super) fn grow(&self, job: &GrowingJob<'_>) -> Option<Decision> {
        let mut candidates = self.candidates(job.spec, job.owner, Basis::Now);
        for (node, offer) in candidates.nodes.iter().zip(&mut candidates.offers) {
            *offer = *offer + job.holdings.get(node.name()).copied().unwrap_or_default();
        }
        let nodes = candidates.place().ok()?.portions.len();
        (nodes > job.holdings.len()).then_some(Decision::Grow(nodes as u32))
    }
}

//! Waiting jobs. They start in order of arrival, each only when all of its ranks fit, so a large job
//! is never starved. One that the enrolled nodes could not hold even when idle blocks nobody.

use mpictl_common::ids::{JobId, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1 as pb;

use super::attempt::{Attempt, Share};
use super::job::{Phase, Waiting};
use super::market::{Basis, Market};
use super::named_hosts::Allotment;
use super::{Cluster, Effect};

impl Cluster {
    pub(super) fn enqueue(&mut self, id: JobId) {
        self.queue.extend(self.jobs.get(&id).map(|job| (job.arrival, id)));
        self.vet(id);
        self.reschedule = true;
    }

    pub(super) fn schedule(&mut self) {
        if std::mem::take(&mut self.nodes_changed) {
            self.queue.clone().into_values().for_each(|id| self.vet(id));
            self.reschedule = true;
        }
        if !std::mem::take(&mut self.reschedule) {
            return;
        }
        self.place_spawns();
        let mut after = 0;
        while let Some((&arrival, &id)) = self.queue.range(after..).next() {
            after = arrival + 1;
            let Some(job) = self.jobs.get(&id).filter(|job| job.verdict.is_none()) else {
                continue;
            };
            let Phase::Queued(Waiting { hopeless: false, fenced, .. }) = job.phase else {
                continue;
            };
            // A job that is about to restart keeps its place, and so the cores that it gave back.
            if fenced || self.is_gathering() || !self.start(id) {
                break;
            }
        }
        if self.settings.policy.has_provider {
            self.effects.push(Effect::Wanted(self.wanted()));
        }
    }

    /// Where a job would go if it were submitted now.
    pub fn plan(&self, spec: &Spec, owner: &UserName) -> pb::PlanResponse {
        let planned = |basis| {
            let (shares, plan) = allot(&self.market(spec, owner, basis))?;
            let nodes = shares.iter().map(|share| share.node.to_string()).collect();
            Ok(pb::PlanResponse { nodes, plan: Some(plan), ..Default::default() })
        };
        let blocks = |id| {
            matches!(
                self.jobs.get(id).map(|job| &job.phase),
                Some(Phase::Queued(Waiting { hopeless: false, .. }))
            )
        };
        let now = if self.queue.values().any(blocks) {
            Err("is behind earlier jobs".to_owned())
        } else {
            planned(Basis::Now)
        };
        now.or_else(|obstacle| Ok(pb::PlanResponse { obstacle, ..planned(Basis::Ever)? }))
            .unwrap_or_else(|obstacle| pb::PlanResponse { obstacle, ..Default::default() })
    }

    /// Finds out whether the job could ever fit, and refuses it if not, unless it may wait for nodes.
    fn vet(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let shortfall = self.market(&job.spec, &job.owner, Basis::Ever).place().err();
        let (may_wait, fixed) = (self.patience(&job.spec).is_some(), self.muster.is_some());
        let local = self.settings.policy == super::Policy::ONE_MACHINE
            && job.spec.layout().hosts.is_empty();
        self.change(id, |job| match (shortfall, &mut job.phase) {
            (Some(shortfall), _) if !may_wait => {
                let which = if job.attempt == 1 {
                    "the job".to_owned()
                } else {
                    format!("attempt {}", job.attempt)
                };
                let remedy = if fixed {
                    "ask for less, or for a larger allocation"
                } else if local {
                    "ask for less, or for more nodes with --local-agents"
                } else if job.spec.layout().hosts.is_empty() {
                    "ask for less, or wait for more nodes with --queue-timeout"
                } else {
                    "`mpictl nodes` lists the nodes"
                };
                job.fail(verdict::unschedulable(format!(
                    "{which} can never fit: it {shortfall}; {remedy}"
                )));
            }
            (shortfall, Phase::Queued(waiting)) => {
                (waiting.hopeless, waiting.shortfall) = (shortfall.is_some(), shortfall)
            }
            _ => {}
        });
    }

    /// Places the job if it fits now, and otherwise notes what it lacks.
    fn start(&mut self, id: JobId) -> bool {
        let Some(job) = self.jobs.get(&id) else { return true };
        match allot(&self.market(&job.spec, &job.owner, Basis::Now)) {
            Ok((shares, plan)) => {
                let (placed, now) = (Phase::Placed(Attempt::new(shares, plan).into()), self.now);
                self.queue.remove(&job.arrival);
                self.change(id, |job| {
                    (job.phase, job.since, job.saving.dirty) = (placed, now, true)
                });
                self.occupy(id);
                true
            }
            Err(shortfall) => {
                self.change(id, |job| {
                    if let Phase::Queued(waiting) = &mut job.phase {
                        waiting.shortfall = Some(shortfall);
                    }
                });
                false
            }
        }
    }
}

/// The shares and the plan of world 0, or what it lacks.
fn allot(market: &Market<'_>) -> Result<(Vec<Share>, pb::WorldPlan), String> {
    let Allotment { portions, runs } = market.place()?;
    let shares = portions.iter().map(|portion| {
        let (name, node) = market.nodes[portion.offer];
        Share::new(name.clone(), node.incarnation.clone(), portion.booking)
    });
    Ok((shares.collect(), plan::from_runs(0, runs)))
}

//! Waiting jobs. They start in order of arrival, each only when all of its ranks fit, so a large job
//! is never starved. One that the enrolled nodes could not hold even when idle blocks nobody.

use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::units::count;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1::Enforcement;

use super::Cluster;
use super::attempt::{Attempt, Share};
use super::job::{Job, Phase, Waiting};
use super::node::{Link, Node};
use super::placement::{Demand, Resources};

/// Which nodes count, and how much of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Basis {
    /// What is free on the nodes that are in service.
    Now,
    /// All of every node that is not lost.
    Ever,
}

impl Basis {
    /// What follows an amount on offer.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Now => "free",
            Self::Ever => "in the cluster",
        }
    }
}

/// What the nodes offer one job, in natural order of name.
#[derive(Default)]
pub(super) struct Market<'a> {
    pub nodes: Vec<(&'a NodeName, &'a Node)>,
    pub offers: Vec<Resources>,
    /// Why other nodes offer nothing, and how many each reason covers.
    left_out: Vec<(&'static str, usize)>,
}

impl Market<'_> {
    fn shortfall(&self, demand: &Demand, have: &str) -> String {
        let left_out = self
            .left_out
            .iter()
            .map(|(why, nodes)| format!("; {} left out: {why}", count(*nodes, "node")));
        demand.shortfall(&self.offers, have) + &left_out.collect::<String>()
    }
}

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
            if fenced || !self.start(id) {
                break;
            }
        }
    }

    /// Finds out whether the job could ever fit, and refuses it if not, unless it may wait for nodes.
    fn vet(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let (demand, market) = (Demand::of(&job.spec), self.market(job, Basis::Ever));
        let shortfall = demand
            .place(&market.offers)
            .is_none()
            .then(|| market.shortfall(&demand, Basis::Ever.describe()));
        self.change(id, |job| match (shortfall, &mut job.phase) {
            (Some(shortfall), _) if job.spec.queue_timeout().is_none() => {
                let which = if job.attempt == 1 { "the job".to_owned() } else { format!("attempt {}", job.attempt) };
                job.fail(verdict::unschedulable(format!(
                    "{which} can never fit: it {shortfall}; ask for less, or wait for more nodes with --queue-timeout."
                )));
            }
            (shortfall, Phase::Queued(waiting)) => (waiting.hopeless, waiting.shortfall) = (shortfall.is_some(), shortfall),
            _ => {}
        });
    }

    /// Places the job if it fits now, and otherwise notes what it lacks.
    fn start(&mut self, id: JobId) -> bool {
        let Some(job) = self.jobs.get(&id) else { return true };
        let (demand, market) = (Demand::of(&job.spec), self.market(job, Basis::Now));
        let Some(portions) = demand.place(&market.offers) else {
            let shortfall = Some(market.shortfall(&demand, Basis::Now.describe()));
            self.change(id, |job| {
                if let Phase::Queued(waiting) = &mut job.phase {
                    waiting.shortfall = shortfall;
                }
            });
            return false;
        };
        let shares = portions.iter().map(|portion| {
            let (name, node) = market.nodes[portion.offer];
            Share::new(name.clone(), node.incarnation.clone(), portion.booking)
        });
        let plan = plan::from_runs(0, (0..).zip(portions.iter().map(|portion| portion.ranks)));
        let (attempt, now) = (Attempt::new(shares.collect(), plan), self.now);
        self.queue.remove(&job.arrival);
        self.change(id, |job| {
            (job.phase, job.since, job.saving.dirty) = (Phase::Placed(attempt.into()), now, true)
        });
        self.occupy(id);
        true
    }

    pub(super) fn market(&self, job: &Job, basis: Basis) -> Market<'_> {
        let mut market = Market::default();
        for (name, node) in &self.nodes {
            match self.objection(job, node, basis) {
                None => {
                    market.nodes.push((name, node));
                    market.offers.push(if basis == Basis::Now {
                        node.free()
                    } else {
                        node.capacity()
                    });
                }
                Some(why) => match market.left_out.iter_mut().find(|(known, _)| *known == why) {
                    Some((_, nodes)) => *nodes += 1,
                    None => market.left_out.push((why, 1)),
                },
            }
        }
        market
    }

    fn objection(&self, job: &Job, node: &Node, basis: Basis) -> Option<&'static str> {
        let (facts, owner) = (&node.facts, job.owner.as_str());
        match (node.link, &facts.only_user) {
            (Link::Lost, _) => Some("LOST"),
            (Link::Down, _) if basis == Basis::Now => Some("SUSPECT"),
            (_, Some(user)) if self.settings.standing && user != owner => {
                Some("the agent runs as another user")
            }
            (_, None) if self.settings.standing && owner == "root" && !facts.allow_root => {
                Some("jobs of root need an agent started with --allow-root")
            }
            _ if job.spec.limits().require_cgroups
                && facts.enforcement() == Enforcement::Polling =>
            {
                Some("no cgroups for --require-limits")
            }
            _ => None,
        }
    }
}

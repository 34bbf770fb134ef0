//! Which nodes a job may use, what they offer it, and why the others are left out.

use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::units::count;
use mpictl_proto::v1::Enforcement;

use super::Cluster;
use super::arrangement::{Candidate, arrange};
use super::named_hosts::{self, Allotment};
use super::node::{Link, Node};
use super::placement::{Demand, Resources};

/// Which nodes count, and how much of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Basis {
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Objection<'a> {
    Because(&'static str),
    /// A constraint, or an attribute that an arrangement needs.
    Fails(&'a str),
}

/// What the nodes offer one job, in natural order of name.
pub struct Market<'a> {
    pub nodes: Vec<(&'a NodeName, &'a Node)>,
    pub offers: Vec<Resources>,
    spec: &'a Spec,
    basis: Basis,
    left_out: Vec<(Objection<'a>, usize)>,
}

impl Market<'_> {
    /// Where world 0 goes, or what it lacks, as in "needs 8 cores, with 4 free".
    pub fn place(&self) -> Result<Allotment, String> {
        if !self.spec.layout().hosts.is_empty() {
            return named_hosts::allot(self.spec, self, self.basis)
                .map_err(|lacks| self.with_objections(lacks));
        }
        let demand = Demand::of(self.spec);
        let portions =
            arrange(&demand, &self.candidates()).ok_or_else(|| self.shortfall(&demand))?;
        let runs = (0..).zip(portions.iter().map(|portion| portion.ranks)).collect();
        Ok(Allotment { portions, runs })
    }

    pub fn candidates(&self) -> Vec<Candidate<'_>> {
        let layout = self.spec.layout();
        let candidates =
            self.nodes.iter().zip(&self.offers).map(|((name, node), offer)| Candidate {
                offer: *offer,
                host: layout.distinct_hosts.then_some(node.facts.host.as_str()),
                spread: layout.spread.as_ref().and_then(|key| node.attribute(name, key)),
                pack: layout.pack.as_ref().and_then(|key| node.attribute(name, key)),
            });
        candidates.collect()
    }

    fn shortfall(&self, demand: &Demand) -> String {
        let (layout, have) = (self.spec.layout(), self.basis.describe());
        let mut text = demand.shortfall(&self.offers, have);
        if demand.place(&self.offers).is_some() {
            let wishes = [
                layout.distinct_hosts.then(|| "on distinct hosts".to_owned()),
                layout.pack.as_ref().map(|key| format!("within one {key}")),
                layout.spread.as_ref().map(|key| format!("evenly over {key}")),
            ];
            let wishes = wishes.into_iter().flatten().collect::<Vec<_>>().join(" and ");
            let cores: u64 = self.offers.iter().map(|offer| offer.cores).sum();
            let (ranks, cores, nodes) = (
                count(demand.ranks(), "rank"),
                count(cores, "core"),
                count(self.nodes.len(), "node"),
            );
            text =
                format!("needs {ranks} {wishes}, which the {cores} {have} on {nodes} do not allow");
        }
        self.with_objections(text)
    }

    fn with_objections(&self, mut text: String) -> String {
        for (objection, nodes) in &self.left_out {
            let (fail, nodes) = (if *nodes == 1 { "fails" } else { "fail" }, count(*nodes, "node"));
            text += &match objection {
                Objection::Because(why) => format!("; {nodes} left out: {why}"),
                Objection::Fails(test) => format!("; {nodes} {fail} {test}"),
            };
        }
        text
    }
}

impl Cluster {
    pub(super) fn market<'a>(
        &'a self,
        spec: &'a Spec,
        owner: &UserName,
        basis: Basis,
    ) -> Market<'a> {
        let mut market =
            Market { nodes: Vec::new(), offers: Vec::new(), spec, basis, left_out: Vec::new() };
        for (name, node) in &self.nodes {
            let unfit = self.unavailable(spec, owner, node, basis).map(Objection::Because);
            match unfit.or_else(|| unmet(spec, name, node).map(Objection::Fails)) {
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

    fn unavailable(
        &self,
        spec: &Spec,
        owner: &UserName,
        node: &Node,
        basis: Basis,
    ) -> Option<&'static str> {
        let (facts, owner, shared) =
            (&node.facts, owner.as_str(), self.settings.policy.runs_as_submitter);
        match (node.link, &facts.only_user) {
            (Link::Lost, _) => Some("LOST"),
            // A standing node will be back, so jobs wait for it.
            _ if node.draining && (basis == Basis::Now || !shared) => Some("DRAINING"),
            (Link::Down, _) if basis == Basis::Now => Some("SUSPECT"),
            _ if basis == Basis::Now && !node.is_clear() => {
                Some("clearing up after an earlier job")
            }
            (_, Some(user)) if shared && user != owner => Some("the agent runs as another user"),
            (_, None) if shared && owner == "root" && !facts.allow_root => {
                Some("jobs of root need an agent started with --allow-root")
            }
            _ if lacks_cgroups(spec, node) => Some("no cgroups for --require-limits"),
            _ => None,
        }
    }
}

fn lacks_cgroups(spec: &Spec, node: &Node) -> bool {
    spec.limits().require_cgroups && node.facts.enforcement() == Enforcement::Polling
}

/// The constraint or option that keeps a job off a node for good.
pub fn failed_test<'a>(spec: &'a Spec, name: &NodeName, node: &Node) -> Option<&'a str> {
    lacks_cgroups(spec, node).then_some("--require-limits").or_else(|| unmet(spec, name, node))
}

fn unmet<'a>(spec: &'a Spec, name: &NodeName, node: &Node) -> Option<&'a str> {
    let mut needed = spec.layout().spread.iter().chain(&spec.layout().pack).map(String::as_str);
    let constraint = spec.constraints().first_unmet(|key| node.attribute(name, key));
    constraint
        .map(|constraint| constraint.as_str())
        .or_else(|| needed.find(|key| node.attribute(name, key).is_none()))
}

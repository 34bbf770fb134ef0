//! Finds the nodes that a job may use, what they offer it, and why the others are left out.

use mpictl_common::capability::Capability;
use mpictl_common::host_names;
use mpictl_common::identity::why_not_for;
use mpictl_common::ids::{NodeName, UserName};
use mpictl_common::plan;
use mpictl_common::spec::Spec;
use mpictl_common::units::count;
use mpictl_proto::v1::Enforcement;

use super::arrangement::{LabelledOffer, arrange};
use super::demand::{Demand, Portion};
use super::{JobPlacement, Snapshot, WaitingJob, named_hosts};
use crate::cluster::nodes::{LinkState, Node};
use crate::cluster::resources::Resources;

/// Which nodes count, and how much of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// What is free on the nodes that are in service.
    Now,
    /// All of every node that is neither lost nor draining.
    InService,
    /// All of every node that is not lost.
    Ever,
}

impl Basis {
    /// The words that follow an amount on offer, as in "4 free".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Now => "free",
            Self::InService | Self::Ever => "in the cluster",
        }
    }
}

/// Why a node is left out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Objection<'a> {
    Because(&'static str),
    /// Its agent lacks this capability.
    Lacks(&'static str),
    /// It fails this constraint, or lacks this attribute that an arrangement needs.
    Fails(&'a str),
}

/// The nodes that one job may use, in natural order of name.
pub struct Candidates<'a> {
    pub nodes: Vec<&'a Node>,
    /// What each of those nodes offers.
    pub offers: Vec<Resources>,
    spec: &'a Spec,
    basis: Basis,
    /// Each objection, with the number of nodes that it keeps out.
    left_out: Vec<(Objection<'a>, usize)>,
    names_left_out: Vec<&'a str>,
}

/// The offers that world 0 takes.
pub struct Allotment {
    /// One portion for each share.
    pub portions: Vec<Portion>,
    /// `(share, ranks)` in rank order.
    pub runs: Vec<(u32, u32)>,
}

impl Candidates<'_> {
    /// Leaves out the nodes that could not prepare the job.
    pub fn avoiding(mut self, avoided: &[NodeName]) -> Self {
        if !avoided.is_empty() {
            self.leave_out("could not prepare the job", |node| avoided.contains(node));
        }
        self
    }

    pub fn leave_out(&mut self, why: &'static str, is_chosen: impl Fn(&NodeName) -> bool) {
        let all = std::mem::take(&mut self.nodes).into_iter().zip(std::mem::take(&mut self.offers));
        let (out, kept): (Vec<_>, Vec<_>) = all.partition(|(node, _)| is_chosen(node.name()));
        (self.nodes, self.offers) = kept.into_iter().unzip();
        self.left_out.extend((!out.is_empty()).then_some((Objection::Because(why), out.len())));
        self.names_left_out.extend(out.into_iter().map(|(node, _)| node.name().as_str()));
    }

    /// Does what [`Self::place`] does, and names the nodes.
    pub fn placement(&self) -> Result<JobPlacement, String> {
        let allotment = self.place()?;
        let portions = allotment.portions.iter();
        let shares = portions.map(|it| (self.nodes[it.offer].name().clone(), it.booking));
        Ok(JobPlacement { shares: shares.collect(), plan: plan::from_runs(0, allotment.runs) })
    }

    /// Returns the positions of the nodes that a user means by this host.
    pub fn meant_by(&self, host: &str) -> Vec<usize> {
        // A node's own name never stands for its neighbours, even while it is left out.
        if self.names_left_out.iter().any(|name| name.eq_ignore_ascii_case(host)) {
            return Vec::new();
        }
        host_names::meant_by(host, self.nodes.iter().map(|node| node.names()))
    }

    /// Places world 0, as large as it can be. The error is what it lacks, as in "needs 8 cores, with 4 free".
    pub fn place(&self) -> Result<Allotment, String> {
        if !self.spec.layout().hosts.is_empty() {
            return named_hosts::allot(self.spec, self, self.basis)
                .map_err(|lacks| self.with_objections(lacks));
        }
        let (mut sizes, labelled) =
            (Demand::sizes_of(self.spec, &self.offers), self.labelled_offers());
        let portions = sizes.find_map(|demand| arrange(&demand, &labelled));
        let portions = portions.ok_or_else(|| self.shortfall(&Demand::least_of(self.spec)))?;
        let counts: Vec<u32> = portions.iter().map(|portion| portion.ranks).collect();
        let runs = plan::in_turns(&counts, self.spec.layout().ranks_per_turn);
        Ok(Allotment { portions, runs })
    }

    pub fn labelled_offers(&self) -> Vec<LabelledOffer<'_>> {
        let layout = self.spec.layout();
        let labelled = self.nodes.iter().zip(&self.offers).map(|(node, offer)| LabelledOffer {
            offer: *offer,
            host: layout.distinct_hosts.then_some(node.facts().host.as_str()),
            spread: layout.spread.as_ref().and_then(|key| node.attribute(key)),
            pack: layout.pack.as_ref().and_then(|key| node.attribute(key)),
        });
        labelled.collect()
    }

    fn shortfall(&self, demand: &Demand) -> String {
        let (layout, have) = (self.spec.layout(), self.basis.describe());
        if demand.place(&self.offers).is_none() {
            return self.with_objections(demand.shortfall(&self.offers, have));
        }
        // There is room for the ranks, so it is their arrangement that does not fit.
        let wishes = [
            layout.distinct_hosts.then(|| "on distinct hosts".to_owned()),
            layout.pack.as_ref().map(|key| format!("within one {key}")),
            layout.spread.as_ref().map(|key| format!("evenly over {key}")),
        ];
        let wishes = wishes.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let ranks = count(demand.ranks(), "rank");
        let cores = count(self.offers.iter().map(|offer| offer.cores).sum::<u64>(), "core");
        let nodes = count(self.nodes.len(), "node");
        self.with_objections(format!(
            "needs {ranks} {wishes}, which the {cores} {have} on {nodes} do not allow"
        ))
    }

    fn with_objections(&self, mut text: String) -> String {
        for (objection, nodes) in &self.left_out {
            let (fail, nodes) = (if *nodes == 1 { "fails" } else { "fail" }, count(*nodes, "node"));
            text += &match objection {
                Objection::Because(why) => format!("; {nodes} left out: {why}"),
                Objection::Lacks(name) => {
                    format!("; {nodes} left out: its agent lacks {name} and must be upgraded")
                }
                Objection::Fails(test) => format!("; {nodes} {fail} {test}"),
            };
        }
        text
    }
}

impl Snapshot<'_> {
    pub(super) fn candidates<'a>(
        &'a self,
        spec: &'a Spec,
        owner: &UserName,
        basis: Basis,
    ) -> Candidates<'a> {
        self.candidates_with(None, spec, owner, basis)
    }

    /// Finds the candidates of a waiting job, which is to start as `spec`.
    pub(super) fn candidates_for<'a>(
        &'a self,
        job: &WaitingJob<'_>,
        spec: &'a Spec,
        basis: Basis,
    ) -> Candidates<'a> {
        self.candidates(spec, job.owner, basis).avoiding(job.avoided)
    }

    /// Finds the candidates whose agents have `capability`, besides those that the job needs.
    pub(super) fn candidates_with<'a>(
        &'a self,
        capability: Option<&'static Capability>,
        spec: &'a Spec,
        owner: &UserName,
        basis: Basis,
    ) -> Candidates<'a> {
        let (nodes, offers, left_out, names_left_out) = Default::default();
        let mut candidates = Candidates { nodes, offers, spec, basis, left_out, names_left_out };
        let needs: Vec<_> = spec.needs_on_nodes().chain(capability).collect();
        for node in self.nodes.iter() {
            let lacked = || needs.iter().find(|it| !it.is_in(node.facts().capabilities.as_ref()));
            let objection = (self.unavailable(spec, owner, node, basis).map(Objection::Because))
                .or_else(|| lacked().map(|capability| Objection::Lacks(capability.name)))
                .or_else(|| unmet_constraint(spec, node).map(Objection::Fails));
            let Some(objection) = objection else {
                candidates.nodes.push(node);
                candidates.offers.push(self.offer(node, basis));
                continue;
            };
            candidates.names_left_out.push(node.name().as_str());
            match candidates.left_out.iter_mut().find(|(known, _)| *known == objection) {
                Some((_, nodes)) => *nodes += 1,
                None => candidates.left_out.push((objection, 1)),
            }
        }
        candidates
    }

    fn offer(&self, node: &Node, basis: Basis) -> Resources {
        match basis {
            Basis::Now => self.free_on(node),
            Basis::InService | Basis::Ever => node.capacity(),
        }
    }

    /// Says why a node cannot take a job of this owner, if it cannot.
    fn unavailable(
        &self,
        spec: &Spec,
        owner: &UserName,
        node: &Node,
        basis: Basis,
    ) -> Option<&'static str> {
        let is_now = basis == Basis::Now;
        let not_as_owner =
            why_not_for(owner, node.facts()).filter(|_| self.policy.runs_as_submitter);
        match node.link() {
            LinkState::Lost => Some("LOST"),
            _ if node.is_draining()
                && (basis != Basis::Ever || !self.policy.drained_nodes_return) =>
            {
                Some("DRAINING")
            }
            LinkState::Down if is_now => Some("SUSPECT"),
            _ if is_now && node.is_clearing_up() => Some("clearing up after an earlier job"),
            _ if not_as_owner.is_some() => not_as_owner,
            _ if lacks_cgroups(spec, node) => Some("no cgroups for --require-limits"),
            _ => None,
        }
    }
}

/// The option, capability or constraint that keeps a job off a node for good, if one does.
pub fn failed_test<'a>(spec: &'a Spec, node: &Node) -> Option<&'a str> {
    let lacked = || spec.needs_on_nodes().find(|it| !it.is_in(node.facts().capabilities.as_ref()));
    (lacks_cgroups(spec, node).then_some("--require-limits"))
        .or_else(|| lacked().map(|capability| capability.name))
        .or_else(|| unmet_constraint(spec, node))
}

fn lacks_cgroups(spec: &Spec, node: &Node) -> bool {
    spec.limits().require_cgroups && node.facts().enforcement() == Enforcement::Polling
}

/// The first constraint that the node fails, or else an attribute that an arrangement needs and the
/// node lacks.
fn unmet_constraint<'a>(spec: &'a Spec, node: &Node) -> Option<&'a str> {
    let mut needed = spec.layout().spread.iter().chain(&spec.layout().pack).map(String::as_str);
    let constraint = spec.constraints().first_unmet(|key| node.attribute(key));
    constraint
        .map(|constraint| constraint.as_str())
        .or_else(|| needed.find(|key| node.attribute(key).is_none()))
}

//! Decides where ranks go. Every function here is pure: it reads a [`Snapshot`] and returns
//! decisions, which the caller carries out.
//!
//! Spawns come first, since their parents hold cores while they wait. Jobs then come in the queue's order. Each
//! starts only when all of its ranks fit, and passes an earlier one only if it cannot delay it, so a large job
//! is never starved. A job that the nodes in service could not hold even when idle blocks nobody. An elastic
//! job takes as many nodes as are free, and a running one grows only while nothing waits.

mod arrangement;
mod calendar;
mod candidates;
mod demand;
mod elastic;
mod named_hosts;
mod pass;
mod spawns;
#[cfg(test)]
mod tests;
mod timeline;
mod wanted;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use mpictl_common::capability;
use mpictl_common::ids::{JobId, NodeName, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::units::count;
use mpictl_proto::v1 as pb;
use prost::Message;

use self::candidates::Basis;
pub use self::elastic::GrowingJob;
use self::pass::Pass;
pub use self::pass::Purpose;
pub use self::spawns::{SpawnRun, SpawningJob};
pub use self::wanted::{Lack, LackingJob};
use super::attempt::RequestId;
use super::nodes::{Node, Nodes};
use super::resources::Resources;
use super::users::Users;
use super::{Policy, Rules, Time};

/// The nodes and the users as they are at one moment.
pub struct Snapshot<'a> {
    nodes: &'a Nodes,
    users: &'a Users,
    rules: &'a Rules,
    policy: Policy,
    now: Time,
    /// What earlier decisions of the same pass will book.
    promised: HashMap<NodeName, Resources>,
    /// The cores of each user's jobs that the same pass has started, or has kept room for.
    charged: HashMap<UserName, u64>,
}

/// A digest of all that decides where a job can go. Jobs with the same one fit in the same places.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape(u64);

impl Shape {
    pub fn of(spec: &Spec, owner: &UserName, avoided: &[NodeName]) -> Self {
        let needs: Vec<_> = spec.needs_on_nodes().map(|it| it.name).collect();
        let (layout, limits) = (spec.layout().encode_to_vec(), spec.limits().encode_to_vec());
        let mut hasher = DefaultHasher::new();
        (owner, spec.size(), layout, limits, needs, avoided).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// A job that will have left its nodes by a known time.
pub struct RunningJob {
    pub ends_at: Time,
    pub bookings: Vec<(NodeName, Resources)>,
}

/// A job in the queue that the enrolled nodes could hold.
pub struct WaitingJob<'a> {
    pub id: JobId,
    pub spec: &'a Spec,
    pub owner: &'a UserName,
    /// The nodes that could not prepare it.
    pub avoided: &'a [NodeName],
    pub shape: Shape,
    /// The longest that it will hold its nodes, if it has a timeout.
    pub length: Option<Duration>,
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
    Wait(Obstacle),
    /// The job has a reservation for this time. Only a forecast says so.
    Expect(Time),
    /// The job could have this many nodes, and is to be stopped for that.
    Grow(u32),
    Spawn(RequestId, Vec<SpawnRun>),
    /// The spawn fails, for this cause.
    RefuseSpawn(RequestId, String),
}

/// What a queued job waits for. Each text says what it lacks, as in "needs 8 cores, with 4 free".
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub enum Obstacle {
    #[default]
    EarlierJobs,
    BusyNodes(String),
    /// Its user may have no more cores.
    OwnLimit(String),
    /// The enrolled nodes could not hold it even when idle, so it does not block the queue.
    MissingNodes(String),
}

/// Whether the enrolled nodes could hold a job if they were idle.
#[derive(Clone, PartialEq, Eq)]
pub enum Prospect {
    Fits,
    /// They could not. The text says what it lacks, as in "needs 8 cores, with 4 in the cluster".
    NeverFits(String),
}

impl<'a> Snapshot<'a> {
    pub fn new(
        nodes: &'a Nodes,
        users: &'a Users,
        rules: &'a Rules,
        policy: Policy,
        now: Time,
    ) -> Self {
        Self { nodes, users, rules, policy, now, promised: HashMap::new(), charged: HashMap::new() }
    }

    /// Makes one pass over the waiting spawns and jobs. `waiting` is in the queue's order. `running` has the
    /// jobs whose end is known, and is read only if a job must be planned for.
    pub fn schedule<'j>(
        mut self,
        purpose: Purpose,
        spawning: impl Iterator<Item = SpawningJob<'j>>,
        waiting: impl Iterator<Item = WaitingJob<'j>>,
        running: impl Iterator<Item = RunningJob>,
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
        let mut pass = Pass::new(self, purpose, running);
        pass.is_contended = spawns_wait;
        pass.serve(waiting);
        decisions.append(&mut pass.decisions);
        if !pass.is_contended {
            decisions.extend(growing.find_map(|job| Some((job.id, pass.snapshot.grow(&job)?))));
        }
        decisions
    }

    pub fn assess(&self, spec: &Spec, owner: &UserName, avoided: &[NodeName]) -> Prospect {
        match self.candidates(spec, owner, Basis::Ever).avoiding(avoided).place() {
            Ok(_) => Prospect::Fits,
            Err(shortfall) => Prospect::NeverFits(shortfall),
        }
    }

    /// Says where a job would go, given what a pass decided for it. If it would have to wait, says why, and
    /// where it would go on idle nodes.
    pub fn preview(
        &self,
        spec: &Spec,
        owner: &UserName,
        decided: Option<Decision>,
    ) -> pb::PlanResponse {
        let place = |basis| self.candidates(spec, owner, basis).placement();
        let now = match decided {
            Some(Decision::Start(placement)) => Ok(placement),
            Some(Decision::Wait(Obstacle::BusyNodes(lacks) | Obstacle::OwnLimit(lacks))) => {
                Err(lacks)
            }
            _ => Err("is behind earlier jobs".to_owned()),
        };
        let (placement, obstacle) = match now {
            Ok(placement) => (Some(placement), String::new()),
            Err(obstacle) => match place(Basis::Ever) {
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

    /// What is free on a node once the decisions so far are carried out.
    fn free_on(&self, node: &Node) -> Resources {
        node.free() - self.promised.get(node.name()).copied().unwrap_or_default()
    }

    fn promise(&mut self, node: &NodeName, booking: Resources) {
        let promised = self.promised.entry(node.clone()).or_default();
        *promised = *promised + booking;
    }

    /// How many more cores a user may have, and how many in all. `None` if there is no limit.
    fn cores_left(&self, user: &UserName) -> Option<(u64, u64)> {
        let most = self.rules.of(user).max_cores?;
        let taken = self.users.cores_of(user) + self.charged.get(user).copied().unwrap_or_default();
        Some((most.saturating_sub(taken), most))
    }

    fn charge(&mut self, user: &UserName, cores: u64) {
        *self.charged.entry(user.clone()).or_default() += cores;
    }
}

/// Says what a job or a spawn lacks when its user has `left` of the `most` cores that the policy allows.
fn over_limit(need: u64, left: u64, most: u64) -> String {
    let need = count(need, "core");
    format!(
        "needs {need}, with {left} left of the {most} that the cluster's policy allows its user"
    )
}

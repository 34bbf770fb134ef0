//! Finds out how many cores, sockets and other units the job's nodes have, before the job is submitted.

use std::sync::Arc;

use mpictl_common::capability;
use mpictl_common::cpu_map::{is_cache, unit_name};
use mpictl_common::host_names::{self, NodeNames};
use mpictl_common::identity::{Identity, why_not_for};
use mpictl_common::ids::NodeName;
use mpictl_common::topology;
use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use mpictl_proto::v1::{self as pb, CpuUnit, NodeState};

use super::{Placement, RankBy};
use crate::client::Client;
use crate::failure::Failure;
use crate::run::place::Place;

/// What is known of the nodes.
pub enum Survey {
    /// Every node is this machine, or a host of its allocation that is taken to be like it.
    Alike(Shape),
    /// The nodes of a standing cluster that are in service, and can run this user's job.
    Cluster(Vec<Node>),
    /// A provider makes the nodes later.
    Unknown,
}

pub struct Node {
    pub name: String,
    host: String,
    address: String,
    pub shape: Shape,
}

/// The units of one node.
pub struct Shape {
    /// The logical CPUs that the node offers, which may not be what it has.
    offered: u32,
    units: Vec<pb::UnitCount>,
}

/// Stands in for a node of which nothing is known.
static ONE_CPU: Shape = Shape { offered: 1, units: Vec::new() };

impl Survey {
    pub async fn of(place: &Place, placement: &Placement) -> Result<Self, Failure> {
        if let Place::Cluster(profile) = place {
            let credentials = Arc::new(Credentials::load(profile).map_err(Failure::usage)?);
            let (Identity::Admin(user) | Identity::User(user)) = credentials.identity() else {
                return Err(Failure::usage("the profile is a node's: use one from `mpictl login`"));
            };
            let listed = Client::connect(Route::Tls(credentials)).await?.list_nodes().await?.nodes;
            let is_usable = |facts: &pb::NodeFacts| {
                let has = |name| {
                    capability::named(name).is_some_and(|it| it.is_in(facts.capabilities.as_ref()))
                };
                why_not_for(&user, facts).is_none()
                    && (has("map-by") || !placement.needs_mapping_agents())
            };
            let in_service = listed.into_iter().filter(|it| {
                it.state == NodeState::Initialized as i32
                    && it.facts.as_ref().is_some_and(is_usable)
            });
            let node = |pb::NodeStatus { name, facts, .. }| {
                let pb::NodeFacts { host, address, cores, units, .. } = facts.unwrap_or_default();
                Node { name, host, address, shape: Shape { offered: cores, units } }
            };
            return Ok(Self::Cluster(in_service.map(node).collect()));
        }
        if !place.is_this_machine() && place.allocated_hosts().is_none() {
            return Ok(Self::Unknown);
        }
        let mut kinds = vec![CpuUnit::Thread, CpuUnit::Core];
        kinds.extend(placement.mapped_unit());
        if let Some(RankBy::Unit { unit, .. }) = placement.rank_by {
            kinds.extend(unit);
        }
        let units = topology::count_units(&kinds).unwrap_or_default();
        let usable = || std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        let offered = units.first().map_or_else(usable, |threads| threads.count);
        Ok(Self::Alike(Shape { offered, units }))
    }

    /// Returns the node of a standing cluster that a host's name means.
    pub fn node_named(&self, host: &NodeName) -> Option<&Node> {
        let Self::Cluster(nodes) = self else { return None };
        let own = host_names::is_loopback(host.as_str()).then(host_names::own_name);
        let names =
            nodes.iter().map(|Node { name, host, address, .. }| NodeNames { name, host, address });
        let meant = host_names::meant_by(own.as_deref().unwrap_or(host.as_str()), names);
        meant.first().map(|&index| &nodes[index])
    }

    /// Returns the shape of the node that a host's name means. A name that no node has gets the first
    /// node's, and it is left to the scheduler to find that node or to refuse the name.
    pub fn shape_of(&self, host: &NodeName) -> &Shape {
        match self {
            Self::Alike(shape) => shape,
            Self::Cluster(nodes) => {
                self.node_named(host).or(nodes.first()).map_or(&ONE_CPU, |node| &node.shape)
            }
            Self::Unknown => &ONE_CPU,
        }
    }

    /// Lists the shapes of all nodes that a job with no named hosts may get. It is never empty.
    pub fn shapes(&self) -> Vec<&Shape> {
        match self {
            Self::Alike(shape) => vec![shape],
            Self::Cluster(nodes) if !nodes.is_empty() => nodes.iter().map(|it| &it.shape).collect(),
            Self::Cluster(_) | Self::Unknown => vec![&ONE_CPU],
        }
    }
}

impl Shape {
    /// Counts the units of one kind. The error says what to write if that is not known.
    pub fn count(&self, unit: CpuUnit) -> Result<u32, String> {
        let found = self.units.iter().find(|it| it.unit == unit as i32 && it.count > 0);
        match found {
            _ if unit == CpuUnit::Node => Ok(1),
            Some(found) => Ok(found.count),
            None => Err(format!(
                "the {}s of these nodes cannot be counted before the job starts: write -N RANKS \
                 --map-by {}",
                unit_name(unit),
                if is_cache(unit) { "CACHE" } else { "UNIT" }
            )),
        }
    }

    /// Returns how many logical CPUs make one core or thread.
    pub fn threads_in(&self, element: CpuUnit) -> u32 {
        match (self.count(CpuUnit::Thread), self.count(element)) {
            (Ok(threads), Ok(elements)) => (threads / elements).max(1),
            _ => 1,
        }
    }

    /// Counts the cores or threads that the node offers.
    pub fn elements(&self, element: CpuUnit) -> u32 {
        let has_all = self.count(CpuUnit::Thread) == Ok(self.offered);
        let counted = self.count(element).ok().filter(|_| has_all);
        counted.unwrap_or((self.offered / self.threads_in(element)).max(1))
    }
}

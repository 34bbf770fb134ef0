//! Allocates CPUs and GPUs to ranks, so that an agent's jobs do not use the same ones. The
//! coordinator only counts them; which ones a rank gets is decided here.

mod binding;
mod gpus;
mod headings;
mod lists;
mod rotation;
mod spawns;
#[cfg(test)]
mod tests;
mod unit_map;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::topology::{self, Cpu};
use mpictl_common::units::count;
use mpictl_common::{cpu_map, plan};
use mpictl_proto::v1::cpu_map::Rule;
use mpictl_proto::v1::{self as pb, Binding};

use self::binding::{CpuChoice, CpuUse};
pub use self::gpus::{Gpus, count_gpus};
pub use self::spawns::SpawnDevices;

/// Why a share cannot have the devices that it asks for.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("cannot read the CPU topology for --bind-to: {0}")]
    Topology(#[from] io::Error),
    #[error("it needs {}, with {free} free", count(*needed, "GPU"))]
    Gpus { needed: usize, free: usize },
    /// The job's mapping does not fit this node's CPUs. The text says how.
    #[error("{0}")]
    Mapping(String),
}

/// What one world's ranks on this node ask of its devices.
#[derive(Default)]
struct DeviceRequest<'a> {
    limits: pb::RankLimits,
    rule: Option<&'a Rule>,
    world: u32,
    ranks: Vec<u32>,
    /// Other agents on this host have ranks of the job too.
    shares_host: bool,
}

impl<'a> DeviceRequest<'a> {
    fn new(spec: &'a pb::JobSpec, world: u32, ranks: Vec<u32>, shares_host: bool) -> Self {
        let rule = spec.cpu_map.as_ref().and_then(|map| map.rule.as_ref());
        Self { limits: spec.limits.unwrap_or_default(), rule, world, ranks, shares_host }
    }

    /// Chooses the CPUs of each rank, by the rule that the job has. `places` holds each one's place
    /// among the job's ranks on this node.
    fn choose_cpus(
        &self,
        cpus: &[Cpu],
        others: &BTreeMap<u32, CpuUse>,
        places: &[u32],
    ) -> Result<CpuChoice, String> {
        let (limits, ranks) = (self.limits, self.ranks.len());
        match (self.rule, limits.rotation) {
            // Agents know nothing of each other, and would all take the same CPUs.
            (Some(Rule::Units(map)), _) if map.is_default && self.shares_host => {
                Ok(CpuChoice::default())
            }
            (Some(Rule::Units(map)), _) => {
                unit_map::choose(cpus, others, map, ranks, self.world > 0)
            }
            (Some(Rule::Lists(lists)), _) => lists::choose(cpus, lists, &self.ranks, places),
            (None, Some(rotation)) => Ok(rotation::choose(cpus, rotation, places)),
            (None, None) if limits.binding() == Binding::None => Ok(CpuChoice::default()),
            (None, None) => {
                let reserved = limits.cpus.unwrap_or(1) as usize;
                Ok(binding::choose(cpus, others, limits.binding(), ranks, reserved))
            }
        }
    }
}

/// The devices that one world's ranks hold on this node. An agent with a state directory records it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct DeviceClaim {
    /// The CPUs that the ranks have reserved.
    #[prost(uint32, repeated, tag = "1")]
    cpus: Vec<u32>,
    /// The CPUs that any of the ranks may run on.
    #[prost(uint32, repeated, tag = "2")]
    masked_cpus: Vec<u32>,
    #[prost(string, repeated, tag = "3")]
    gpus: Vec<String>,
    /// The ranks' places among the job's ranks on this node, for the rules that hand out CPUs in turn.
    #[prost(uint32, repeated, tag = "4")]
    places: Vec<u32>,
    /// The ranks, in the order in which they were dealt the above.
    #[prost(uint32, repeated, tag = "5")]
    ranks: Vec<u32>,
}

impl DeviceClaim {
    /// Gives up what one rank holds, so that a rank which is spawned in its place can have it.
    fn release_rank(&mut self, rank: u32) {
        fn remove_part<T>(items: &mut Vec<T>, index: usize, parts: usize) {
            let each = items.len() / parts;
            items.drain(index * each..(index + 1) * each);
        }
        let Some(index) = self.ranks.iter().position(|own| *own == rank) else { return };
        let parts = self.ranks.len();
        remove_part(&mut self.gpus, index, parts);
        for list in [&mut self.cpus, &mut self.places, &mut self.ranks] {
            remove_part(list, index, parts);
        }
    }
}

/// The node's GPUs, and the CPUs and GPUs that each share holds.
#[derive(Default)]
pub struct Devices {
    gpus: Gpus,
    /// Whether ranks that ask for no GPU are shown all of them.
    shows_all_gpus: bool,
    /// By share and world.
    claims: Mutex<HashMap<(AttemptId, u32), DeviceClaim>>,
    /// Has an entry for each share whose ranks get devices. It is locked before `claims`.
    spawns: Mutex<HashMap<AttemptId, SpawnDevices>>,
}

impl Devices {
    pub fn new(gpus: Gpus, shows_all_gpus: bool) -> Self {
        Self { gpus, shows_all_gpus, ..Self::default() }
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.names.is_empty()
    }

    pub fn gpu_vendor(&self) -> pb::GpuVendor {
        self.gpus.vendor()
    }

    /// Claims devices for a share's ranks of world 0. Returns the claim and each rank's devices. The
    /// list is empty if the ranks are not bound and the node has no GPUs.
    pub fn allocate(
        &self,
        id: AttemptId,
        node: &NodeName,
        assign: &pb::Assign,
    ) -> Result<(DeviceClaim, Vec<pb::RankDevices>), DeviceError> {
        let Some(spec) = &assign.spec else { return Ok(Default::default()) };
        if is_unbound(spec) && spec.limits.is_none_or(|it| it.gpus == 0) && !self.has_gpus() {
            return Ok(Default::default());
        }
        let ranks: Vec<u32> =
            assign.plan.iter().flat_map(|plan| plan::ranks_of(plan, assign.share)).collect();
        let shares_host = assign.ranks_on_host as usize > ranks.len();
        self.spawns().insert(id, SpawnDevices::new(node, assign.share, spec, shares_host));
        // A share that a spawn added has no ranks yet.
        if ranks.is_empty() {
            return Ok(Default::default());
        }
        self.allocate_world(
            id,
            node.as_str(),
            spec,
            &DeviceRequest::new(spec, 0, ranks, shares_host),
        )
    }

    /// Takes back what an earlier agent recorded of a share.
    pub fn restore(&self, id: AttemptId, claim: DeviceClaim, spawns: Option<SpawnDevices>) {
        let spawned = spawns.iter().flat_map(SpawnDevices::claims);
        let all = spawned.chain([(0, claim)]).map(|(world, claim)| ((id, world), claim));
        self.claims().extend(all);
        self.spawns().extend(spawns.map(|spawns| (id, spawns)));
    }

    /// Frees all of a share's devices.
    pub fn free(&self, id: AttemptId) {
        self.spawns().remove(&id);
        self.claims().retain(|(share, _), _| *share != id);
    }

    /// Claims devices among the CPUs that the agent may use now, and adds the headings that the job has
    /// asked for.
    fn allocate_world(
        &self,
        id: AttemptId,
        node: &str,
        spec: &pb::JobSpec,
        request: &DeviceRequest<'_>,
    ) -> Result<(DeviceClaim, Vec<pb::RankDevices>), DeviceError> {
        let cpus = match (!is_unbound(spec)).then(|| topology::allowed(cpu_map::names_caches(spec)))
        {
            // A binding that nobody asked for must not fail the job.
            Some(Err(_)) if cpu_map::is_default(spec) => Vec::new(),
            read => read.transpose()?.unwrap_or_default(),
        };
        let (claim, mut allocated) = self.allocate_from(&cpus, id, request)?;
        if let Some(map) = &spec.cpu_map {
            headings::add(&mut allocated, map, node, &request.ranks, &cpus);
        }
        Ok((claim, allocated))
    }

    fn allocate_from(
        &self,
        cpus: &[Cpu],
        id: AttemptId,
        request: &DeviceRequest<'_>,
    ) -> Result<(DeviceClaim, Vec<pb::RankDevices>), DeviceError> {
        let (limits, ranks) = (request.limits, request.ranks.len());
        let mut claims = self.claims();
        let (mut others, mut own_places) = (BTreeMap::<u32, CpuUse>::new(), BTreeSet::<u32>::new());
        for ((share, _), claim) in claims.iter() {
            for cpu in &claim.cpus {
                others.entry(*cpu).or_default().claims += 1;
            }
            for cpu in &claim.masked_cpus {
                others.entry(*cpu).or_default().masks += 1;
            }
            own_places.extend(claim.places.iter().filter(|_| *share == id));
        }
        let places: Vec<u32> = (0..).filter(|it| !own_places.contains(it)).take(ranks).collect();
        let choice = match request.choose_cpus(cpus, &others, &places) {
            // The mapping was written for world 0, so spawned ranks that do not fit it are left unbound.
            Err(_) if request.world > 0 => CpuChoice::default(),
            choice => choice.map_err(DeviceError::Mapping)?,
        };

        let (all, each) = (&self.gpus.names, limits.gpus as usize);
        let taken = |gpu: &String| claims.values().any(|claim| claim.gpus.contains(gpu));
        let free: Vec<String> = all.iter().filter(|gpu| !taken(gpu)).cloned().collect();
        let gpus = free
            .get(..ranks * each)
            .ok_or(DeviceError::Gpus { needed: ranks * each, free: free.len() })?;

        // Unless the node is the job's own, a rank that asked for no GPU is shown none.
        let of_rank = |rank: usize| pb::RankDevices {
            cpus: choice.masks.get(rank).cloned().unwrap_or_default(),
            gpus: self.has_gpus().then(|| match each {
                0 if self.shows_all_gpus => all.join(","),
                _ => gpus[rank * each..][..each].join(","),
            }),
            ..Default::default()
        };
        let allocated = (0..ranks).map(of_rank).collect();
        let masked: BTreeSet<u32> = choice.masks.into_iter().flatten().collect();
        let claim = DeviceClaim {
            cpus: choice.claimed,
            masked_cpus: masked.into_iter().collect(),
            gpus: gpus.to_vec(),
            places,
            ranks: request.ranks.clone(),
        };
        claims.insert((id, request.world), claim.clone());
        Ok((claim, allocated))
    }

    fn claims(&self) -> MutexGuard<'_, HashMap<(AttemptId, u32), DeviceClaim>> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn spawns(&self) -> MutexGuard<'_, HashMap<AttemptId, SpawnDevices>> {
        self.spawns.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether the job says nothing about its ranks' CPUs.
fn is_unbound(spec: &pb::JobSpec) -> bool {
    let limits = spec.limits.unwrap_or_default();
    limits.binding() == Binding::None && limits.rotation.is_none() && spec.cpu_map.is_none()
}

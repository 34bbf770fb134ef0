//! Allocates CPUs and GPUs to ranks, so that an agent's jobs do not use the same ones. The
//! coordinator only counts them; which ones a rank gets is decided here.

mod binding;
mod headings;
mod lists;
mod rotation;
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

/// What one share asks of the node's devices.
#[derive(Default)]
struct DeviceRequest<'a> {
    limits: pb::RankLimits,
    rule: Option<&'a Rule>,
    /// The share's ranks of world 0.
    ranks: Vec<u32>,
    /// Other agents on this host have ranks of the job too.
    shares_host: bool,
}

impl DeviceRequest<'_> {
    /// Chooses the CPUs of each rank, by the rule that the job has.
    fn choose_cpus(
        &self,
        cpus: &[Cpu],
        others: &BTreeMap<u32, CpuUse>,
    ) -> Result<CpuChoice, String> {
        let (limits, ranks) = (self.limits, self.ranks.len());
        match (self.rule, limits.rotation) {
            // Agents know nothing of each other, and would all take the same CPUs.
            (Some(Rule::Units(map)), _) if map.is_default && self.shares_host => {
                Ok(CpuChoice::default())
            }
            (Some(Rule::Units(map)), _) => unit_map::choose(cpus, others, map, ranks),
            (Some(Rule::Lists(lists)), _) => lists::choose(cpus, lists, &self.ranks),
            (None, Some(rotation)) => Ok(rotation::choose(cpus, rotation, ranks)),
            (None, None) if limits.binding() == Binding::None => Ok(CpuChoice::default()),
            (None, None) => {
                let reserved = limits.cpus.unwrap_or(1) as usize;
                Ok(binding::choose(cpus, others, limits.binding(), ranks, reserved))
            }
        }
    }
}

/// The devices that one share holds. An agent with a state directory records it.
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
}

/// The node's GPUs, and the CPUs and GPUs that each share holds.
pub struct Devices {
    gpus: Vec<String>,
    /// Whether ranks that ask for no GPU are shown all of them.
    pub shows_all_gpus: bool,
    claims: Mutex<HashMap<AttemptId, DeviceClaim>>,
}

impl Devices {
    /// Offers `gpus` GPUs. They take their names from `visible`, the agent's own device list as an
    /// outer scheduler sets it. If that list is too short, they are numbered from 0.
    pub fn new(gpus: u32, visible: &str) -> Self {
        let listed: Vec<&str> =
            visible.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        let gpus = match listed.get(..gpus as usize) {
            Some(named) => named.iter().map(|name| (*name).to_owned()).collect(),
            None => (0..gpus).map(|number| number.to_string()).collect(),
        };
        Self { gpus, shows_all_gpus: false, claims: Mutex::default() }
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty()
    }

    /// Claims devices for a share. Returns the claim and each rank's devices. The list is empty if
    /// the ranks are not bound and the node has no GPUs.
    pub fn allocate(
        &self,
        id: AttemptId,
        node: &NodeName,
        assign: &pb::Assign,
    ) -> Result<(DeviceClaim, Vec<pb::RankDevices>), DeviceError> {
        let Some(spec) = &assign.spec else { return Ok(Default::default()) };
        let limits = spec.limits.unwrap_or_default();
        let unbound = limits.binding() == Binding::None
            && limits.rotation.is_none()
            && spec.cpu_map.is_none();
        if unbound && limits.gpus == 0 && self.gpus.is_empty() {
            return Ok(Default::default());
        }
        let cpus = match (!unbound).then(|| topology::allowed(cpu_map::names_caches(spec))) {
            // A binding that nobody asked for must not fail the job.
            Some(Err(_)) if cpu_map::is_default(spec) => Vec::new(),
            read => read.transpose()?.unwrap_or_default(),
        };
        let ranks: Vec<u32> =
            assign.plan.iter().flat_map(|plan| plan::ranks_of(plan, assign.share)).collect();
        let request = DeviceRequest {
            limits,
            rule: spec.cpu_map.as_ref().and_then(|map| map.rule.as_ref()),
            shares_host: assign.ranks_on_host as usize > ranks.len(),
            ranks,
        };
        let (claim, mut allocated) = self.allocate_from(&cpus, id, &request)?;
        if let Some(map) = &spec.cpu_map {
            headings::add(&mut allocated, map, node, &request.ranks, &cpus);
        }
        Ok((claim, allocated))
    }

    /// Takes back a claim that an earlier agent made.
    pub fn restore(&self, id: AttemptId, claim: DeviceClaim) {
        self.claims().insert(id, claim);
    }

    /// Frees a share's devices. Call this as soon as its ranks are gone, because the coordinator
    /// then books them again.
    pub fn free(&self, id: AttemptId) {
        self.claims().remove(&id);
    }

    fn allocate_from(
        &self,
        cpus: &[Cpu],
        id: AttemptId,
        request: &DeviceRequest<'_>,
    ) -> Result<(DeviceClaim, Vec<pb::RankDevices>), DeviceError> {
        let (limits, ranks) = (request.limits, request.ranks.len());
        let mut claims = self.claims();
        let mut others = BTreeMap::<u32, CpuUse>::new();
        for claim in claims.values() {
            for cpu in &claim.cpus {
                others.entry(*cpu).or_default().claims += 1;
            }
            for cpu in &claim.masked_cpus {
                others.entry(*cpu).or_default().masks += 1;
            }
        }
        let choice = request.choose_cpus(cpus, &others).map_err(DeviceError::Mapping)?;

        let each = limits.gpus as usize;
        let taken = |gpu: &String| claims.values().any(|claim| claim.gpus.contains(gpu));
        let free: Vec<String> = self.gpus.iter().filter(|gpu| !taken(gpu)).cloned().collect();
        let gpus = free
            .get(..ranks * each)
            .ok_or(DeviceError::Gpus { needed: ranks * each, free: free.len() })?;

        // Unless the node is the job's own, a rank that asked for no GPU is shown none.
        let of_rank = |rank: usize| pb::RankDevices {
            cpus: choice.masks.get(rank).cloned().unwrap_or_default(),
            gpus: (!self.gpus.is_empty()).then(|| match each {
                0 if self.shows_all_gpus => self.gpus.join(","),
                _ => {
                    gpus.iter().skip(rank * each).take(each).cloned().collect::<Vec<_>>().join(",")
                }
            }),
            ..Default::default()
        };
        // A share that a spawn added has no ranks yet, and still needs to know of the GPUs.
        let allocated = (0..ranks.max(1)).map(of_rank).collect();
        let claim = claims.entry(id).or_default();
        claim.cpus.extend(choice.claimed);
        claim.masked_cpus.extend(choice.masks.into_iter().flatten().collect::<BTreeSet<_>>());
        claim.gpus.extend_from_slice(gpus);
        Ok((claim.clone(), allocated))
    }

    fn claims(&self) -> MutexGuard<'_, HashMap<AttemptId, DeviceClaim>> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

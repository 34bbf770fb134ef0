//! Allocates CPUs and GPUs to ranks, so that an agent's jobs do not use the same ones. The
//! coordinator only counts them; which ones a rank gets is decided here.

mod binding;
mod rotation;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use mpictl_common::ids::AttemptId;
use mpictl_common::units::count;
use mpictl_proto::v1::{self as pb, Binding};

use self::binding::CpuUse;
use self::topology::Cpu;

/// Why a share cannot have the devices that it asks for.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("cannot read the CPU topology for --bind-to: {0}")]
    Topology(#[from] io::Error),
    #[error("it needs {}, with {free} free", count(*needed, "GPU"))]
    Gpus { needed: usize, free: usize },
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
        limits: pb::RankLimits,
        ranks: usize,
    ) -> Result<(DeviceClaim, Vec<pb::RankDevices>), DeviceError> {
        let unbound = limits.binding() == Binding::None && limits.rotation.is_none();
        if unbound && limits.gpus == 0 && self.gpus.is_empty() {
            return Ok(Default::default());
        }
        let cpus = if unbound { Vec::new() } else { topology::allowed()? };
        self.allocate_from(&cpus, id, limits, ranks)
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
        limits: pb::RankLimits,
        ranks: usize,
    ) -> Result<(DeviceClaim, Vec<pb::RankDevices>), DeviceError> {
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
        let reserved = limits.cpus.unwrap_or(1) as usize;
        let choice = match limits.rotation {
            Some(rotation) => rotation::choose(cpus, rotation, ranks),
            None => binding::choose(cpus, &others, limits.binding(), ranks, reserved),
        };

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

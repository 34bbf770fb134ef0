//! Finds room for the worlds that `MPI_Comm_spawn` asks for.

use mpictl_common::capability::SPAWN_GPUS;
use mpictl_common::ids::{JobId, NodeName, UserName};
use mpictl_common::spec::{MAX_RANKS, MAX_WORLDS, Spec};
use mpictl_proto::v1 as pb;

use super::candidates::Basis;
use super::demand::Demand;
use super::{Decision, Snapshot, over_limit};
use crate::cluster::attempt::PendingSpawn;
use crate::cluster::resources::Resources;

/// A running job with spawns that wait for cores.
pub struct SpawningJob<'a> {
    pub id: JobId,
    pub spec: &'a Spec,
    pub owner: &'a UserName,
    pub pending: &'a [PendingSpawn],
    /// The nodes on which the attempt has lost a share, and which it cannot use again.
    pub lost_nodes: Vec<&'a NodeName>,
    /// How many worlds the attempt has had so far, and how many ranks in all.
    pub worlds: usize,
    pub ranks: u32,
    pub is_ending: bool,
    /// More nodes may join, so a spawn that the present ones could never hold still waits.
    pub awaits_nodes: bool,
}

/// Consecutive ranks of a new world on one node.
pub struct SpawnRun {
    pub node: NodeName,
    pub ranks: u32,
    pub booking: Resources,
}

impl Snapshot<'_> {
    /// Decides on a job's pending spawns. One that is to wait longer gets no decision.
    pub(super) fn place_spawns(&mut self, job: &SpawningJob<'_>) -> Vec<Decision> {
        let (mut worlds, mut ranks, mut decisions) = (job.worlds, job.ranks, Vec::new());
        for pending in job.pending {
            let refuse = |cause: String| Decision::RefuseSpawn(pending.request, cause);
            if job.is_ending {
                decisions.push(refuse("the job is ending".to_owned()));
                continue;
            }
            if worlds >= MAX_WORLDS || ranks + pending.ranks() > MAX_RANKS {
                decisions.push(refuse(format!(
                    "an attempt may have {MAX_WORLDS} worlds and {MAX_RANKS} ranks in all"
                )));
                continue;
            }
            let cores = Resources::of_rank(job.spec).times(pending.ranks()).cores;
            let fitted = match self.cores_left(job.owner).filter(|(left, _)| cores > *left) {
                Some((left, most)) => Err(over_limit(cores, left, most)),
                None => self.fit(job, &pending.spawn, Basis::Now),
            };
            match fitted {
                Ok(runs) => {
                    self.charge(job.owner, cores);
                    runs.iter().for_each(|run| self.promise(&run.node, run.booking));
                    (worlds, ranks) = (worlds + 1, ranks + pending.ranks());
                    decisions.push(Decision::Spawn(pending.request, runs));
                }
                Err(lacks_now) => {
                    let lacks_ever = self.fit(job, &pending.spawn, Basis::Ever).err();
                    let lacks = (lacks_ever.filter(|_| !job.awaits_nodes))
                        .or((self.now >= pending.give_up_at).then_some(lacks_now));
                    decisions.extend(lacks.map(|lacks| refuse(format!("it {lacks}"))));
                }
            }
        }
        decisions
    }

    /// Places each program of a spawn in turn, or says what one of them lacks.
    fn fit(
        &self,
        job: &SpawningJob<'_>,
        spawn: &pb::Spawn,
        basis: Basis,
    ) -> Result<Vec<SpawnRun>, String> {
        let capability = (job.spec.limits().gpus > 0).then_some(&SPAWN_GPUS);
        let mut candidates = self.candidates_with(capability, job.spec, job.owner, basis);
        // Without a hint, children stay on the hosts that the job named, if it named any.
        let named: Vec<_> = job.spec.layout().hosts.iter().map(|run| run.host.clone()).collect();
        let mut runs = Vec::new();
        for (index, app) in spawn.apps.iter().enumerate() {
            let hinted = spawn.hosts.get(index).filter(|list| !list.hosts.is_empty());
            let hosts = hinted.map_or(&named, |list| &list.hosts);
            let mut usable: Vec<usize> = match hosts[..] {
                [] => (0..candidates.nodes.len()).collect(),
                _ => hosts.iter().flat_map(|host| candidates.meant_by(host)).collect(),
            };
            usable.retain(|node| !job.lost_nodes.contains(&candidates.nodes[*node].name()));
            usable.sort_unstable();
            usable.dedup();
            let offers: Vec<_> = usable.iter().map(|&node| candidates.offers[node]).collect();
            let demand = Demand::of(job.spec).part(app.ranks);
            let Some(portions) = demand.place(&offers) else {
                let lacks = demand.shortfall(&offers, basis.describe());
                return Err(match hosts.is_empty() {
                    true => lacks,
                    false => format!("{lacks} on {}", hosts.join(", ")),
                });
            };
            for portion in portions {
                let index = usable[portion.offer];
                candidates.offers[index] = candidates.offers[index] - portion.booking;
                let node = candidates.nodes[index].name().clone();
                runs.push(SpawnRun { node, ranks: portion.ranks, booking: portion.booking });
            }
        }
        Ok(runs)
    }
}

//! Serves ranks' requests, and above all `MPI_Comm_spawn`. A spawn waits here until the scheduler
//! finds cores for it. Its caller is answered when every new rank has passed exec, or with an error.

use mpictl_common::host_names;
use mpictl_common::ids::JobId;
use mpictl_common::plan;
use mpictl_common::spec::Spec;
use mpictl_proto::v1::{self as pb, answer::Result as Reply, request::Kind};
use prost::Message;

use super::placement::Placement;
use super::world::{Spawned, World};
use super::{Attempt, RequestId};
use crate::cluster::caps::apps_overhead;
use crate::cluster::nodes::Nodes;
use crate::cluster::resources::Resources;
use crate::cluster::scheduler::SpawnRun;
use crate::cluster::{Part, Time};

/// The most that the programs, arguments and variables of an attempt's spawns may take together. Each
/// world is kept until the attempt ends.
const MAX_SPAWN_BYTES: usize = 256 << 20;

/// A spawn that waits for cores.
pub struct PendingSpawn {
    pub request: RequestId,
    pub spawn: pb::Spawn,
    pub give_up_at: Time,
}

impl PendingSpawn {
    /// Checks a spawn's programs by the same rules as a job's.
    pub fn check(&self, spec: &Spec) -> Result<(), String> {
        let (apps, timing) = (self.spawn.apps.clone(), spec.message().timing);
        let alone = pb::JobSpec { apps, timing, ..Default::default() };
        Spec::try_from(alone).map(drop).map_err(|error| error.to_string())
    }

    pub fn ranks(&self) -> u32 {
        self.spawn.apps.iter().fold(0, |sum, app| sum.saturating_add(app.ranks))
    }
}

impl Attempt {
    /// Takes in a request from a share. A new spawn is returned for the job to check and to queue.
    pub fn request(&mut self, share: u32, message: pb::Request) -> Option<(RequestId, pb::Spawn)> {
        let request = RequestId { share, number: message.number };
        if !self.requests.admit(request, message.settled_below) {
            return None;
        }
        match message.kind {
            Some(Kind::Spawn(spawn)) => {
                return Some((request, self.without_loopback(spawn, share)));
            }
            Some(Kind::Publish(names)) => self.requests.publish(request, names.names),
            Some(Kind::Lookup(lookup)) => self.requests.lookup(request, lookup),
            Some(Kind::Unpublish(names)) => self.requests.unpublish(request, &names.names),
            Some(Kind::Fetch(process)) => self.fetch(request, process.into()),
            None => self.requests.refuse(request, "this coordinator does not know that request"),
        }
        None
    }

    /// Replaces each host such as `localhost` with the node of the share that wrote it, unless a node
    /// of the attempt has that very name.
    fn without_loopback(&self, mut spawn: pb::Spawn, share: u32) -> pb::Spawn {
        let is_node = |host: &str| {
            self.shares.iter().any(|share| share.node.as_str().eq_ignore_ascii_case(host))
        };
        if let Some(parent) = self.shares.get(share as usize) {
            for host in spawn.hosts.iter_mut().flat_map(|list| &mut list.hosts) {
                if host_names::is_loopback(host) && !is_node(host) {
                    *host = parent.node.to_string();
                }
            }
        }
        spawn
    }

    /// Queues a spawn for the scheduler. Fails with the cause if the attempt holds too much already, or
    /// if one of its shares could not give the new ranks the GPUs that `spec` asks for.
    pub fn queue_spawn(&mut self, spawn: PendingSpawn, spec: &Spec) -> Result<(), String> {
        if spec.limits().gpus > 0
            && let Some(old) = self.shares.iter().find(|share| !share.spawns_with_gpus)
        {
            return Err(format!(
                "a job with --gpus-per-rank cannot spawn, since an older agent started it on node {}; \
                 upgrade that agent and run the job again",
                old.node
            ));
        }
        let waiting = self.spawns.iter().chain([&spawn]).map(|it| &it.spawn);
        let waiting = waiting.map(|it| it.encoded_len() + apps_overhead(&it.apps));
        if waiting.chain(self.worlds.iter().map(World::memory)).sum::<usize>() > MAX_SPAWN_BYTES {
            return Err(format!(
                "a job's spawns may take at most {} MiB in all",
                MAX_SPAWN_BYTES >> 20
            ));
        }
        self.spawns.push(spawn);
        Ok(())
    }

    pub fn pending_spawns(&self) -> &[PendingSpawn] {
        &self.spawns
    }

    /// How many ranks wait to be spawned.
    pub fn ranks_to_spawn(&self) -> u32 {
        self.spawns.iter().map(PendingSpawn::ranks).fold(0, u32::saturating_add)
    }

    /// How many worlds the attempt has had, and how many ranks in all.
    pub fn world_totals(&self) -> (usize, u32) {
        (self.worlds.len(), self.worlds.iter().map(|world| plan::size(&world.plan)).sum())
    }

    /// Answers a spawn with an error.
    pub fn refuse_spawn(&mut self, request: RequestId, cause: &str) {
        self.spawns.retain(|pending| pending.request != request);
        self.requests.refuse(request, cause);
    }

    /// Turns a pending spawn into a world on these nodes. A node that has no share yet is given one.
    pub fn spawn(
        &mut self,
        job: JobId,
        request: RequestId,
        runs: Vec<SpawnRun>,
        lease: Option<pb::Lease>,
        nodes: &mut Nodes,
    ) {
        let Some(index) = self.spawns.iter().position(|it| it.request == request) else { return };
        let pb::Spawn { parent, apps, preput, .. } = self.spawns.remove(index).spawn;
        let (mut counts, mut bookings) = (Vec::new(), Vec::new());
        for run in runs {
            let Some(node) = nodes.get(&run.node) else { continue };
            let number = node.share_of(job).unwrap_or_else(|| {
                self.shares.push(Placement { lease, ..Placement::new(node, Resources::default()) });
                self.shares.len() as u32 - 1
            });
            nodes.add_share(&run.node, job, number);
            nodes.book(&run.node, run.booking);
            self.booked = self.booked + run.booking;
            counts.push((number, run.ranks));
            bookings.push((number, run.booking));
        }
        let plan = plan::from_runs(self.worlds.len() as u32, counts);
        let announcement = pb::SpawnedWorld {
            plan: Some(plan.clone()),
            apps,
            preput,
            parent,
            ..Default::default()
        };
        let spawned = Spawned { announcement, bookings, request: Some(request) };
        self.add_world(World::new(plan, Some(spawned)));
    }

    /// Gives up a world that one node could not start, so that it is stopped on all of them. Returns
    /// the spawn that must be refused, unless it has had its answer.
    pub fn cancel_world(&mut self, world: u32) -> Option<RequestId> {
        let spawned = self.worlds.get_mut(world as usize)?.spawned.as_mut()?;
        let request = spawned.request.take()?;
        spawned.announcement.cancelled = true;
        self.changed_worlds.insert(Part::World(world));
        Some(request)
    }

    /// Answers the spawns whose worlds have started, and gives back what ended worlds had booked.
    pub fn note_worlds(&mut self, nodes: &mut Nodes) {
        let ranks_gone = self.ranks_gone_at().is_some();
        for world in &mut self.worlds {
            let has_ended = ranks_gone || world.has_ended();
            let Some(spawned) = &mut world.spawned else { continue };
            let share = |number: u32| self.shares.get(number as usize);
            let has_started = |(number, _)| {
                share(number).is_some_and(|share| share.worlds_dealt_with >= world.plan.world)
            };
            if let Some(request) =
                spawned.request.take_if(|_| plan::runs(&world.plan).all(has_started))
            {
                self.requests.answer(request, Some(Reply::SpawnedWorld(world.plan.world)));
                self.changed_worlds.insert(Part::World(world.plan.world));
            }
            if has_ended && !spawned.bookings.is_empty() {
                self.changed_worlds.insert(Part::World(world.plan.world));
                for (number, booking) in spawned.bookings.drain(..) {
                    if let Some(share) = share(number) {
                        nodes.unbook(&share.node, booking);
                        self.booked = self.booked - booking;
                    }
                }
            }
        }
    }
}

//! `MPI_Comm_spawn`: a new world on free cores, ahead of the queue, since its parents hold theirs
//! while they wait. The caller is answered when every new rank has passed exec, or with an error.

use std::time::Duration;

use mpictl_common::ids::{JobId, NodeName, ProcessId};
use mpictl_common::spec::{MAX_RANKS, Spec};
use mpictl_common::{plan, units::count};
use mpictl_proto::v1::{self as pb, answer::Result as Outcome, request::Kind};

use super::attempt::{Attempt, Share};
use super::job::{Job, Phase};
use super::market::Basis;
use super::placement::{Demand, Resources};
use super::requests::Asker;
use super::world::{Spawned, World};
use super::{Cluster, Effect, Time};

const MAX_WORLDS: usize = 10_000;
/// How long a spawn waits for cores without `--queue-timeout`: enough for the children of the last
/// one to finish exiting.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct PendingSpawn {
    asker: Asker,
    spawn: pb::Spawn,
    pub give_up_at: Time,
}

/// Consecutive ranks of the new world on one node.
type Run = (NodeName, u32, Resources);

impl Cluster {
    pub(super) fn request(&mut self, id: JobId, share: u32, request: pb::Request) {
        let patience = self.jobs.get(&id).and_then(|job| self.patience(&job.spec));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Phase::Placed(attempt) = &mut job.phase else { return };
        self.touched.insert(id);
        let asker = Asker { share, number: request.number };
        if !attempt.requests.admit(asker, request.settled_below) {
            return;
        }
        match request.kind {
            Some(Kind::Publish(names)) => attempt.requests.publish(asker, names.names),
            Some(Kind::Lookup(lookup)) => attempt.requests.lookup(asker, lookup),
            Some(Kind::Unpublish(names)) => attempt.requests.unpublish(asker, &names.names),
            Some(Kind::Fetch(process)) => attempt.fetch(asker, process.into()),
            Some(Kind::Spawn(spawn)) => match check(&job.spec, &spawn) {
                Ok(()) => {
                    let give_up_at = self.now + patience.unwrap_or(PATIENCE);
                    attempt.spawns.push(PendingSpawn { asker, spawn, give_up_at });
                    self.spawning.insert(id);
                    self.reschedule = true;
                }
                Err(cause) => job.refuse_spawn(asker, &cause),
            },
            None => attempt.requests.refuse(asker, "this coordinator does not know that request"),
        }
    }

    pub(super) fn place_spawns(&mut self) {
        for id in std::mem::take(&mut self.spawning) {
            let pending = self
                .jobs
                .get_mut(&id)
                .and_then(Job::placed)
                .map(|attempt| std::mem::take(&mut attempt.spawns));
            pending.into_iter().flatten().for_each(|spawn| self.place_spawn(id, spawn));
        }
    }

    fn place_spawn(&mut self, id: JobId, pending: PendingSpawn) {
        let Some(job) = self.jobs.get(&id) else { return };
        let Phase::Placed(attempt) = &job.phase else { return };
        let ranks: u32 = attempt.worlds.iter().map(|world| plan::size(&world.plan)).sum();
        let more: u32 = pending.spawn.apps.iter().map(|app| app.ranks).sum();
        let cause = if job.stop.is_some() || attempt.ranks_gone_at.is_some() {
            "the job is ending".to_owned()
        } else if attempt.worlds.len() >= MAX_WORLDS || ranks + more > MAX_RANKS {
            format!("an attempt may have {MAX_WORLDS} worlds and {MAX_RANKS} ranks in all")
        } else {
            let lacks = match self.fit(job, &pending.spawn, Basis::Now) {
                Ok(runs) => return self.add_world(id, pending, runs),
                Err(lacks) => lacks,
            };
            let hopeless = self
                .fit(job, &pending.spawn, Basis::Ever)
                .err()
                .filter(|_| self.patience(&job.spec).is_none());
            if hopeless.is_none() && self.now < pending.give_up_at {
                self.spawning.insert(id);
                return self.change(id, |job| {
                    if let Some(attempt) = job.placed() {
                        attempt.spawns.push(pending);
                    }
                });
            }
            format!("it {}", hopeless.unwrap_or(lacks))
        };
        self.change(id, |job| job.refuse_spawn(pending.asker, &cause));
    }

    fn fit(&self, job: &Job, spawn: &pb::Spawn, basis: Basis) -> Result<Vec<Run>, String> {
        let mut market = self.market(&job.spec, &job.owner, basis);
        // Without a hint, children stay on the hosts that the job named, if it named any.
        let named: Vec<_> = job.spec.layout().hosts.iter().map(|run| run.host.clone()).collect();
        let mut runs = Vec::new();
        for (index, app) in spawn.apps.iter().enumerate() {
            let hinted = spawn.hosts.get(index).filter(|list| !list.hosts.is_empty());
            let hosts = hinted.map_or(&named, |list| &list.hosts);
            let usable: Vec<usize> = (0..market.nodes.len())
                .filter(|&node| {
                    hosts.is_empty()
                        || hosts
                            .iter()
                            .any(|host| market.nodes[node].1.answers_to(market.nodes[node].0, host))
                })
                .collect();
            let offers: Vec<Resources> = usable.iter().map(|&node| market.offers[node]).collect();
            let demand = Demand::of(&job.spec).part(app.ranks);
            let Some(portions) = demand.place(&offers) else {
                let among = if hosts.is_empty() {
                    String::new()
                } else {
                    format!(" on {}", hosts.join(", "))
                };
                return Err(demand.shortfall(&offers, basis.describe()) + &among);
            };
            for portion in portions {
                let node = usable[portion.offer];
                market.offers[node] = market.offers[node] - portion.booking;
                runs.push((market.nodes[node].0.clone(), portion.ranks, portion.booking));
            }
        }
        Ok(runs)
    }

    fn add_world(
        &mut self,
        id: JobId,
        PendingSpawn { asker, spawn, .. }: PendingSpawn,
        runs: Vec<Run>,
    ) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let share_id = job.share_id();
        let Phase::Placed(attempt) = &mut job.phase else { return };
        let (mut counts, mut bookings) = (Vec::new(), Vec::new());
        for (name, ranks, booking) in runs {
            let Some(node) = self.nodes.get_mut(&name) else { continue };
            let number = *node.shares.entry(id).or_insert_with(|| {
                let share = Share::new(name, node.incarnation.clone(), Resources::default());
                attempt.shares.push(Share { enforcement: node.facts.enforcement(), ..share });
                attempt.shares.len() as u32 - 1
            });
            node.booked = node.booked + booking;
            counts.push((number, ranks));
            bookings.push((number, booking));
        }
        let plan = plan::from_runs(attempt.worlds.len() as u32, counts);
        let pb::Spawn { parent, apps, preput, .. } = spawn;
        let message =
            pb::SpawnedWorld { plan: Some(plan.clone()), apps, preput, parent, cancelled: false };
        attempt
            .add_world(World::new(plan, Some(Spawned { message, bookings, asker: Some(asker) })));
        let nodes = attempt.shares.iter().map(|share| share.node.clone()).collect();
        self.effects.push(Effect::AttemptPlaced(share_id, nodes));
        job.saving.dirty = true;
        self.touched.insert(id);
    }

    /// Answers the spawns that have started, and gives back what ended worlds had booked.
    pub(super) fn note_worlds(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Phase::Placed(attempt) = &mut job.phase else { return };
        for world in &mut attempt.worlds {
            let Some(spawned) = &mut world.spawned else { continue };
            let dealt_with = |(share, _)| {
                attempt
                    .shares
                    .get(share as usize)
                    .is_some_and(|share: &Share| share.worlds_dealt_with >= world.plan.world)
            };
            if let Some(asker) = spawned.asker.take_if(|_| plan::runs(&world.plan).all(dealt_with))
            {
                attempt.requests.answer(asker, Some(Outcome::SpawnedWorld(world.plan.world)));
            }
            if world.alive == 0 || attempt.ranks_gone_at.is_some() {
                for (share, booking) in spawned.bookings.drain(..) {
                    let node = attempt
                        .shares
                        .get(share as usize)
                        .and_then(|share| self.nodes.get_mut(&share.node));
                    node.into_iter().for_each(|node| node.booked = node.booked - booking);
                    self.reschedule = true;
                }
            }
        }
        job.saving.dirty |= std::mem::take(&mut attempt.requests.dirty);
    }
}

impl Job {
    /// A world that one node could not start is stopped on all of them.
    pub fn cancel_world(&mut self, world: u32, cause: &str) {
        let Some(attempt) = self.placed() else { return };
        let spawned =
            attempt.worlds.get_mut(world as usize).and_then(|world| world.spawned.as_mut());
        let Some((asker, message)) =
            spawned.and_then(|spawned| Some((spawned.asker.take()?, &mut spawned.message)))
        else {
            return;
        };
        message.cancelled = true;
        attempt.owe_all();
        self.refuse_spawn(asker, cause);
    }

    /// MPI libraries drop the cause of a failed spawn, so the user is told it as well.
    fn refuse_spawn(&mut self, asker: Asker, cause: &str) {
        self.placed().into_iter().for_each(|attempt| attempt.requests.refuse(asker, cause));
        self.notice(&format!("MPI_Comm_spawn failed: {cause}"));
    }
}

impl Attempt {
    fn fetch(&mut self, asker: Asker, process: ProcessId) {
        match self.worlds.get(process.world as usize).and_then(|world| world.share_of(process.rank))
        {
            Some(holder) => {
                self.requests.fetch(asker, holder, process);
                self.owed.insert(holder);
            }
            None => self.requests.refuse(asker, format!("there is no rank {process}")),
        }
    }

    /// In the spawns that are waiting for cores.
    pub fn ranks_to_spawn(&self) -> u32 {
        self.spawns
            .iter()
            .flat_map(|pending| &pending.spawn.apps)
            .fold(0, |sum, app| sum.saturating_add(app.ranks))
    }

    pub fn spawn_progress(&self) -> Option<String> {
        let ranks = count(self.ranks_to_spawn(), "rank");
        (!self.spawns.is_empty()).then(|| format!("MPI_Comm_spawn is waiting for room for {ranks}"))
    }
}

/// A spawn's programs are held to the same rules as a job's.
fn check(spec: &Spec, spawn: &pb::Spawn) -> Result<(), String> {
    if spec.limits().gpus > 0 {
        return Err("a job with --gpus-per-rank cannot spawn".to_owned());
    }
    let alone = pb::JobSpec {
        apps: spawn.apps.clone(),
        timing: spec.message().timing,
        ..Default::default()
    };
    Spec::try_from(alone).map(drop).map_err(|error| error.to_string())
}

//! Deals devices to the worlds that a share spawns, and frees each world's when its ranks have ended.
//!
//! The coordinator books a world's cores and GPUs again as soon as it hears of that end. So the agent
//! frees them before it passes the report on.

use mpictl_common::ids::{AttemptId, NodeName, ProcessId};
use mpictl_common::plan;
use mpictl_common::states::State;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::cpu_map::Rule;

use super::{DeviceClaim, DeviceRequest, Devices};

/// The devices of one share's spawned worlds, and what it takes to deal more. An agent with a state
/// directory records it, since the next agent is not sent the job again.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SpawnDevices {
    #[prost(string, tag = "1")]
    node: String,
    #[prost(uint32, tag = "2")]
    share: u32,
    /// Only the job's limits and its map of CPUs.
    #[prost(message, required, tag = "3")]
    spec: pb::JobSpec,
    #[prost(bool, tag = "4")]
    shares_host: bool,
    /// The last world that the share has been told of.
    #[prost(uint32, tag = "5")]
    last_world: u32,
    /// The worlds that have ranks here which are not known to have ended.
    #[prost(message, repeated, tag = "6")]
    worlds: Vec<LiveWorld>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct LiveWorld {
    #[prost(uint32, tag = "1")]
    world: u32,
    /// Its ranks here that are not known to have ended.
    #[prost(uint32, repeated, tag = "2")]
    ranks: Vec<u32>,
    #[prost(message, required, tag = "3")]
    claim: DeviceClaim,
    /// What the shepherd is told, each time that the coordinator repeats the world.
    #[prost(message, required, tag = "4")]
    dealt: pb::WorldDevices,
}

impl SpawnDevices {
    pub(super) fn new(node: &NodeName, share: u32, job: &pb::JobSpec, shares_host: bool) -> Self {
        // A rank file speaks only of world 0's ranks.
        let applies =
            |map: &&pb::CpuMap| !matches!(&map.rule, Some(Rule::Lists(it)) if !it.by_local_rank);
        let cpu_map = job.cpu_map.as_ref().filter(applies).cloned();
        let spec = pb::JobSpec { limits: job.limits, cpu_map, ..Default::default() };
        Self { node: node.to_string(), share, spec, shares_host, ..Self::default() }
    }

    /// Lists each world with its claim.
    pub(super) fn claims(&self) -> impl Iterator<Item = (u32, DeviceClaim)> {
        self.worlds.iter().map(|live| (live.world, live.claim.clone()))
    }
}

impl Devices {
    /// Returns the devices of a world's ranks in this share, and claims them if the world is new. Returns
    /// `None` if it has no ranks here, they have ended, or they need no devices.
    pub fn deal(&self, id: AttemptId, spawned: &pb::SpawnedWorld) -> Option<pb::WorldDevices> {
        let mut spawns = self.spawns();
        let (own, plan) = (spawns.get_mut(&id)?, spawned.plan.as_ref()?);
        if plan.world == own.last_world + 1 {
            own.last_world = plan.world;
            let ranks: Vec<u32> = plan::ranks_of(plan, own.share).collect();
            if ranks.is_empty() || spawned.cancelled {
                return None;
            }
            let request = DeviceRequest::new(&own.spec, plan.world, ranks, own.shares_host);
            let mut live = LiveWorld { world: plan.world, ..LiveWorld::default() };
            match self.allocate_world(id, &own.node, &own.spec, &request) {
                Ok(allocated) => (live.claim, live.dealt.ranks) = allocated,
                Err(error) => live.dealt.failure = error.to_string(),
            }
            live.ranks = request.ranks;
            own.worlds.push(live);
        }
        own.worlds.iter().find(|live| live.world == plan.world).map(|live| live.dealt.clone())
    }

    /// Frees the devices of the ranks that a report shows to have died, and of the worlds that have ended.
    /// World 0 keeps the rest until the share has no rank left. Returns whether a spawned world was freed.
    pub fn free_ended(&self, id: AttemptId, report: &pb::Report) -> bool {
        for ProcessId { world, rank } in report.deaths.iter().map(|death| death.process.into()) {
            self.claims().entry((id, world)).and_modify(|claim| claim.release_rank(rank));
        }
        let share_ended = report.state().is_final();
        if share_ended {
            self.claims().remove(&(id, 0));
        }
        let mut spawns = self.spawns();
        let Some(own) = spawns.get_mut(&id).filter(|it| !it.worlds.is_empty()) else {
            return false;
        };
        for ended in report.ranks.iter().filter(|rank| rank.state().is_final()) {
            let ProcessId { world, rank } = ended.process.into();
            if let Some(live) = own.worlds.iter_mut().find(|live| live.world == world) {
                live.ranks.retain(|other| *other != rank);
            }
        }
        // The end of a share says nothing about the worlds that its shepherd had yet to hear of.
        let has_ended = |live: &mut LiveWorld| {
            live.ranks.is_empty() || (share_ended && live.world <= report.spawned_worlds)
        };
        let ended: Vec<_> = own.worlds.extract_if(.., has_ended).collect();
        for live in &ended {
            self.claims().remove(&(id, live.world));
        }
        !ended.is_empty()
    }

    /// Returns what a later agent must know of a share's spawned worlds.
    pub fn spawn_record(&self, id: AttemptId) -> Option<SpawnDevices> {
        self.spawns().get(&id).cloned()
    }
}

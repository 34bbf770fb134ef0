//! One placed attempt of a job: its shares, their ranks, and the tallies that let a report about
//! one share be judged without looking at the others.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::{NodeName, ProcessId};
use mpictl_common::plan;
use mpictl_common::states::State;
use mpictl_common::verdict::{self, Culprit};
use mpictl_proto::v1::{self as pb, RankState, ShareState};

use super::Time;
use super::collectives::Collectives;
use super::placement::Resources;
use super::requests::Requests;
use super::spawn::PendingSpawn;
use super::world::World;

pub struct Attempt {
    pub shares: Vec<Share>,
    pub worlds: Vec<World>,
    pub collectives: Collectives,
    pub requests: Requests,
    /// Waiting for cores.
    pub spawns: Vec<PendingSpawn>,
    /// Shares whose node's link is down.
    pub suspects: BTreeSet<u32>,
    /// Shares that may be owed an order.
    pub owed: BTreeSet<u32>,
    /// Every share has run, whatever it does now.
    pub has_run: bool,
    /// When the last rank was known to be gone. Bookings are given back then.
    pub ranks_gone_at: Option<Time>,
    /// No next attempt may start before this, since a lost node has not confirmed its end.
    pub fence: Option<Time>,
    pub tally: Tally,
    /// The last milestone that every share has reached.
    pub cleared: pb::Milestone,
    wired_up: bool,
    unwired_warning: Option<String>,
}

/// How many shares have got at least this far.
#[derive(Default)]
pub struct Tally {
    pub running: usize,
    pub ended: usize,
    pub done: usize,
}

pub struct Share {
    pub node: NodeName,
    pub incarnation: String,
    pub booking: Resources,
    pub enforcement: pb::Enforcement,
    pub state: ShareState,
    /// Nothing more will come from it.
    pub done: bool,
    pub lost: bool,
    /// The node may have been sent its assignment.
    pub assigned: bool,
    /// Its node was already suspect when a rank elsewhere failed, and so may be the real cause.
    pub failed_first: bool,
    pub told: Told,
    /// The last world that has ranks here. The share cannot end before it has dealt with that one.
    pub last_world: u32,
    pub worlds_dealt_with: u32,
    pub milestone: pb::Milestone,
    pub transfer: pb::Transfer,
    pub ranks: BTreeMap<ProcessId, pb::RankStatus>,
}

/// What a share has been sent on its node's present link.
#[derive(Default)]
pub struct Told {
    pub stop: Option<pb::Stop>,
    pub suspended: Option<bool>,
    /// For each spawned world, whether it was cancelled.
    pub worlds: Vec<bool>,
    pub fetches: BTreeSet<ProcessId>,
    pub cleared: pb::Milestone,
}

impl Share {
    pub fn new(node: NodeName, incarnation: String, booking: Resources) -> Self {
        Self {
            node,
            incarnation,
            booking,
            enforcement: pb::Enforcement::default(),
            state: ShareState::Assigned,
            done: false,
            lost: false,
            assigned: false,
            failed_first: false,
            told: Told::default(),
            last_world: 0,
            worlds_dealt_with: 0,
            milestone: pb::Milestone::None,
            transfer: pb::Transfer::default(),
            ranks: BTreeMap::new(),
        }
    }
}

impl Attempt {
    pub fn new(shares: Vec<Share>, plan: pb::WorldPlan) -> Self {
        let mut attempt = Self {
            owed: BTreeSet::new(),
            shares,
            worlds: Vec::new(),
            collectives: Collectives::default(),
            requests: Requests::default(),
            spawns: Vec::new(),
            suspects: BTreeSet::new(),
            has_run: false,
            ranks_gone_at: None,
            fence: None,
            tally: Tally::default(),
            cleared: pb::Milestone::None,
            wired_up: false,
            unwired_warning: None,
        };
        attempt.add_world(World::new(plan, None));
        attempt
    }

    /// A share that had ended runs again if it is given ranks.
    pub fn add_world(&mut self, world: World) {
        for (number, ranks) in plan::runs(&world.plan) {
            let Some(share) = self.shares.get_mut(number as usize) else { continue };
            share.ranks.extend(ranks.map(|rank| {
                let process = ProcessId { world: world.plan.world, rank };
                (process, pb::RankStatus { process: Some(process.into()), ..Default::default() })
            }));
            share.last_world = world.plan.world;
            share.milestone = pb::Milestone::None;
            self.tally.done -= usize::from(std::mem::take(&mut share.done));
            if share.state.is_final() {
                share.state = ShareState::Running;
                self.tally.ended -= 1;
            }
        }
        self.worlds.push(world);
        self.owe_all();
    }

    pub fn share_mut(&mut self, number: u32) -> Option<&mut Share> {
        self.shares.get_mut(number as usize)
    }

    pub fn owe_all(&mut self) {
        self.owed.extend(0..self.shares.len() as u32);
    }

    /// Takes in ranks and state from a report. Neither ever moves backwards.
    pub fn update(&mut self, number: u32, report: &pb::Report) {
        let Some(share) = self.shares.get_mut(number as usize) else { return };
        for rank in &report.ranks {
            let process = ProcessId::from(rank.process);
            let Some(known) =
                share.ranks.get_mut(&process).filter(|known| !known.state().is_final())
            else {
                continue;
            };
            *known = pb::RankStatus { process: known.process, ..*rank };
            self.worlds
                .get_mut(process.world as usize)
                .into_iter()
                .for_each(|world| world.note(rank, number));
        }
        self.wired_up |= report.wired_up;
        if !report.unwired_warning.is_empty() {
            self.unwired_warning = Some(report.unwired_warning.clone());
        }
        share.worlds_dealt_with = share.worlds_dealt_with.max(report.spawned_worlds);
        let behind = report.spawned_worlds < share.last_world;
        share.transfer = report.transfer.unwrap_or_default();
        if !behind {
            share.milestone = share.milestone.max(report.milestone());
        }
        let state = if behind { report.state().min(ShareState::Running) } else { report.state() };
        self.raise(number, state, report.drained && state.is_final());
    }

    /// Given once, when every share has ended and none of them wired up.
    pub fn take_warning(&mut self) -> Option<String> {
        self.unwired_warning.take_if(|_| !self.wired_up && self.tally.ended == self.shares.len())
    }

    /// Ends a share that will report no more.
    pub fn cut_short(&mut self, number: u32) {
        let Some(share) = self.share_mut(number) else { return };
        let alive = |rank: &&mut pb::RankStatus| !rank.state().is_final();
        share.ranks.values_mut().filter(alive).for_each(|rank| rank.set_state(RankState::Killed));
        self.raise(number, ShareState::ErrorFinished, true);
    }

    /// The verdict on a rank that has exited while others wait in a barrier that it never entered.
    pub fn missed_barrier(&self) -> Option<pb::Verdict> {
        self.worlds.iter().find_map(|world| {
            let (process, number) = world.absentee()?;
            let share = self.shares.get(number as usize)?;
            let pid = share.ranks.get(&process)?.pid();
            Some(verdict::missed_barrier(Culprit { process, node: &share.node, pid }))
        })
    }

    fn raise(&mut self, number: u32, state: ShareState, done: bool) {
        let Some(share) = self.shares.get_mut(number as usize) else { return };
        if !share.state.is_final() && state > share.state {
            self.tally.running +=
                usize::from(share.state < ShareState::Running && state >= ShareState::Running);
            self.tally.ended += usize::from(state.is_final());
            share.state = state;
        }
        self.tally.done += usize::from(done && !share.done);
        share.done |= done;
    }
}

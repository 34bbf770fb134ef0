//! One placed attempt of a job: its shares, their ranks, and what it holds on its nodes.
//!
//! An attempt only keeps track. It finds faults and returns them, and its job has them judged.

mod barrier_data;
mod collectives;
mod deaths;
mod leader;
mod network;
mod news;
mod orders;
mod placement;
mod records;
mod requests;
mod results;
mod silence;
mod spawn;
mod status;
mod world;

use std::collections::BTreeSet;

use mpictl_common::ids::{JobId, NodeName, ProcessId};
use mpictl_common::plan;
use mpictl_common::states::State;
use mpictl_common::verdict::{self, Culprit};
use mpictl_proto::v1::{self as pb, Milestone, RankState, ShareState};

pub use self::barrier_data::{BarrierData, LargeResult};
use self::collectives::Collectives;
use self::deaths::Deaths;
pub use self::orders::Instructions;
use self::orders::SentOrders;
use self::placement::{Placement, Reporting};
pub use self::requests::RequestId;
use self::requests::Requests;
use self::results::{Results, ShareResults};
pub use self::spawn::PendingSpawn;
use self::world::World;
use super::nodes::{LinkState, Nodes};
use super::resources::Resources;
use super::scheduler::JobPlacement;
use super::{Part, Time};

/// Shares are known by their number, which is their index in the attempt. A method that is given an
/// unknown number does nothing.
pub struct Attempt {
    shares: Vec<Placement>,
    worlds: Vec<World>,
    progress: Progress,
    /// What its worlds have booked in all, until its ranks are gone.
    booked: Resources,
    /// A rank has started, or a share has ended without saying that none did.
    may_have_started: bool,
    /// Where the ranks can meet rank 0. It is absent until that is chosen.
    leader: Option<pb::Leader>,
    tally: Tally,
    results: Results,
    /// Shares whose node's link is down.
    unlinked: BTreeSet<u32>,
    /// Shares whose link was already down when the first failure came, and so may be its real cause.
    silent_first: BTreeSet<u32>,
    /// Shares whose ranks have written nothing for the job's `--stall-timeout`.
    quiet: BTreeSet<u32>,
    /// No next attempt may start before this, since a lost node has not confirmed its end.
    fence: Option<Time>,
    /// When the shares were told to stop, or one was told again on a new link.
    stop_sent_at: Option<Time>,
    wire_up: WireUp,
    /// Whether a share has said that it deletes files which its ranks made.
    discards_files: bool,
    deaths: Deaths,
    collectives: Collectives,
    requests: Requests,
    spawns: Vec<PendingSpawn>,
    sent: SentOrders,
    /// The worlds that have changed since the job's last write began.
    changed_worlds: BTreeSet<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Starting,
    /// Every share has started its ranks.
    Running,
    /// No rank is left, and the bookings have been given back. Output may still be on its way.
    RanksGone {
        at: Time,
        has_run: bool,
    },
}

/// Counts of shares, so that a report about one can be judged without looking at the others.
#[derive(Default)]
struct Tally {
    /// Shares that have started their ranks, including those that have ended since.
    started: usize,
    ended: usize,
    /// Shares that will report no more, including the lost ones.
    closed: usize,
    lost: usize,
}

/// Whether any rank has spoken PMI or PMIx.
enum WireUp {
    /// None has so far. The text is a warning for the user, in case none ever does.
    NotYet(Option<String>),
    Seen,
}

/// A value that is different after each change of an attempt that must be stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Revision {
    has_run: bool,
    lost_shares: usize,
    has_leader: bool,
    worlds: usize,
    requests: u64,
    cleared: Milestone,
}

/// Making an attempt, and what it holds on nodes.
impl Attempt {
    pub fn new(placement: JobPlacement, nodes: &Nodes) -> Self {
        let shares = placement.shares.iter();
        let shares =
            shares.filter_map(|(node, booking)| Some(Placement::new(nodes.get(node)?, *booking)));
        Self::with_shares(shares.collect(), placement.plan)
    }

    fn with_shares(shares: Vec<Placement>, plan: pb::WorldPlan) -> Self {
        let mut attempt = Self {
            shares,
            worlds: Vec::new(),
            progress: Progress::Starting,
            booked: Resources::default(),
            may_have_started: false,
            leader: None,
            tally: Tally::default(),
            results: Results::default(),
            unlinked: BTreeSet::new(),
            silent_first: BTreeSet::new(),
            quiet: BTreeSet::new(),
            fence: None,
            stop_sent_at: None,
            wire_up: WireUp::NotYet(None),
            discards_files: false,
            deaths: Deaths::default(),
            collectives: Collectives::default(),
            requests: Requests::default(),
            spawns: Vec::new(),
            sent: SentOrders::default(),
            changed_worlds: BTreeSet::new(),
        };
        attempt.add_world(World::new(plan, None));
        attempt
    }

    /// Books a new or a restored attempt on its nodes, and grants `lease` to the shares that have none.
    /// Returns the shares whose node has been lost since they were stored.
    pub fn book(
        &mut self,
        job: JobId,
        nodes: &mut Nodes,
        lease: Option<pb::Lease>,
    ) -> Vec<(u32, NodeName)> {
        let mut missing = Vec::new();
        for (number, share) in (0..).zip(&mut self.shares) {
            let node = nodes.get(&share.node);
            let link = node.map_or(LinkState::Lost, |node| node.link());
            share.enforcement = node.map_or(share.enforcement, |node| node.facts().enforcement());
            share.lease = share.lease.or(lease);
            if share.is_lost() {
                continue;
            }
            nodes.add_share(&share.node, job, number);
            match link {
                LinkState::Up => {}
                LinkState::Down => _ = self.unlinked.insert(number),
                LinkState::Lost => missing.push((number, share.node.clone())),
            }
        }
        self.bookings().for_each(|(node, booking)| nodes.book(node, booking));
        self.booked = self.bookings().map(|(_, booking)| booking).sum();
        missing
    }

    /// Notes that the attempt is running, once every share has really started its ranks.
    pub fn note_started(&mut self) {
        if self.progress == Progress::Starting
            && self.tally.started == self.shares.len()
            && self.shares.iter().all(|share| share.assigned && !share.is_lost())
        {
            self.progress = Progress::Running;
        }
    }

    /// Gives world 0's bookings back once every rank is gone. Returns the nodes whose share was given
    /// up without their word, and nothing on later calls.
    pub fn note_ranks_gone(&mut self, job: JobId, nodes: &mut Nodes, now: Time) -> Vec<NodeName> {
        if self.ranks_gone_at().is_some() || self.tally.ended < self.shares.len() {
            return Vec::new();
        }
        self.progress = Progress::RanksGone { at: now, has_run: self.has_run() };
        for share in &self.shares {
            nodes.unbook(&share.node, share.booking);
            if share.assigned && !share.is_lost() {
                nodes.await_epilog(&share.node, job, share.booking);
            }
        }
        let unconfirmed = self.shares.iter().filter(|share| share.is_lost() || !share.assigned);
        unconfirmed.map(|share| share.node.clone()).collect()
    }

    /// Takes the attempt off its nodes. Returns those that can be told now to tear their share down.
    pub fn leave_nodes(&self, job: JobId, nodes: &mut Nodes) -> Vec<NodeName> {
        let mut holders = Vec::new();
        for share in &self.shares {
            let linked = nodes.get(&share.node).is_some_and(|node| node.is_linked());
            if nodes.remove_share(&share.node, job) && share.assigned && linked {
                holders.push(share.node.clone());
            }
        }
        holders
    }

    /// Adds a world's ranks to their shares. A share that had ended runs again if it is given ranks.
    fn add_world(&mut self, mut world: World) {
        let first_new = self.worlds.last().map_or(0, |last| last.added_shares.end);
        let end = plan::runs(&world.plan).map(|(number, _)| number as usize + 1).max();
        world.added_shares = first_new..end.unwrap_or_default().max(first_new);
        self.changed_worlds.insert(Part::World(world.plan.world));
        for (number, ranks) in plan::runs(&world.plan) {
            let Some(share) = self.shares.get_mut(number as usize) else { continue };
            share.ranks.extend(ranks.map(|rank| {
                let process = ProcessId { world: world.plan.world, rank };
                (process, pb::RankStatus { process: Some(process.into()), ..Default::default() })
            }));
            share.last_world = world.plan.world;
            share.results = ShareResults::default();
            if share.reporting == Reporting::Done {
                share.reporting = Reporting::Open;
                self.tally.closed -= 1;
            }
            if share.state.is_final() {
                share.state = ShareState::Running;
                self.tally.ended -= 1;
            }
        }
        self.worlds.push(world);
    }
}

/// How far the attempt has got.
impl Attempt {
    /// Whether every share has started its ranks, whatever they have done since.
    pub fn has_run(&self) -> bool {
        matches!(self.progress, Progress::Running | Progress::RanksGone { has_run: true, .. })
    }

    /// When the last rank was known to be gone.
    pub fn ranks_gone_at(&self) -> Option<Time> {
        match self.progress {
            Progress::RanksGone { at, .. } => Some(at),
            Progress::Starting | Progress::Running => None,
        }
    }

    /// Whether ranks are running, and every share is known to have been quiet for the `--stall-timeout`.
    pub fn has_stalled(&self) -> bool {
        self.progress == Progress::Running
            && self.quiet.len() == self.shares.len()
            && self.lost_ranks_dead_at().is_none()
            && self.unlinked.is_empty()
            && self.shares.iter().any(|share| share.ranks.values().any(|it| !it.state().is_final()))
    }

    /// Whether no share will report any more.
    pub fn is_over(&self) -> bool {
        self.tally.closed == self.shares.len()
    }

    /// The earliest time for the next attempt, if a lost node may still run ranks of this one.
    pub fn fence(&self) -> Option<Time> {
        self.fence
    }

    pub fn lease_of(&self, number: u32) -> Option<pb::Lease> {
        self.share(number)?.lease
    }

    /// Whether a share may have been started, and is not known to be over.
    pub fn may_have_ranks(&self, number: u32) -> bool {
        self.share(number).is_some_and(Placement::takes_orders)
    }

    /// The node of a share whose report speaks of more worlds than the attempt has.
    pub fn node_with_unknown_world(&self, number: u32, report: &pb::Report) -> Option<NodeName> {
        let share = self.share(number)?;
        (report.spawned_worlds as usize >= self.worlds.len()).then(|| share.node.clone())
    }

    /// How many ranks world 0 started with.
    pub fn size(&self) -> u32 {
        self.worlds.first().map_or(0, |world| plan::size(&world.plan))
    }

    /// Whether the ranks run, every node that is not lost has its link, and no rank of world 0 is done.
    pub fn is_in_mid_run(&self) -> bool {
        self.progress == Progress::Running
            && self.unlinked.is_empty()
            && self.shares.iter().all(|share| {
                let is_done = |rank: &pb::RankStatus| {
                    !rank.died && matches!(rank.state(), RankState::Finalized | RankState::Finished)
                };
                !share.ranks_of(0).any(is_done)
            })
    }

    /// What the attempt has booked for world 0, on each of its nodes that is not lost.
    pub fn holdings(&self) -> impl Iterator<Item = (&NodeName, Resources)> {
        let shares = self.shares.iter().filter(|share| !share.is_lost());
        shares.filter(|it| it.ranks_of(0).next().is_some()).map(|it| (&it.node, it.booking))
    }

    /// What each of its worlds has booked on each node.
    pub fn bookings(&self) -> impl Iterator<Item = (&NodeName, Resources)> {
        let spawned = self.worlds.iter().flat_map(World::bookings);
        let spawned =
            spawned.filter_map(|(number, booking)| Some((self.node_of(*number)?, *booking)));
        self.shares.iter().map(|share| (&share.node, share.booking)).chain(spawned)
    }

    /// What the attempt holds in all. `None` once its ranks are gone.
    pub fn booked(&self) -> Option<Resources> {
        self.ranks_gone_at().is_none().then_some(self.booked)
    }

    /// Whether the user's program may have run, on any node.
    pub fn may_have_started(&self) -> bool {
        self.may_have_started || self.tally.lost > 0
    }

    /// How many ranks of all worlds are not known to have ended.
    pub fn ranks_alive(&self) -> u32 {
        self.worlds.iter().map(World::alive).sum()
    }

    /// Every rank of every world, as it was last reported.
    pub fn ranks(&self) -> impl Iterator<Item = &pb::RankStatus> {
        self.shares.iter().flat_map(|share| share.ranks.values())
    }

    pub fn node_of(&self, number: u32) -> Option<&NodeName> {
        self.share(number).map(|share| &share.node)
    }

    /// The node of each share, in order.
    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.shares.iter().map(|share| &share.node)
    }

    pub fn revision(&self) -> Revision {
        Revision {
            has_run: self.has_run(),
            lost_shares: self.tally.lost,
            has_leader: self.leader.is_some(),
            worlds: self.worlds.len(),
            requests: self.requests.revision(),
            cleared: self.results.cleared,
        }
    }

    /// The verdict on a rank that has exited while others wait in a barrier that it never entered.
    pub fn missed_barrier(&self) -> Option<pb::Verdict> {
        self.worlds.iter().find_map(|world| {
            let (process, number) = world.absentee()?;
            let share = self.share(number)?;
            let pid = share.ranks.get(&process)?.pid();
            Some(verdict::missed_barrier(Culprit { process, node: &share.node, pid }))
        })
    }

    fn share(&self, number: u32) -> Option<&Placement> {
        self.shares.get(number as usize)
    }
}

//! Keeps track of the ranks that an attempt goes on without.
//!
//! ```text
//! alive -> dead        its shepherd reports its death
//! alive -> presumed    its share is lost; from now on it does not count towards `--min-ranks`
//! presumed -> dead     the share's lease has run out
//! ```
//!
//! Only the dead are announced, and excused from collectives. Nothing here is stored: shepherds report their
//! deaths again, and the lost shares are known.

use std::collections::BTreeMap;

use mpictl_common::ids::{NodeName, ProcessId};
use mpictl_common::states::State;
use mpictl_proto::v1::{self as pb, Milestone, RankState, Reason};

use super::placement::Placement;
use super::world::World;
use super::{Attempt, RequestId};
use crate::cluster::Time;
use crate::cluster::nodes::Nodes;
use crate::cluster::resources::Resources;

#[derive(Default)]
pub struct Deaths {
    /// In the order in which shares are told.
    pub declared: Vec<pb::Death>,
    /// Each with its share.
    presumed: Vec<(u32, ProcessId)>,
    /// The shares whose node a provider is about to take, each with the verdict for that.
    warnings: BTreeMap<u32, pb::Verdict>,
}

impl Attempt {
    /// How many ranks the job still has. Those that have finished count, unless they were of a spawned
    /// world that is over.
    pub fn ranks_left(&self) -> u32 {
        self.worlds.iter().map(World::ranks_left).sum()
    }

    /// Remembers a provider's warning that it will take a share's node.
    pub fn note_warning(&mut self, number: u32, verdict: pb::Verdict) {
        self.deaths.warnings.insert(number, verdict);
    }

    /// If nodes are about to be taken, returns the verdict on one of them, and how many ranks would be left.
    pub fn after_warnings(&self) -> Option<(pb::Verdict, u32)> {
        let pending = || self.deaths.warnings.iter().filter(|(it, _)| self.may_have_ranks(**it));
        let (_, verdict) = pending().next()?;
        let at_stake = pending().flat_map(|(number, _)| self.at_stake(*number)).count() as u32;
        Some((verdict.clone(), self.ranks_left().saturating_sub(at_stake)))
    }

    /// Takes in a death that a share reports, before that rank's status. Returns whether it is new.
    pub fn note_death(&mut self, number: u32, death: &pb::Death) -> bool {
        let process = ProcessId::from(death.process);
        let rank = self.share(number).and_then(|share| share.ranks.get(&process));
        let is_new = rank.is_some_and(|rank| !rank.died && !rank.state().is_final());
        if is_new {
            self.worlds[process.world as usize].dead += 1;
            let reason = death.verdict.as_ref().map_or(Reason::RankExit, pb::Verdict::reason);
            self.declare(number, process, reason);
        }
        is_new
    }

    /// Whether the other shares could do without this one. They cannot before all have started, once
    /// results are being uploaded, or while ranks wait for spawned ones that have not reached `MPI_Init`.
    pub fn can_spare(&self, number: u32) -> bool {
        let is_awaited = |(process, rank): (&ProcessId, &pb::RankStatus)| {
            let has_started = |world: &World| world.spawned.iter().any(|it| it.request.is_none());
            rank.state() == RankState::Started && has_started(&self.worlds[process.world as usize])
        };
        self.has_run()
            && self.results.cleared == Milestone::None
            && self.share(number).is_some_and(|share| !share.ranks.iter().any(is_awaited))
    }

    /// Gives up the worlds that were still starting on a share. Returns the spawns that must be refused.
    pub fn cancel_worlds_on(&mut self, number: u32) -> Vec<RequestId> {
        let ranks = self.share(number).into_iter().flat_map(|share| share.ranks.keys());
        let mut worlds: Vec<u32> = ranks.map(|process| process.world).collect();
        worlds.dedup();
        worlds.into_iter().filter_map(|world| self.cancel_world(world)).collect()
    }

    /// Counts the ranks of a share that is about to be marked as lost as gone, and returns them.
    pub fn presume_dead(&mut self, number: u32) -> Vec<ProcessId> {
        let lost: Vec<_> = self.at_stake(number).collect();
        lost.iter().for_each(|process| self.worlds[process.world as usize].dead += 1);
        self.deaths.presumed.extend(lost.iter().map(|process| (number, *process)));
        lost
    }

    /// When the ranks that are presumed dead surely are.
    pub fn lost_ranks_dead_at(&self) -> Option<Time> {
        (!self.deaths.presumed.is_empty()).then(|| self.fence.unwrap_or_default())
    }

    /// Declares those ranks dead, and gives back what they had booked. One rank books `each`.
    pub fn declare_lost_ranks(&mut self, each: Resources, nodes: &mut Nodes) {
        for (number, process) in std::mem::take(&mut self.deaths.presumed) {
            self.declare(number, process, Reason::NodeLost);
            self.requests.fetched(number, process, None);
        }
        // The survivors may have been waiting for this news, and their silence counts from it.
        self.quiet.retain(|number| self.shares[*number as usize].is_lost());
        self.unbook_dead(each, nodes, Placement::is_lost);
    }

    /// Gives back what all dead ranks had booked, so that a spawn can have it. Until then the job keeps it.
    pub fn make_room_for_spawn(&mut self, each: Resources, nodes: &mut Nodes) {
        self.unbook_dead(each, nodes, |_| true);
    }

    /// The nodes on which a share was lost. The attempt cannot have a second one there.
    pub fn lost_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.shares.iter().filter(|it| it.is_lost()).take(self.tally.lost).map(|it| &it.node)
    }

    /// The ranks that the job loses with a share. Until a share has ended, that includes the ones which have
    /// finished, since their output and results may still be there.
    fn at_stake(&self, number: u32) -> impl Iterator<Item = ProcessId> {
        let ranks =
            self.share(number).filter(|it| it.is_open()).into_iter().flat_map(|it| &it.ranks);
        ranks.filter_map(|(process, rank)| {
            let world = &self.worlds[process.world as usize];
            let is_over = process.world > 0 && (world.is_cancelled() || world.has_ended());
            (!rank.died && !is_over).then_some(*process)
        })
    }

    fn declare(&mut self, number: u32, process: ProcessId, reason: Reason) {
        self.shares[number as usize].ranks.entry(process).and_modify(|rank| rank.died = true);
        let verdict = pb::Verdict { reason: reason.into(), ..Default::default() };
        self.deaths.declared.push(pb::Death {
            process: Some(process.into()),
            verdict: Some(verdict),
            outlived: true,
        });
        self.collectives.reconsider(number);
    }

    /// Cuts each booking on the chosen shares to what the ranks that are not dead need.
    fn unbook_dead(&mut self, each: Resources, nodes: &mut Nodes, chosen: fn(&Placement) -> bool) {
        if self.ranks_gone_at().is_some() {
            return;
        }
        let mut needs = BTreeMap::new();
        for world in self.worlds.iter_mut().filter(|world| world.dead > 0) {
            let number = world.plan.world;
            let mut cut = |share: &Placement, booking: &mut Resources| {
                let living = share.ranks_of(number).filter(|rank| !rank.died).count() as u32;
                // A spawn of several programs may have several bookings on one node.
                let need = needs.entry((number, share.node.clone())).or_insert(each.times(living));
                let kept = booking.zip(*need, u64::min);
                nodes.unbook(&share.node, *booking - kept);
                self.booked = self.booked - (*booking - kept);
                (*need, *booking) = (*need - kept, kept);
            };
            let Some(spawned) = &mut world.spawned else {
                for share in self.shares.iter_mut().filter(|share| chosen(share)) {
                    let mut booking = share.booking;
                    cut(share, &mut booking);
                    share.booking = booking;
                }
                continue;
            };
            for (share, booking) in &mut spawned.bookings {
                let share = self.shares.get(*share as usize).filter(|share| chosen(share));
                share.into_iter().for_each(|share| cut(share, booking));
            }
        }
    }
}

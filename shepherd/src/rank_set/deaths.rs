//! Lets the share go on without ranks that have died, here or on other nodes.
//!
//! A death here is acted on at once, and reported. The coordinator tells of the others, and stops the job if
//! too few ranks are left.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::ProcessId;
use mpictl_common::signal::Signal;
use mpictl_proto::v1::{self as pb, FailureKind, RankState, Reason};

use super::quiet::QuietClock;
use super::{Effect, RankEvent, RankSet};

#[derive(Debug, Default)]
pub(super) struct Deaths {
    /// The ranks of all shares that are known to be dead.
    known: BTreeSet<ProcessId>,
    /// Those that the coordinator has named, and so has gone on without.
    pub outlived: BTreeSet<ProcessId>,
    /// The worlds of which a rank here has connected through PMIx.
    pmix_worlds: BTreeSet<u32>,
    /// For each world, the first death here of a rank that had not connected so.
    before_joining: BTreeMap<u32, pb::Verdict>,
}

impl RankSet {
    /// Whether the job goes on without ranks that die.
    fn outlives_ranks(&self) -> bool {
        self.tolerated.contains(&FailureKind::RankEnded)
    }

    /// The pids of a world's live ranks that do not hear of deaths through PMIx.
    pub fn pids_without_pmix(&self, world: u32) -> impl Iterator<Item = u32> {
        self.ranks.pids_without_pmix(world)
    }

    /// Takes in what a rank has done, as a failure of the share or as a death if it is either.
    pub(super) fn hear_of_rank(
        &mut self,
        slot: usize,
        event: RankEvent,
        effects: &mut Vec<Effect>,
    ) {
        let Some(before) = self.ranks.status(slot) else { return };
        let world = ProcessId::from(before.process).world;
        self.deaths.pmix_worlds.extend((event == RankEvent::Joined).then_some(world));
        match self.ranks.apply(slot, event, self.is_stopped(), &self.node) {
            Some((FailureKind::RankEnded, verdict)) if self.outlives_ranks() => {
                self.take_death(slot, before, verdict, effects);
            }
            Some((_, verdict)) if self.outlives_ranks() && verdict.reason() == Reason::Oom => {
                self.ranks.blame_end_on(slot, verdict);
                effects.push(Effect::SignalRank(before.pid(), Signal::KILL));
            }
            Some((kind, verdict)) => self.fail(kind, verdict),
            None => {}
        }
        // The PMIx library excuses a rank from a fence only when it loses that rank's connection.
        if self.deaths.pmix_worlds.contains(&world)
            && let Some(verdict) = self.deaths.before_joining.remove(&world)
        {
            self.fail(FailureKind::Share, too_early(verdict));
        }
    }

    /// Takes in the coordinator's word of deaths.
    pub(super) fn hear_of_deaths(&mut self, order: pb::Deaths, effects: &mut Vec<Effect>) {
        effects.push(Effect::Committer(order.committer));
        self.deaths.outlived.extend(order.deaths.iter().map(|it| ProcessId::from(it.process)));
        self.announce(order.deaths, effects);
    }

    /// Takes in the death of a rank here. `before` is its last status while it lived.
    fn take_death(
        &mut self,
        slot: usize,
        before: pb::RankStatus,
        verdict: pb::Verdict,
        effects: &mut Vec<Effect>,
    ) {
        let world = ProcessId::from(before.process).world;
        // Its parents would wait for it for ever.
        if world > 0 && before.state() == RankState::Started {
            return self.fail(FailureKind::Share, too_early(verdict));
        }
        if !self.ranks.has_joined(slot) {
            self.deaths.before_joining.entry(world).or_insert_with(|| verdict.clone());
        }
        self.ranks.record_death(slot, verdict.clone());
        // What it leaves running could still speak to its peers in its name.
        effects.push(Effect::SignalRank(before.pid(), Signal::KILL));
        self.announce(
            vec![pb::Death { process: before.process, verdict: Some(verdict), outlived: false }],
            effects,
        );
    }

    /// Has the ranks here told of those deaths that are new, and a report sent at once.
    fn announce(&mut self, mut deaths: Vec<pb::Death>, effects: &mut Vec<Effect>) {
        deaths.retain(|death| self.deaths.known.insert(death.process.into()));
        self.reported = None;
        if !deaths.is_empty() {
            // The ranks may have been silent only because they waited for the dead.
            self.quiet.iter_mut().for_each(QuietClock::reset);
            effects.push(Effect::Deaths(deaths));
        }
    }
}

/// Words a death that the other ranks cannot outlive.
fn too_early(verdict: pb::Verdict) -> pb::Verdict {
    let message =
        format!("{}; the others cannot go on, since it never reached MPI_Init", verdict.message);
    pb::Verdict { message, ..verdict }
}

//! Which tasks to cut from a batch of offers, so that the coordinator can place the job on them.
//!
//! No offer is ever held. A plain job takes what it can from each batch. `--pack` and `--spread`
//! could be led astray by that, so they start only when the latest offers of all machines, taken
//! together, hold the whole job.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::offer::{Machine, Offer};
use super::plan::{Lack, Plan};

/// An index into the batch, and the ranks of one task.
pub type Pick = (usize, u32);

/// The offers to choose from. Each is from a machine that the job may use.
pub struct Candidates<'a> {
    pub plan: &'a Plan,
    pub batch: &'a [Offer],
    /// The latest offer of each machine, including those of the batch.
    pub seen: Vec<&'a Offer>,
    /// Offers have come round again, so `seen` is as complete as it will get.
    pub surveyed: bool,
}

/// The tasks to launch from one batch of offers.
#[derive(Default)]
pub struct Choice {
    pub picks: Vec<Pick>,
    /// The picks hold the whole job under another value of `--pack`, in place of the tasks it has.
    pub afresh: bool,
}

/// What is still open, as tasks are added.
#[derive(Clone)]
struct Tally<'a> {
    plan: &'a Plan,
    lack: Lack,
    /// The attribute of `--pack`, and the value that is being tried.
    pack: Option<(&'a str, &'a str)>,
    /// Under `--distinct-hosts`, the hosts that are taken.
    hosts: Option<BTreeSet<&'a str>>,
    spread: Option<Spread<'a>>,
}

/// Each value gets `each` units, and the first `extras` to ask get one more.
#[derive(Clone)]
struct Spread<'a> {
    key: &'a str,
    counts: BTreeMap<&'a str, u32>,
    each: u32,
    extras: u32,
}

impl<'a> Candidates<'a> {
    /// Chooses tasks for spawned ranks. `--pack`, `--spread` and `--distinct-hosts` do not apply to
    /// them.
    pub fn for_spawn(&self, lack: Lack) -> Choice {
        let tally = Tally { plan: self.plan, lack, pack: None, hosts: None, spread: None };
        Choice { picks: tally.deal(self.batch).0, afresh: false }
    }

    /// Chooses tasks for world 0. `held` gives the machine and the ranks of each task that it has
    /// already.
    pub fn for_job(&self, held: &[(&'a Machine, u32)]) -> Choice {
        let layout = self.plan.spec.layout();
        let pack_of = |machine: &'a Machine| {
            let key = layout.pack.as_deref()?;
            Some((key, machine.attribute(key)?))
        };
        let own = held.first().map(|(machine, _)| pack_of(machine));
        let packs = self.batch.iter().map(|offer| pack_of(&offer.machine));
        let packs: BTreeSet<_> =
            packs.map(|pack| (own.is_some_and(|it| it != pack), pack)).collect();
        let may_start_in_part = layout.spread.is_none() && (layout.pack.is_none() || own.is_some());
        let mut partial = Vec::new();
        for (afresh, pack) in packs {
            let Some(tally) = self.tally(pack, if afresh { &[] } else { held }) else { continue };
            let (picks, complete) = tally.clone().deal(self.batch);
            if complete {
                return Choice { picks, afresh };
            }
            if !afresh
                && partial.is_empty()
                && (may_start_in_part || tally.deal(self.seen.clone()).1)
            {
                partial = picks;
            }
        }
        Choice { picks: partial, afresh: false }
    }

    /// Works out what is still open beside the `held` tasks. Returns `None` while it is too early
    /// to tell which values to spread over.
    fn tally(
        &self,
        pack: Option<(&'a str, &'a str)>,
        held: &[(&'a Machine, u32)],
    ) -> Option<Tally<'a>> {
        let (plan, layout) = (self.plan, self.plan.spec.layout());
        let hosts = held.iter().map(|(machine, _)| machine.host.as_str());
        let hosts = layout.distinct_hosts.then(|| hosts.collect());
        let mut tally = Tally { plan, lack: plan.whole(), pack, hosts, spread: None };
        let mut counts = BTreeMap::new();
        for (machine, ranks) in held {
            let units = tally.lack.meet(*ranks);
            if let Some(value) = layout.spread.as_ref().and_then(|key| machine.attribute(key)) {
                *counts.entry(value).or_default() += units;
            }
        }
        let Some(key) = layout.spread.as_deref() else { return Some(tally) };

        let mut rooms = BTreeMap::<&str, u64>::new();
        for offer in self.seen.iter().filter(|offer| tally.admits(&offer.machine)) {
            let (value, room) = (offer.machine.attribute(key)?, plan.room(offer.free()));
            if room >= tally.lack.smallest() && !counts.contains_key(value) {
                *rooms.entry(value).or_default() += u64::from(room);
            }
        }
        let total = plan.whole().units();
        if !self.surveyed && counts.len() + rooms.len() < total as usize {
            return None;
        }
        // A value that turns up late is left out if the others already have too much for it.
        let mut new: Vec<&str> = rooms.keys().copied().collect();
        new.sort_by_key(|value| Reverse(rooms[value]));
        tally.spread = Some((0..=new.len()).rev().find_map(|taken| {
            let mut counts = counts.clone();
            counts.extend(new[..taken].iter().map(|value| (*value, 0)));
            Spread::new(key, counts, total)
        })?);
        Some(tally)
    }
}

impl<'a> Tally<'a> {
    fn admits(&self, machine: &Machine) -> bool {
        self.pack.is_none_or(|(key, value)| machine.attribute(key) == Some(value))
            && self.hosts.as_ref().is_none_or(|hosts| !hosts.contains(machine.host.as_str()))
    }

    /// Cuts tasks from `offers`, and says whether they leave nothing lacking. The roomiest offers
    /// go first, and each gets one task before any gets a second.
    fn deal(mut self, offers: impl IntoIterator<Item = &'a Offer>) -> (Vec<Pick>, bool) {
        let open = offers.into_iter().enumerate().filter(|(_, it)| self.admits(&it.machine));
        let mut open: Vec<_> = open.map(|(index, it)| (index, &*it.machine, it.free())).collect();
        open.sort_by_key(|(_, machine, free)| (Reverse(self.plan.room(*free)), &machine.host));
        let mut picks = Vec::new();
        while !open.is_empty() {
            open.retain_mut(|(index, machine, free)| {
                let Some(ranks) = self.add(machine, self.plan.room(*free)) else { return false };
                *free = free.less(self.plan.task(ranks));
                picks.push((*index, ranks));
                true
            });
        }
        (picks, self.lack.ranks() == 0)
    }

    /// Adds the largest task that is of use there, and returns its ranks.
    fn add(&mut self, machine: &'a Machine, room: u32) -> Option<u32> {
        let units = self.spread.as_ref().map_or(u32::MAX, |spread| spread.allows(machine));
        let ranks = self.lack.largest(room, units).filter(|_| self.admits(machine))?;
        let units = self.lack.meet(ranks);
        if let Some(spread) = &mut self.spread {
            spread.add(machine, units);
        }
        if let Some(hosts) = &mut self.hosts {
            hosts.insert(&machine.host);
        }
        Some(ranks)
    }
}

impl<'a> Spread<'a> {
    /// Divides `total` units among the values. Returns `None` if `counts` are already too uneven.
    fn new(key: &'a str, counts: BTreeMap<&'a str, u32>, total: u32) -> Option<Self> {
        let each = total.checked_div(counts.len() as u32)?;
        let above = counts.values().filter(|count| **count > each).count() as u32;
        let extras = (total % counts.len() as u32).checked_sub(above)?;
        counts.values().all(|count| *count <= each + 1).then_some(Self {
            key,
            counts,
            each,
            extras,
        })
    }

    fn allows(&self, machine: &Machine) -> u32 {
        let count = machine.attribute(self.key).and_then(|value| self.counts.get(value));
        count.map_or(0, |count| (self.each + self.extras.min(1)).saturating_sub(*count))
    }

    fn add(&mut self, machine: &Machine, units: u32) {
        let value = machine.attribute(self.key);
        if let Some(count) = value.and_then(|value| self.counts.get_mut(value)) {
            *count += units;
            self.extras -= u32::from(*count > self.each);
        }
    }
}

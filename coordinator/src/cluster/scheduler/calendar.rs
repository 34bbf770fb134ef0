//! Keeps room for the jobs that cannot start yet, so that later jobs can start without delaying them.
//!
//! A job gets a *reservation* at the first time at which the running jobs' timeouts and the earlier reservations
//! leave it room. Where no such time is known, it *claims* the most that it could take of each node, for good.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use mpictl_common::ids::NodeName;
use mpictl_common::spec::Spec;

use super::candidates::Candidates;
use super::demand::Demand;
use super::timeline::{NEVER, Timeline};
use super::{RunningJob, Snapshot};
use crate::cluster::Time;
use crate::cluster::resources::Resources;

/// How many starting times are tried for one job. After that it claims, from the last of them on.
const MAX_TRIES: usize = 32;
/// How much longer a job that has overrun its time is expected to take.
const OVERRUN: Duration = Duration::from_secs(1);

pub struct Calendar<'a> {
    now: Time,
    nodes: HashMap<&'a NodeName, Page>,
    /// The sum over the nodes, without claims. It is never too low, so it rules times out cheaply.
    total: Timeline,
    /// The start of the first reservation that has no end.
    first_endless: Option<Time>,
}

/// The future of one node.
struct Page {
    /// What the running jobs leave free.
    unbooked: Timeline,
    /// What the waiting jobs leave of that.
    unreserved: Timeline,
    is_awaited: bool,
}

/// What came of looking for a time to start a job.
pub enum Search {
    Reserved(Time),
    /// None was found. The job cannot start before this.
    NotBefore(Time),
}

impl<'a> Calendar<'a> {
    /// Begins with what is free now, and what the running jobs will give back.
    pub fn new(snapshot: &Snapshot<'a>, running: impl Iterator<Item = RunningJob>) -> Self {
        let now = snapshot.now;
        let kept = snapshot.nodes.iter().map(|node| (node.name().clone(), node.kept_for_epilogs()));
        let bookings = kept.filter(|(_, kept)| *kept != Resources::default()).collect();
        let mut ending: Vec<_> = running.chain([RunningJob { ends_at: now, bookings }]).collect();
        ending
            .iter_mut()
            .filter(|job| job.ends_at <= now)
            .for_each(|it| it.ends_at = now + OVERRUN);
        ending.sort_by_key(|job| job.ends_at);
        let free = |node| (node, snapshot.free_on(node));
        let free: Vec<_> = snapshot.nodes.iter().map(free).collect();
        let sum = free.iter().map(|(_, free)| *free).sum();
        let mut total = Timeline::new(now, sum);
        let timelines =
            free.into_iter().map(|(node, free)| (node.name(), Timeline::new(now, free)));
        let mut timelines: HashMap<_, _> = timelines.collect();
        for RunningJob { ends_at: at, bookings } in ending {
            for (node, booking) in bookings {
                timelines.get_mut(&node).into_iter().for_each(|it| it.release(at, booking));
                total.release(at, booking);
            }
        }
        let page =
            |unbooked: Timeline| Page { unreserved: unbooked.clone(), unbooked, is_awaited: false };
        Self {
            now,
            nodes: timelines.into_iter().map(|(node, it)| (node, page(it))).collect(),
            total,
            first_endless: None,
        }
    }

    /// Whether a node has a core that no waiting job needs now.
    pub fn has_spare_core(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|it| it.unreserved.least(self.now, self.now).cores > 0)
    }

    /// Whether a waiting job needs anything of a node.
    pub fn is_awaited(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|page| page.is_awaited)
    }

    /// Cuts the offers to what no waiting job needs before `until`.
    pub fn limit(&self, candidates: &mut Candidates<'_>, until: Time) {
        candidates.offers =
            self.pages(candidates).iter().map(|it| it.unreserved.least(self.now, until)).collect();
    }

    /// Takes in a job that starts now.
    pub fn book(&mut self, shares: &[(NodeName, Resources)], until: Time) {
        for (node, booking) in shares {
            self.total.take(self.now, until, *booking);
            if let Some(page) = self.nodes.get_mut(node) {
                page.unbooked.take(self.now, until, *booking);
                page.unreserved.take(self.now, until, *booking);
            }
        }
    }

    /// Reserves the first time at which a job fits for `length`. `tries` counts the placements that this takes.
    pub fn reserve(
        &mut self,
        spec: &Spec,
        length: Option<Duration>,
        candidates: &mut Candidates<'_>,
        tries: &mut usize,
    ) -> Search {
        let end_of = |start: Time| length.map_or(NEVER, |length| start + length);
        let pages = self.pages(candidates);
        let mut place = |offer: &dyn Fn(&Page) -> Resources| {
            *tries += 1;
            candidates.offers = pages.iter().map(|page| offer(page)).collect();
            candidates.place().ok()
        };
        let (need, mut from, mut found) = (Resources::least_of(spec), self.now, None);
        for turn in 0..MAX_TRIES {
            let Some(start) = self.total.first_gap(from, need, end_of) else {
                // A job that only waiting jobs keep out cannot start before one of them has.
                let last = self.total.times().last().copied().unwrap_or(self.now);
                let fits = |_: &Time| place(&|it| it.unbooked.least(last, last)).is_some();
                return Search::NotBefore(self.first_endless.filter(fits).unwrap_or(self.now));
            };
            found = place(&|page| page.unreserved.least(start, end_of(start)));
            from = start;
            if found.is_some() {
                break;
            }
            from = start + Duration::from_millis(1);
            if turn == 0 {
                // Without reservations a later time is never worse, so bisection finds a lower bound.
                let times = self.total.times();
                let is_too_early = |at: &Time| place(&|it| it.unbooked.least(*at, *at)).is_none();
                match times.get(times.partition_point(is_too_early)) {
                    Some(bound) => from = from.max(*bound),
                    None => return Search::NotBefore(self.now),
                }
            }
        }
        let Some(allotment) = found else { return Search::NotBefore(from) };
        if length.is_none() {
            self.first_endless = Some(self.first_endless.map_or(from, |first| first.min(from)));
        }
        for portion in allotment.portions {
            self.total.take(from, end_of(from), portion.booking);
            self.set_aside(
                candidates.nodes[portion.offer].name(),
                from,
                end_of(from),
                portion.booking,
            );
        }
        Search::Reserved(from)
    }

    /// Sets aside, from `from` on, the most that a job could take of each of these nodes. With `is_repeat`, one
    /// like it has claimed already, and the claim grows to what any number of them could take.
    pub fn claim(&mut self, spec: &Spec, candidates: &Candidates<'_>, from: Time, is_repeat: bool) {
        let (demand, each) = (Demand::of(spec), Resources::of_rank(spec));
        let (largest, smallest) =
            demand.fixed_shares().map_or((demand.ranks(), 1), |(_, most, fewest)| (most, fewest));
        let named = spec.layout().hosts.iter().flat_map(|run| candidates.meant_by(&run.host));
        let usable: BTreeSet<usize> = match spec.layout().hosts.is_empty() {
            true => (0..candidates.nodes.len()).collect(),
            false => named.collect(),
        };
        for node in usable.into_iter().map(|index| candidates.nodes[index]) {
            let room = demand.part(u32::MAX).room(node.capacity());
            let first = room.min(largest);
            if room >= smallest {
                let ranks = if is_repeat { room - first } else { first };
                self.set_aside(node.name(), from, NEVER, each.times(ranks));
            }
        }
    }

    fn set_aside(&mut self, node: &NodeName, from: Time, until: Time, amount: Resources) {
        if let Some(page) = self.nodes.get_mut(node) {
            page.unreserved.take(from, until, amount);
            page.is_awaited = true;
        }
    }

    fn pages(&self, candidates: &Candidates<'_>) -> Vec<&Page> {
        candidates.nodes.iter().filter_map(|node| self.nodes.get(node.name())).collect()
    }
}

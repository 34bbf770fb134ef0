//! Goes through the waiting jobs in order. Each starts if it fits without delaying one ahead of it, and
//! otherwise has room kept for it in the [`Calendar`].

use std::collections::{HashMap, HashSet};

use mpictl_common::ids::{JobId, UserName};
use mpictl_common::plan;
use mpictl_common::spec::Spec;

use super::calendar::{Calendar, Search};
use super::candidates::Basis;
use super::elastic::{if_gathered, within_cores};
use super::timeline::NEVER;
use super::{
    Decision, JobPlacement, Obstacle, RunningJob, Shape, Snapshot, WaitingJob, over_limit,
};
use crate::cluster::Time;
use crate::cluster::resources::Resources;

/// Bounds the work that one pass spends on jobs that do not start: placements tried, times nodes. Past half
/// of it jobs only claim, and past all of it the rest of the queue waits.
const MAX_WORK: usize = 400_000;
/// The least and the most placements that this allows, whatever the number of nodes.
const TRIES: (usize, usize) = (64, 2048);

/// What a pass is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It stops as soon as no further job could start.
    Start,
    /// It goes on, to find when the waiting jobs will start.
    Forecast,
}

/// What a pass has found for jobs of one shape.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Finding {
    ClaimedOnce,
    /// They need a draining node, or have claimed all that they could use. None can start.
    Settled,
}

pub struct Pass<'a, 'j, R> {
    pub snapshot: Snapshot<'a>,
    pub decisions: Vec<(JobId, Decision)>,
    /// A job or a spawn waits for busy nodes.
    pub is_contended: bool,
    purpose: Purpose,
    running: R,
    /// The jobs with a known end that this pass has started before it had a calendar.
    started: Vec<RunningJob>,
    calendar: Option<Calendar<'a>>,
    findings: HashMap<Shape, Finding>,
    /// The users who have a job that waits for their own cores. Their later jobs must not pass it.
    at_limit: HashSet<&'j UserName>,
    tries: usize,
    max_tries: usize,
}

impl<'a, 'j, R: Iterator<Item = RunningJob>> Pass<'a, 'j, R> {
    pub fn new(snapshot: Snapshot<'a>, purpose: Purpose, running: R) -> Self {
        let max_tries = (MAX_WORK / snapshot.nodes.count().max(1)).clamp(TRIES.0, TRIES.1);
        Self {
            snapshot,
            decisions: Vec::new(),
            is_contended: false,
            purpose,
            running,
            started: Vec::new(),
            calendar: None,
            findings: HashMap::new(),
            at_limit: HashSet::new(),
            tries: 0,
            max_tries,
        }
    }

    /// Decides on the jobs, and reads no more of them than it must.
    pub fn serve(&mut self, waiting: impl Iterator<Item = WaitingJob<'j>>) {
        let mut waiting = waiting.peekable();
        while let Some(job) = waiting.next() {
            if self.findings.get(&job.shape) == Some(&Finding::Settled)
                || self.at_limit.contains(job.owner)
            {
                continue;
            }
            let has_followers = waiting.peek().is_some();
            let Some(spec) = self.allowed_size(&job, self.is_contended || has_followers) else {
                continue;
            };
            if self.try_start(&job, &spec) {
                continue;
            }
            self.tries += 1;
            if self.needs_draining_node(&job, &spec) {
                self.findings.insert(job.shape, Finding::Settled);
            } else {
                self.is_contended = true;
                if self.purpose == Purpose::Start && !(has_followers && self.has_spare_core()) {
                    return;
                }
                self.keep_room(&job, &spec);
            }
            if self.tries >= self.max_tries {
                self.is_contended = true;
                return;
            }
        }
    }

    /// Returns the job at the largest size that it may have. `None` if its user's limit allows it none.
    fn allowed_size(&mut self, job: &WaitingJob<'j>, others_wait: bool) -> Option<Spec> {
        let least = job.spec.layout().min_nodes();
        let capped =
            job.grows_from.filter(|_| others_wait).map(|it| job.spec.on_nodes(it.max(least)));
        let spec = capped.as_ref().unwrap_or(job.spec);
        let Some((left, most)) = self.snapshot.cores_left(job.owner) else {
            return Some(spec.clone());
        };
        let need = Resources::least_of(spec).cores;
        if need <= left {
            return Some(within_cores(spec, left));
        }
        // The limit may have been lowered since the job came. It must not hold up its user's other jobs.
        if need <= most {
            self.at_limit.insert(job.owner);
        } else {
            self.findings.insert(job.shape, Finding::Settled);
        }
        let text = over_limit(need, left, most);
        self.decisions.push((job.id, Decision::Wait(Obstacle::OwnLimit(text))));
        None
    }

    /// Starts the job if it can start now, and returns whether it does.
    fn try_start(&mut self, job: &WaitingJob<'j>, spec: &Spec) -> bool {
        // An elastic job would start without the nodes that it has only just left.
        let awaits_epilog = || self.snapshot.nodes.iter().any(|node| node.owes_epilog_for(job.id));
        if job.is_delayed || (spec.node_range().is_some() && awaits_epilog()) {
            return false;
        }
        let until = job.length.map_or(NEVER, |length| self.snapshot.now + length);
        let mut candidates = self.snapshot.candidates_for(job, spec, Basis::Now);
        let mut placed = candidates.placement().and_then(|it| if_gathered(job, it));
        if let (Ok(_), Some(calendar)) = (&placed, &self.calendar) {
            // Its ranks would run on cores that they do not book.
            if spec.layout().oversubscribe {
                candidates.leave_out("awaited", |node| calendar.is_awaited(node));
            }
            calendar.limit(&mut candidates, until);
            placed = candidates.placement();
            if placed.is_err() {
                return false;
            }
        }
        let decision = match placed {
            Ok(placement) => self.start(job, spec, placement, until),
            Err(shortfall) => Decision::Wait(Obstacle::BusyNodes(shortfall)),
        };
        let starts = matches!(decision, Decision::Start(_));
        self.decisions.push((job.id, decision));
        starts
    }

    fn start(
        &mut self,
        job: &WaitingJob<'j>,
        spec: &Spec,
        placement: JobPlacement,
        until: Time,
    ) -> Decision {
        placement.shares.iter().for_each(|(node, booking)| self.snapshot.promise(node, *booking));
        let ranks = plan::size(&placement.plan);
        self.snapshot.charge(job.owner, Resources::of_rank(spec).times(ranks).cores);
        match &mut self.calendar {
            Some(calendar) => calendar.book(&placement.shares, until),
            None if until == NEVER => {}
            None => {
                self.started
                    .push(RunningJob { ends_at: until, bookings: placement.shares.clone() });
            }
        }
        Decision::Start(placement)
    }

    /// Whether the job must wait for a node to be put back in service. Such a job holds up nobody.
    fn needs_draining_node(&self, job: &WaitingJob<'j>, spec: &Spec) -> bool {
        self.snapshot.nodes.iter().any(|node| node.is_draining())
            && self.snapshot.candidates_for(job, spec, Basis::InService).place().is_err()
    }

    fn has_spare_core(&self) -> bool {
        let mut nodes = self.snapshot.nodes.iter().filter(|it| it.is_linked() && !it.is_draining());
        nodes.any(|node| match &self.calendar {
            Some(calendar) => calendar.has_spare_core(node.name()),
            None => self.snapshot.free_on(node).cores > 0,
        })
    }

    /// Gives the job a reservation, or else a claim.
    fn keep_room(&mut self, job: &WaitingJob<'j>, spec: &Spec) {
        self.snapshot.charge(job.owner, Resources::least_of(spec).cores);
        let now = self.snapshot.now;
        let calendar = self.calendar.get_or_insert_with(|| {
            Calendar::new(&self.snapshot, self.running.by_ref().chain(self.started.drain(..)))
        });
        let mut candidates = self.snapshot.candidates_for(job, spec, Basis::InService);
        // When a delayed job starts is not known, and one that oversubscribes takes whatever is free then.
        let is_planned =
            !job.is_delayed && !spec.layout().oversubscribe && self.tries < self.max_tries / 2;
        let search = match is_planned {
            true => calendar.reserve(spec, job.length, &mut candidates, &mut self.tries),
            false => Search::NotBefore(now),
        };
        self.tries += 2;
        match search {
            Search::Reserved(at) if self.purpose == Purpose::Forecast => {
                self.decisions.push((job.id, Decision::Expect(at)));
            }
            Search::Reserved(_) => {}
            Search::NotBefore(at) if at > now => calendar.claim(spec, &candidates, at, false),
            Search::NotBefore(_) => {
                let is_repeat = self.findings.contains_key(&job.shape);
                calendar.claim(spec, &candidates, now, is_repeat);
                let finding = if is_repeat { Finding::Settled } else { Finding::ClaimedOnce };
                self.findings.insert(job.shape, finding);
            }
        }
    }
}

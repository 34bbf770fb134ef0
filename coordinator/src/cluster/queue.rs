//! Lists what waits for nodes, in the order that it is to be served, and remembers whether the scheduler has
//! seen the list as it is now.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};
use std::time::Duration;

use mpictl_common::ids::{JobId, UserName};

use super::Time;
use super::users::ADVANCE_SECONDS;

/// A job that has waited this long may be put at the front, so that none starves behind better-placed ones.
pub const OVERDUE_AFTER: Duration = Duration::from_secs(86_400);
/// Only one job is put there in this time, or a long queue would fall back to order of arrival.
const PROMOTION_INTERVAL: Duration = Duration::from_secs(3600);
const PROMOTED: Reverse<i32> = Reverse(i32::MAX);

/// A job's place in the order of arrival. It keeps that place when it restarts, and an array's members share
/// the array's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival(u64, u32);

impl Arrival {
    pub fn of_member(self, index: u32) -> Self {
        Self(self.0, index)
    }
}

/// What the queue knows of a waiting job.
pub struct Ticket {
    pub job: JobId,
    pub owner: UserName,
    pub priority: Reverse<i32>,
    pub cores: u64,
    pub since: Time,
}

/// One user's waiting jobs in order, each with its cores.
type Line = BTreeMap<(Reverse<i32>, Arrival), (JobId, u64)>;

#[derive(Default)]
pub struct Queue {
    arrivals: u64,
    waiting: BTreeMap<Arrival, Ticket>,
    lines: HashMap<UserName, Line>,
    next_promotion: Time,
    /// The jobs that have nodes.
    placed: BTreeSet<JobId>,
    /// Running jobs with a spawn that waits for cores.
    spawning: BTreeSet<JobId>,
    /// Running elastic jobs whose `--grow-after` has passed.
    growing: BTreeSet<JobId>,
    /// Jobs for which it is not yet known whether they could ever fit.
    unassessed: Vec<JobId>,
    /// The jobs that the last pass told what they lack.
    explained: BTreeSet<JobId>,
    changed: bool,
}

/// Waiting jobs.
impl Queue {
    pub fn next_arrival(&mut self) -> Arrival {
        self.arrivals += 1;
        Arrival(self.arrivals, 0)
    }

    pub fn add(&mut self, arrival: Arrival, ticket: Ticket) {
        self.add_unassessed(ticket.job);
        self.insert(arrival, ticket);
    }

    /// Has the scheduler find out whether a job could ever fit, though it may not be in line yet.
    pub fn add_unassessed(&mut self, job: JobId) {
        self.unassessed.push(job);
        self.changed = true;
    }

    /// Changes the priority of a job, if it waits.
    pub fn set_priority(&mut self, arrival: Arrival, priority: Reverse<i32>) {
        if let Some(ticket) = self.remove(arrival) {
            self.insert(arrival, Ticket { priority, ..ticket });
            self.changed = true;
        }
    }

    /// Notes that a job neither waits nor has nodes any more, which may let others start.
    pub fn withdraw(&mut self, arrival: Arrival, job: JobId) {
        self.changed |= self.remove(arrival).is_some();
        self.placed.remove(&job);
    }

    /// Notes that a job has nodes, and so does not wait.
    pub fn note_placed(&mut self, arrival: Arrival, job: JobId) {
        self.remove(arrival);
        self.placed.insert(job);
    }

    /// Converts the times at which restored jobs began to wait to this coordinator's clock.
    pub fn correct_times(&mut self, correct: impl Fn(Time) -> Time) {
        self.waiting.values_mut().for_each(|ticket| ticket.since = correct(ticket.since));
    }

    /// Puts the oldest overdue job at the front, if it is time for that.
    pub fn promote_overdue(&mut self, now: Time) {
        if now < self.next_promotion {
            return;
        }
        self.next_promotion = now + PROMOTION_INTERVAL;
        let is_overdue = |it: &Ticket| it.priority != PROMOTED && now >= it.since + OVERDUE_AFTER;
        if let Some((&arrival, _)) = self.waiting.iter().find(|(_, ticket)| is_overdue(ticket)) {
            self.set_priority(arrival, PROMOTED);
        }
    }

    /// The waiting jobs, in order of arrival.
    pub fn waiting(&self) -> impl Iterator<Item = JobId> {
        self.waiting.values().map(|ticket| ticket.job)
    }

    /// The waiting jobs by priority, then by their users' scores if there are any, and then by arrival. Each
    /// job adds to its user's score for those that follow it.
    pub fn in_order(
        &self,
        score: impl Fn(&UserName) -> Option<u64>,
    ) -> impl Iterator<Item = JobId> {
        let mut lines: Vec<_> = self.lines.values().map(BTreeMap::iter).collect();
        let mut take_head = move |line: usize, score: Option<u64>| {
            let (&(priority, arrival), &(job, cores)) = lines[line].next()?;
            Some(Reverse((priority, score, arrival, line, job, cores)))
        };
        let users = self.lines.keys().enumerate();
        let mut heads: BinaryHeap<_> =
            users.filter_map(|(line, user)| take_head(line, score(user))).collect();
        std::iter::from_fn(move || {
            let Reverse((_, score, _, line, job, cores)) = heads.pop()?;
            let score = score.map(|score| score.saturating_add(cores * ADVANCE_SECONDS));
            heads.extend(take_head(line, score));
            Some(job)
        })
    }

    /// How many members of an array wait.
    pub fn waiting_members(&self, array: Arrival) -> usize {
        self.waiting.range(array.of_member(0)..=array.of_member(u32::MAX)).count()
    }

    fn insert(&mut self, arrival: Arrival, ticket: Ticket) {
        let line = self.lines.entry(ticket.owner.clone()).or_default();
        line.insert((ticket.priority, arrival), (ticket.job, ticket.cores));
        self.waiting.insert(arrival, ticket);
    }

    fn remove(&mut self, arrival: Arrival) -> Option<Ticket> {
        let ticket = self.waiting.remove(&arrival)?;
        let line = self.lines.get_mut(&ticket.owner)?;
        line.remove(&(ticket.priority, arrival));
        if line.is_empty() {
            self.lines.remove(&ticket.owner);
        }
        Some(ticket)
    }
}

/// Running jobs.
impl Queue {
    pub fn placed(&self) -> impl Iterator<Item = JobId> {
        self.placed.iter().copied()
    }

    pub fn add_spawning(&mut self, job: JobId) {
        self.spawning.insert(job);
        self.changed = true;
    }

    pub fn retain_spawning(&mut self, still_waits: impl FnMut(&JobId) -> bool) {
        self.spawning.retain(still_waits);
    }

    pub fn spawning(&self) -> impl Iterator<Item = JobId> {
        self.spawning.iter().copied()
    }

    pub fn add_growing(&mut self, job: JobId) {
        self.growing.insert(job);
        self.changed = true;
    }

    pub fn retain_growing(&mut self, still_seeks: impl FnMut(&JobId) -> bool) {
        self.growing.retain(still_seeks);
    }

    pub fn growing(&self) -> impl Iterator<Item = JobId> {
        self.growing.iter().copied()
    }
}

/// What the scheduler has seen.
impl Queue {
    /// Makes the scheduler run, since a deadline has passed or the rules have changed.
    pub fn request_pass(&mut self) {
        self.changed = true;
    }

    /// Takes the jobs that were added since the last call.
    pub fn take_unassessed(&mut self) -> Vec<JobId> {
        std::mem::take(&mut self.unassessed)
    }

    /// Notes which jobs a pass has told what they lack. Returns those that only the pass before had told.
    pub fn replace_explained(&mut self, explained: BTreeSet<JobId>) -> BTreeSet<JobId> {
        &std::mem::replace(&mut self.explained, explained) - &self.explained
    }

    /// Whether the queue has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }
}

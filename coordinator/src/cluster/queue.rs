//! Lists what waits for nodes, and remembers whether the scheduler has seen the list as it is now.

use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::ids::JobId;

/// A job's place in the order of arrival. It keeps that place when it restarts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival(u64);

#[derive(Default)]
pub struct Queue {
    arrivals: u64,
    waiting: BTreeMap<Arrival, JobId>,
    /// Running jobs with a spawn that waits for cores.
    spawning: BTreeSet<JobId>,
    /// Running elastic jobs whose `--grow-after` has passed.
    growing: BTreeSet<JobId>,
    /// Waiting jobs for which it is not yet known whether they could ever fit.
    unassessed: Vec<JobId>,
    changed: bool,
}

impl Queue {
    pub fn next_arrival(&mut self) -> Arrival {
        self.arrivals += 1;
        Arrival(self.arrivals)
    }

    pub fn add(&mut self, arrival: Arrival, job: JobId) {
        self.waiting.insert(arrival, job);
        self.unassessed.push(job);
        self.changed = true;
    }

    /// Takes out a job that has ended, which may let the jobs behind it start.
    pub fn withdraw(&mut self, arrival: Arrival) {
        self.changed |= self.waiting.remove(&arrival).is_some();
    }

    /// Takes out a job that the scheduler has just placed.
    pub fn remove_placed(&mut self, arrival: Arrival) {
        self.waiting.remove(&arrival);
    }

    pub fn add_spawning(&mut self, job: JobId) {
        self.spawning.insert(job);
        self.changed = true;
    }

    pub fn retain_spawning(&mut self, still_waits: impl FnMut(&JobId) -> bool) {
        self.spawning.retain(still_waits);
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

    /// Notes that a deadline of something in the queue has passed, so the scheduler must run.
    pub fn deadline_passed(&mut self) {
        self.changed = true;
    }

    /// The waiting jobs, in order of arrival.
    pub fn waiting(&self) -> impl Iterator<Item = JobId> {
        self.waiting.values().copied()
    }

    pub fn spawning(&self) -> impl Iterator<Item = JobId> {
        self.spawning.iter().copied()
    }

    /// Takes the jobs that were added since the last call.
    pub fn take_unassessed(&mut self) -> Vec<JobId> {
        std::mem::take(&mut self.unassessed)
    }

    /// Whether the queue has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }
}

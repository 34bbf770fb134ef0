//! What is free of one node, or of all together, from now on.

use crate::cluster::Time;
use crate::cluster::resources::Resources;

/// A time that never comes.
pub const NEVER: Time = Time(u64::MAX);

/// Each step is what is free from its time until the next step's. The last lasts for ever.
#[derive(Clone)]
pub struct Timeline(Vec<(Time, Resources)>);

impl Timeline {
    pub fn new(now: Time, free: Resources) -> Self {
        Self(vec![(now, free)])
    }

    /// Frees an amount from `at` on. Calls must come in order of time, and before any other change.
    pub fn release(&mut self, at: Time, amount: Resources) {
        let last = self.split(at);
        self.0[last].1 = self.0[last].1 + amount;
    }

    /// Takes an amount for a span of time, or as much of it as is free.
    pub fn take(&mut self, from: Time, until: Time, amount: Resources) {
        let first = self.split(from);
        let end = if until == NEVER { self.0.len() } else { self.split(until).max(first) };
        self.0[first..end].iter_mut().for_each(|(_, free)| *free = *free - amount);
    }

    /// What is free throughout a span of time.
    pub fn least(&self, from: Time, until: Time) -> Resources {
        let first = self.step_at(from);
        let later = self.0[first + 1..].iter().take_while(|(at, _)| *at < until);
        later.fold(self.0[first].1, |least, (_, free)| least.zip(*free, u64::min))
    }

    /// Lists the times of the steps.
    pub fn times(&self) -> Vec<Time> {
        self.0.iter().map(|(at, _)| *at).collect()
    }

    /// Finds the first step at or after `from` at which `need` is free until `end_of` that step's time.
    pub fn first_gap(
        &self,
        from: Time,
        need: Resources,
        end_of: impl Fn(Time) -> Time,
    ) -> Option<Time> {
        let mut start = None;
        for (at, free) in &self.0[self.0.partition_point(|(at, _)| *at < from)..] {
            if start.is_some_and(|start| end_of(start) <= *at) {
                break;
            }
            start = (need - *free == Resources::default()).then(|| start.unwrap_or(*at));
        }
        start
    }

    fn step_at(&self, time: Time) -> usize {
        self.0.partition_point(|(at, _)| *at <= time).saturating_sub(1)
    }

    /// Makes a step begin at this time, and returns its index.
    fn split(&mut self, time: Time) -> usize {
        let index = self.step_at(time);
        if self.0[index].0 >= time {
            return index;
        }
        self.0.insert(index + 1, (time, self.0[index].1));
        index + 1
    }
}

//! Measures what a job books and uses, over all of its attempts.

use std::time::Duration;

use mpictl_common::units::millis;
use mpictl_common::usage;
use mpictl_proto::v1 as pb;

use super::Job;
use crate::cluster::attempt::Attempt;
use crate::cluster::resources::Resources;
use crate::cluster::{Context, Time};

/// `stored.proto` describes the first three fields.
#[derive(Default, Clone, Copy)]
pub(super) struct Meter {
    usage: pb::Usage,
    until: Time,
    run: Duration,
    /// What has been so since `until`. A restored job is taken to have been as it is now.
    reading: Option<Reading>,
    /// The cores that count against the job's user.
    charged: u64,
}

#[derive(Default, Clone, Copy)]
struct Reading {
    booked: Resources,
    is_running: bool,
}

impl Meter {
    pub fn new(stored: pb::StoredMeter) -> Self {
        let (usage, run) = (stored.usage.unwrap_or_default(), Duration::from_millis(stored.run_ms));
        Self { usage, until: Time(stored.until_ms), run, ..Self::default() }
    }

    pub fn stored(&self) -> pb::StoredMeter {
        pb::StoredMeter {
            usage: Some(self.usage),
            until_ms: self.until.0,
            run_ms: millis(self.run),
        }
    }

    pub fn correct_time(&mut self, correct: impl Fn(Time) -> Time) {
        self.until = correct(self.until);
    }

    /// Counts the time since the last call, and takes a new reading.
    fn advance(&mut self, reading: Reading, now: Time) {
        let last = self.reading.replace(reading).unwrap_or(reading);
        let passed = now.since(std::mem::replace(&mut self.until, now));
        let booked = Some(pb::ResourceTime {
            core_seconds: last.booked.cores as f64,
            memory_byte_seconds: last.booked.memory as f64,
            gpu_seconds: last.booked.gpus as f64,
        });
        usage::add(&mut self.usage, pb::Usage { booked, used: None }, passed.as_secs_f64());
        self.run += if last.is_running { passed } else { Duration::ZERO };
    }

    /// Adds what the ranks of an attempt have used. Each has `gpus`.
    fn close(&mut self, attempt: &Attempt, gpus: u32) {
        let seconds = std::mem::take(&mut self.run).as_secs_f64();
        let sum =
            |of: fn(&pb::RankStatus) -> u64| attempt.ranks().map(|it| of(it) as f64).sum::<f64>();
        let used = Some(pb::ResourceTime {
            core_seconds: sum(pb::RankStatus::cpu_ms) / 1000.0,
            memory_byte_seconds: sum(pb::RankStatus::peak_memory_bytes) * seconds,
            gpu_seconds: f64::from(attempt.size()) * f64::from(gpus) * seconds,
        });
        usage::add(&mut self.usage, pb::Usage { booked: None, used }, 1.0);
    }
}

impl Job {
    /// What the job has booked and used until now.
    pub fn usage(&self, now: Time) -> pb::Usage {
        let mut meter = self.meter;
        meter.advance(self.reading(), now);
        self.phase.attempt().into_iter().for_each(|it| meter.close(it, self.spec.limits().gpus));
        meter.usage
    }

    /// Brings the meter up to date. Call it whenever the job's bookings may have changed.
    pub(super) fn read_meter(&mut self, context: &mut Context) {
        self.meter.advance(self.reading(), context.now);
        self.charge_user(context);
    }

    /// Counts an attempt that is over.
    pub(super) fn meter_end_of(&mut self, attempt: &Attempt, context: &mut Context) {
        self.read_meter(context);
        self.meter.close(attempt, self.spec.limits().gpus);
    }

    /// Tells the user's account how many cores the job holds. Ranks that oversubscribe count in full.
    pub(super) fn charge_user(&mut self, context: &mut Context) {
        let oversubscribing = self.phase.attempt().filter(|_| self.spec.layout().oversubscribe);
        let ranks = oversubscribing.map_or(0, Attempt::ranks_alive);
        let least = Resources::of_rank(&self.spec).times(ranks).cores;
        let booked = self.phase.attempt().and_then(Attempt::booked);
        let cores = booked.map_or(0, |booked| booked.cores.max(least));
        let before = std::mem::replace(&mut self.meter.charged, cores);
        if before != cores {
            context.users.change_cores(&self.owner, before, cores, context.now);
        }
    }

    fn reading(&self) -> Reading {
        let attempt = self.phase.attempt();
        let reading =
            |it: &Attempt| Some(Reading { booked: it.booked()?, is_running: it.has_run() });
        attempt.and_then(reading).unwrap_or_default()
    }
}

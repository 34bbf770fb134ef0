//! Keeps the CPU and memory of jobs and ranks over time, in bounded memory. Nothing here is stored.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mpictl_common::ids::{JobId, ProcessId};
use mpictl_common::task;
use tokio::time::Instant;

use super::job::MAX_RANKS;
use crate::cluster::{Load, RunningJob, Time};
use crate::engine::EngineHandle;

/// The time between samples. With very many ranks it grows, so that sampling takes a hundredth of the time.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const COST_FACTOR: u32 = 100;

/// The most points in one series.
const MAX_POINTS: usize = 120;
/// The most points of one job's ranks together. A larger job has shorter series.
const MAX_RANK_POINTS: usize = 8 * MAX_RANKS;
/// The most points of all jobs, which take 12 bytes each. At the limit, the jobs that stopped running longest
/// ago lose theirs. If that is not enough, new jobs and ranks get none.
const MAX_TOTAL_POINTS: usize = 2 << 20;

/// The seconds since a job's first sample, the cores in use, and the bytes of memory.
pub type Point = (f32, f32, f32);

/// A handle to the samples. Clones share them.
#[derive(Clone, Default)]
pub struct Samples(Arc<Mutex<Histories>>);

#[derive(Default)]
struct Histories {
    jobs: HashMap<JobId, History>,
    /// Each job, under the time of its last sample.
    by_age: BTreeSet<(Time, JobId)>,
    /// The points that all series together have room for.
    reserved: usize,
}

struct History {
    first: Time,
    last: Time,
    whole: Series,
    ranks: HashMap<ProcessId, Series>,
}

/// Points that cover all samples so far. When it is full, each pair of points becomes one. A point has the
/// mean time and CPU of its samples, and their highest memory.
struct Series {
    points: Vec<Point>,
    /// An even number.
    limit: usize,
    /// How many samples make one point, and how many the last point has.
    stride: u32,
    in_last: u32,
}

impl Samples {
    /// Samples the running jobs for as long as the engine runs.
    pub fn start(engine: EngineHandle) -> Self {
        let samples = Self::default();
        task::spawn(samples.clone().keep_sampling(engine));
        samples
    }

    /// Returns the points of a job, and those of one of its ranks.
    pub fn of(&self, job: JobId, rank: Option<ProcessId>) -> (Vec<Point>, Vec<Point>) {
        let histories = self.lock();
        let Some(history) = histories.jobs.get(&job) else { return Default::default() };
        let of_rank = rank.and_then(|rank| history.ranks.get(&rank));
        (history.whole.points.clone(), of_rank.map(|it| it.points.clone()).unwrap_or_default())
    }

    async fn keep_sampling(self, engine: EngineHandle) {
        loop {
            let start = Instant::now();
            let Ok((now, jobs)) = engine.loads().await else { return };
            self.lock().add(now, &jobs);
            let interval = start.elapsed() * COST_FACTOR;
            tokio::time::sleep(interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)).await;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Histories> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Histories {
    /// Adds one sample of each running job that has been measured.
    fn add(&mut self, now: Time, jobs: &[RunningJob]) {
        // The running jobs are taken out first, so that making room drops none of them.
        let histories: Vec<_> = jobs.iter().map(|(job, _)| self.take(*job)).collect();
        let mut sampled = Vec::new();
        for ((job, loads), mut history) in jobs.iter().zip(histories) {
            if history.is_none() && !loads.is_empty() {
                let new = |whole| History { first: now, last: now, whole, ranks: HashMap::new() };
                history = self.new_series(MAX_POINTS).map(new);
            }
            if let Some(mut history) = history {
                self.add_to(&mut history, now, loads);
                sampled.push((*job, history));
            }
        }
        for (job, history) in sampled {
            self.by_age.insert((history.last, job));
            self.jobs.insert(job, history);
        }
    }

    fn add_to(&mut self, history: &mut History, now: Time, loads: &[(ProcessId, Load)]) {
        if loads.is_empty() {
            return;
        }
        let (seconds, mut sum) = (now.since(history.first).as_secs_f32(), Load::default());
        let limit = (MAX_RANK_POINTS / loads.len().min(MAX_RANKS)).min(MAX_POINTS) & !1;
        for (process, load) in loads {
            (sum.cores, sum.memory_bytes) =
                (sum.cores + load.cores, sum.memory_bytes + load.memory_bytes);
            let has_room = (history.ranks.len() + 1) * limit <= MAX_RANK_POINTS;
            if let Some(series) = history.ranks.get_mut(process) {
                series.push(seconds, *load);
            } else if has_room && let Some(mut series) = self.new_series(limit) {
                series.push(seconds, *load);
                history.ranks.insert(*process, series);
            }
        }
        history.whole.push(seconds, sum);
        history.last = now;
    }

    fn take(&mut self, job: JobId) -> Option<History> {
        self.jobs.remove(&job).inspect(|history| _ = self.by_age.remove(&(history.last, job)))
    }

    /// Makes a series if there is room for it, or if room can be made.
    fn new_series(&mut self, limit: usize) -> Option<Series> {
        while self.reserved + limit > MAX_TOTAL_POINTS {
            let oldest = self.take(self.by_age.first()?.1)?;
            self.reserved -=
                oldest.ranks.values().fold(oldest.whole.limit, |sum, it| sum + it.limit);
        }
        self.reserved += limit;
        Some(Series { points: Vec::new(), limit, stride: 1, in_last: 1 })
    }
}

impl Series {
    fn push(&mut self, seconds: f32, load: Load) {
        let point = (seconds, load.cores, load.memory_bytes);
        if let Some(last) = self.points.last_mut().filter(|_| self.in_last < self.stride) {
            self.in_last += 1;
            *last = blend(*last, point, 1.0 / self.in_last as f32);
            return;
        }
        if self.points.len() == self.limit {
            self.points =
                self.points.as_chunks().0.iter().map(|[a, b]| blend(*a, *b, 0.5)).collect();
            self.stride *= 2;
        }
        self.points.reserve_exact(self.limit - self.points.len());
        self.points.push(point);
        self.in_last = 1;
    }
}

/// Joins two points, of which the second has this share of the weight.
fn blend(a: Point, b: Point, share: f32) -> Point {
    (a.0 + (b.0 - a.0) * share, a.1 + (b.1 - a.1) * share, a.2.max(b.2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(number: u64, ranks: u32, load: Load) -> RunningJob {
        (
            JobId::from_bits(number),
            (0..ranks).map(|rank| (ProcessId { world: 0, rank }, load)).collect(),
        )
    }

    #[test]
    fn a_long_job_is_covered_whole_by_few_points_that_keep_its_peak() {
        let samples = Samples::default();
        for second in 0..10_000 {
            let memory_bytes = if second == 777 { 9.0 } else { 1.0 };
            samples
                .lock()
                .add(Time(second * 1000), &[job(1, 4, Load { cores: 0.5, memory_bytes })]);
        }
        let (whole, rank) = samples.of(JobId::from_bits(1), Some(ProcessId::default()));
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&whole.len()) && rank.len() == whole.len());
        assert!(whole.is_sorted_by(|a, b| a.0 < b.0) && whole[0].0 < 100.0);
        assert!(whole[whole.len() - 1].0 > 9_900.0);
        assert!(whole.iter().all(|it| it.1 == 2.0) && rank.iter().all(|it| it.1 == 0.5));
        assert_eq!(whole.iter().filter(|it| it.2 == 36.0).count(), 1);
    }

    #[test]
    fn old_jobs_make_room_and_running_ones_keep_theirs() {
        let (samples, load) = (Samples::default(), Load::default());
        for number in 2..10 {
            samples.lock().add(Time(number), &[job(number, 5000, load), job(1, 5000, load)]);
            assert!(samples.lock().reserved <= MAX_TOTAL_POINTS);
        }
        let points = |number| {
            samples.of(JobId::from_bits(number), Some(ProcessId { world: 0, rank: 4999 })).1.len()
        };
        assert_eq!([1, 2, 8, 9].map(points), [8, 0, 1, 1]);
    }
}

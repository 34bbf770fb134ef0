//! Keeps a standing coordinator's record of what its clocks have read. With it, no
//! single reading decides that something has expired.

use std::fs;
use std::path::Path;
use std::time::Duration;

use mpictl_common::units::show_duration;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

use super::timeline::Timeline;
use super::{Clock, wall_clock_ms};
use crate::cluster::Time;
use crate::database::{Database, DatabaseError};

/// The history is stored at least this often. Running time since the last write is lost at a stop.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// What is stored, as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Timelines {
    /// The engine's [`Clock`], which gives jobs their times.
    jobs: Timeline,
    /// The system's clock, which gives tokens and certificates theirs.
    system: Timeline,
}

pub struct ClockHistory {
    database: Database,
    timelines: Timelines,
    clock: Clock,
    /// When the clocks were last read, and when the history was last stored, by `clock`.
    read_at: Time,
    saved_at: Time,
    /// The longest time without a coordinator that is believed.
    longest_outage: Duration,
}

impl ClockHistory {
    /// Reads the history, and records this start. One that is missing or damaged begins again, which only delays
    /// expiry. An older layout kept it in a file in `dir`, which is taken over.
    pub async fn open(
        database: Database,
        dir: &Path,
        clock: Clock,
        longest_outage: Duration,
    ) -> Self {
        let (file, now) = (dir.join("clock.json"), clock.start_time);
        let stored = database.write_async(|db| {
            db.query_row("SELECT history FROM clock", [], |row| row.get(0)).optional()
        });
        let text = fs::read_to_string(&file).ok().or(stored.await.ok().flatten());
        let mut timelines: Timelines = text.map_or(Ok(Timelines::default()), |text| serde_json::from_str(&text)).unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot read the clock's history, so nothing expires for a while");
            Timelines::default()
        });
        if let Some(last) = timelines.system.last_reading()
            && !(last..=last + longest_outage + SAVE_INTERVAL).contains(&now)
        {
            let change = difference(last, now);
            tracing::warn!(
                "the clock is {change} than when the coordinator last ran; check that it is right"
            );
        }
        timelines.jobs.begin(now);
        timelines.system.begin(now);
        match save(&database, &timelines).await {
            Ok(()) => drop(fs::remove_file(file)),
            Err(error) => tracing::warn!(%error, "cannot store the clock's history"),
        }
        Self { database, timelines, clock, read_at: now, saved_at: now, longest_outage }
    }

    /// Reads the clocks. It stores the history if the system's clock was set, or if `save_within` has
    /// passed since the last write.
    pub async fn update(&mut self, save_within: Duration) {
        let now = self.clock.now();
        let elapsed_ms = now.0 - std::mem::replace(&mut self.read_at, now).0;
        self.timelines.jobs.advance(elapsed_ms, now);
        let reading = Time(wall_clock_ms());
        let expected = self.timelines.system.advance(elapsed_ms, reading);
        if let Some(expected) = expected {
            let change = difference(expected, reading);
            tracing::warn!("the clock was set {change}; jobs' times follow it after a restart");
        }
        if expected.is_some() || now >= self.saved_at + save_within.min(SAVE_INTERVAL) {
            self.saved_at = now;
            // The store reports a disk that is full, and the next write makes up for this one.
            if let Err(error) = save(&self.database, &self.timelines).await {
                tracing::debug!(%error, "cannot store the clock's history");
            }
        }
    }

    /// Returns a time such that any job that ended before it has surely been kept for `period`.
    pub fn job_cutoff(&self, period: Duration) -> Option<Time> {
        self.timelines.jobs.lowest_in_last(period)
    }

    /// Returns a time that the system's clock has been past for all of the last `period`.
    pub fn system_cutoff(&self, period: Duration) -> Option<Time> {
        self.timelines.system.lowest_in_last(period)
    }

    /// Converts a time that an earlier coordinator gave a job to this one's clock.
    pub fn correct(&self, stored: Time) -> Time {
        self.timelines.jobs.correct(stored, self.longest_outage, SAVE_INTERVAL)
    }
}

async fn save(database: &Database, timelines: &Timelines) -> Result<(), DatabaseError> {
    let text = serde_json::to_string(timelines).unwrap_or_default();
    let replace = "INSERT OR REPLACE INTO clock (rowid, history) VALUES (1, ?1)";
    database.write_async(move |db| db.execute(replace, [text]).map(drop)).await
}

/// Says how `reading` differs from `expected`, as in `2h later`.
fn difference(expected: Time, reading: Time) -> String {
    let by = show_duration(Duration::from_secs(expected.0.abs_diff(reading.0).div_ceil(1000)));
    format!("{by} {}", if reading < expected { "earlier" } else { "later" })
}

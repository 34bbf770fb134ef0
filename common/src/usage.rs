//! Adds up what jobs have booked and used.

use mpictl_proto::v1::{ResourceTime, Usage};

/// Adds `factor` times `more` to `total`.
pub fn add(total: &mut Usage, more: Usage, factor: f64) {
    for (total, more) in [(&mut total.booked, more.booked), (&mut total.used, more.used)] {
        let (total, more): (_, ResourceTime) =
            (total.get_or_insert_default(), more.unwrap_or_default());
        total.core_seconds += more.core_seconds * factor;
        total.memory_byte_seconds += more.memory_byte_seconds * factor;
        total.gpu_seconds += more.gpu_seconds * factor;
    }
}

/// The part of a job's time that lies after `since_ms`.
pub fn part_since(since_ms: u64, started_at_ms: u64, ended_at_ms: u64) -> f64 {
    if since_ms <= started_at_ms {
        return 1.0;
    }
    let length_ms = ended_at_ms.saturating_sub(started_at_ms).max(1);
    ended_at_ms.saturating_sub(since_ms) as f64 / length_ms as f64
}

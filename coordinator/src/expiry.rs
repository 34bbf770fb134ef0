//! Deletes what a standing coordinator has kept for long enough: ended jobs with their output, and
//! expired tokens and keys. Ages are measured in running time, so a wrong clock deletes nothing.

use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior};

use crate::clock::ClockHistory;
use crate::store::{Store, Write};
use crate::trust::Trust;

/// The bounds on how often ended jobs are looked at, which is ten times in `--keep-jobs`.
const SHORTEST_TICK: Duration = Duration::from_millis(200);
const LONGEST_TICK: Duration = Duration::from_secs(5);
/// How often expired tokens and keys are looked for.
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
/// The least time for which an expired token or key is kept. Meanwhile a refusal can say that it has
/// expired.
const SHORTEST_TRUST_DELAY: Duration = Duration::from_secs(86_400);

/// Runs for as long as the coordinator does. Ended jobs are kept for `keep_jobs`.
pub async fn run(mut history: ClockHistory, store: Store, trust: Trust, keep_jobs: Duration) {
    let mut ticks = tokio::time::interval((keep_jobs / 10).clamp(SHORTEST_TICK, LONGEST_TICK));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // After a whole life, a certificate has expired even if the clock was wrong all that time.
    let trust_delay = trust.certificate_life().max(SHORTEST_TRUST_DELAY);
    let mut prune_at = Instant::now();
    loop {
        ticks.tick().await;
        history.update(keep_jobs / 10).await;
        if let Some(cutoff) = history.job_cutoff(keep_jobs) {
            store.write(vec![Write::Expire(cutoff)]);
        }
        if let Some(cutoff) = history.system_cutoff(trust_delay)
            && Instant::now() >= prune_at
        {
            prune_at = Instant::now() + PRUNE_INTERVAL;
            if let Err(error) = trust.prune(cutoff.0).await {
                tracing::warn!(%error, "cannot delete expired tokens and keys");
            }
        }
    }
}

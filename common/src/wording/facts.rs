//! Says what there is to say about one job, in a few labelled lines however large the job is.

use mpictl_proto::v1::{Application, JobState, JobStatus, Reservation};

use super::groups::{PlacedRank, group_by, nodes};
use super::phrases::{command, job_name, members, place_in_queue, run_time, span};
use super::states::{enforcement_name, has_ended, state_name};
use crate::fold;
use crate::units::{Size, count};
use crate::verdict::{exit_code, reason_name};

/// A label and its text. The text may hold what a user wrote, so escape it for display.
pub type Fact = (&'static str, String);

/// The label of the job's command, whose text may be long.
pub const COMMAND: &str = "Command";

/// Returns the facts of a job. `ranks` are its [`super::sorted_ranks`], and `notices` those to show.
pub fn facts(
    job: &JobStatus,
    ranks: &[PlacedRank<'_>],
    notices: &[String],
    now_ms: u64,
) -> Vec<Fact> {
    let mut facts = summary_facts(job, now_ms);
    facts.extend(notices.iter().map(|notice| ("Notice", notice.clone())));
    facts.push(("Died", dead(ranks)));
    if !has_ended(job) {
        facts.extend(barriers(ranks).map(|text| ("Barrier", text)));
    }
    facts.extend(group_by(&job.shares, |share| share.enforcement).into_iter().map(
        |(way, shares)| ("Limits", format!("{} on {}", enforcement_name(way), nodes(shares))),
    ));
    facts.extend(usage(ranks).map(|text| ("Usage", text)));
    facts.retain(|(_, text)| !text.is_empty());
    facts
}

/// Returns the facts that a summary holds, less its notices. Some have no text.
fn summary_facts(job: &JobStatus, now_ms: u64) -> Vec<Fact> {
    let mut state = state_name::<JobState>(job.state).to_owned();
    match (run_time(job, now_ms), has_ended(job)) {
        (Some(time), true) => state += &format!(" after {time}"),
        (Some(time), false) => state += &format!(", started {time} ago"),
        (None, false) if job.submitted_at_ms > 0 => {
            let waited = span(now_ms.saturating_sub(job.submitted_at_ms));
            state += &format!(", submitted {waited} ago");
        }
        (None, _) => {}
    }
    if job.attempt > 1 {
        state += &format!(", attempt {}", job.attempt);
    }
    let mut facts = vec![
        (
            "Job",
            format!("{}, {}, submitted by {}", job_name(job), count(job.size, "rank"), job.user),
        ),
        ("Name", job.name.clone()),
        (COMMAND, command(job)),
        ("State", state),
        ("Now", job.progress.clone()),
        ("Queue", place_in_queue(job, now_ms).unwrap_or_default()),
        (
            "Priority",
            Some(job.priority).filter(|it| *it != 0).map(|it| it.to_string()).unwrap_or_default(),
        ),
        ("Reserved", job.reserved.map(reservation).unwrap_or_default()),
    ];
    if let Some(array) = &job.array {
        facts.push(("Members", members(array)));
        facts.push(("Live", fold::numbers(array.live.iter().copied())));
        facts.push(("Failed", fold::numbers(array.failures.iter().map(|it| it.index))));
    }
    if let Some(Application { id, tracking_url }) = job.application.clone() {
        facts.extend([("App", id), ("Tracking", tracking_url)]);
    }
    if let Some(saved_at_ms) = job.checkpoint_saved_at_ms {
        let age = span(now_ms.saturating_sub(saved_at_ms));
        facts.push(("Saved", format!("the last checkpoint was uploaded {age} ago")));
    }
    if let Some(verdict) = &job.verdict {
        let reason = reason_name(verdict).map(|name| format!(" ({name})"));
        facts.push(("Exit", format!("{}{}", exit_code(verdict), reason.unwrap_or_default())));
        facts.push(("Verdict", verdict.message.clone()));
    }
    facts
}

fn reservation(Reservation { cores, memory_bytes, gpus, timeout_ms }: Reservation) -> String {
    let parts = [
        Some(count(cores, "core")),
        (memory_bytes > 0).then(|| format!("{} of memory", Size(memory_bytes))),
        (gpus > 0).then(|| count(gpus, "GPU")),
        timeout_ms.map(|ms| format!("for at most {}", span(ms))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Returns a line for each world that is in a barrier, which names the ranks that have not reached
/// it. `ranks` must be sorted.
fn barriers(ranks: &[PlacedRank<'_>]) -> impl Iterator<Item = String> {
    ranks.chunk_by(|a, b| a.process.world == b.process.world).filter_map(|world| {
        let world: Vec<_> = world.iter().filter(|rank| !rank.status.died).collect();
        let open = world.iter().map(|rank| rank.status.barriers).max()?;
        let late: Vec<_> = world.iter().filter(|rank| rank.status.barriers < open).collect();
        (!late.is_empty()).then(|| {
            format!(
                "{} of {} ranks are waiting for {} {} on {}",
                world.len() - late.len(),
                world.len(),
                if late.len() == 1 { "rank" } else { "ranks" },
                fold::ranks(late.iter().map(|rank| rank.process)),
                nodes(late.iter().map(|rank| rank.share)),
            )
        })
    })
}

/// Names the ranks that the job has gone on without. The text is empty if there are none.
fn dead(ranks: &[PlacedRank<'_>]) -> String {
    let dead = || ranks.iter().filter(|rank| rank.status.died);
    let noun = match dead().count() {
        0 => return String::new(),
        1 => "rank",
        _ => "ranks",
    };
    let processes = fold::ranks(dead().map(|rank| rank.process));
    format!("{noun} {processes} on {}", nodes(dead().map(|rank| rank.share)))
}

/// Returns a line with the ranks' total CPU time and their highest peak of memory.
fn usage(ranks: &[PlacedRank<'_>]) -> Option<String> {
    let peaks =
        ranks.iter().filter_map(|rank| Some((rank.status.peak_memory_bytes?, rank.process)));
    let (peak, process) = peaks.max()?;
    let cpu = ranks.iter().filter_map(|rank| rank.status.cpu_ms).fold(0, u64::saturating_add);
    let (cpu, peak) = (span(cpu), Size(peak));
    Some(format!("{cpu} of CPU in all; rank {process} has the highest peak memory, {peak}"))
}

//! Renders `mpictl status JOB`. The report aims to answer "why is it stuck?" on one screen, however
//! large the job is.

use std::collections::BTreeMap;

use mpictl_common::ids::ProcessId;
use mpictl_common::units::{Size, count};
use mpictl_common::verdict::{exit_code, reason_name};
use mpictl_proto::v1::{
    Application, JobState, JobStatus, NodeState, RankState, RankStatus, Reservation, ShareState,
    ShareStatus,
};

use super::states::{enforcement_name, has_ended, state_name};
use super::{fold, lists, table};
use crate::console::escape;

/// A job of up to this many ranks gets a row for each rank, even without `--ranks`.
const MAX_RANK_ROWS: usize = 16;
/// How many of the latest notices are shown.
const MAX_NOTICES: usize = 5;

/// A rank, with the share that it belongs to.
struct RankRow<'a> {
    process: ProcessId,
    status: &'a RankStatus,
    share: &'a ShareStatus,
}

/// Renders the report. With `every_rank`, each rank gets a row however many there are.
pub fn render(job: &JobStatus, every_rank: bool, now_ms: u64) -> String {
    let mut ranks = Vec::new();
    for share in &job.shares {
        for status in &share.ranks {
            ranks.push(RankRow { process: status.process.into(), status, share });
        }
    }
    ranks.sort_unstable_by_key(|rank| rank.process);

    let mut fields = header_fields(job, now_ms);
    fields.push(("Died", dead(&ranks)));
    if !has_ended(job) {
        fields.extend(barriers(&ranks).map(|text| ("Barrier", text)));
    }
    fields.extend(group_by(&job.shares, |share| share.enforcement).into_iter().map(
        |(way, shares)| ("Limits", format!("{} on {}", enforcement_name(way), nodes(shares))),
    ));
    fields.extend(usage(&ranks).map(|text| ("Usage", text)));
    let lines = fields.iter().filter(|(_, text)| !text.is_empty());
    let lines: Vec<_> = lines.map(|(label, text)| format!("{label:<9}{}", escape(text))).collect();

    let mut sections = vec![lines.join("\n")];
    if !ranks.is_empty() {
        sections.push(share_states(&job.shares));
        let small = every_rank || ranks.len() <= MAX_RANK_ROWS;
        sections.push(if small { each_rank(&ranks) } else { rank_states(&ranks) });
    }
    sections.join("\n\n")
}

/// Returns the labelled lines at the top of the report. Those with no text are not shown.
fn header_fields(job: &JobStatus, now_ms: u64) -> Vec<(&'static str, String)> {
    let mut state = state_name::<JobState>(job.state).to_owned();
    match (table::run_time(job, now_ms), has_ended(job)) {
        (Some(time), true) => state += &format!(" after {time}"),
        (Some(time), false) => state += &format!(", started {time} ago"),
        (None, false) if job.submitted_at_ms > 0 => {
            let waited = table::span(now_ms.saturating_sub(job.submitted_at_ms));
            state += &format!(", submitted {waited} ago");
        }
        (None, _) => {}
    }
    if job.attempt > 1 {
        state += &format!(", attempt {}", job.attempt);
    }
    let mut fields = vec![
        (
            "Job",
            format!(
                "{}, {}, submitted by {}",
                table::job_name(job),
                count(job.size, "rank"),
                job.user
            ),
        ),
        ("Name", job.name.clone()),
        ("Command", table::shorten(&table::command(job))),
        ("State", state),
        ("Now", job.progress.clone()),
        ("Queue", lists::place_in_queue(job, now_ms).unwrap_or_default()),
        (
            "Priority",
            Some(job.priority).filter(|it| *it != 0).map(|it| it.to_string()).unwrap_or_default(),
        ),
        ("Reserved", job.reserved.map(reservation).unwrap_or_default()),
    ];
    if let Some(array) = &job.array {
        fields.push(("Members", lists::members(array)));
        fields.push(("Live", fold::numbers(array.live.iter().copied())));
        fields.push(("Failed", fold::numbers(array.failures.iter().map(|it| it.index))));
    }
    if let Some(Application { id, tracking_url }) = job.application.clone() {
        fields.extend([("App", id), ("Tracking", tracking_url)]);
    }
    if let Some(saved_at_ms) = job.checkpoint_saved_at_ms {
        let age = table::span(now_ms.saturating_sub(saved_at_ms));
        fields.push(("Saved", format!("the last checkpoint was uploaded {age} ago")));
    }
    if let Some(verdict) = &job.verdict {
        let reason = reason_name(verdict).map(|name| format!(" ({name})"));
        fields.push(("Exit", format!("{}{}", exit_code(verdict), reason.unwrap_or_default())));
        fields.push(("Verdict", verdict.message.clone()));
    }
    let latest = job.notices.iter().skip(job.notices.len().saturating_sub(MAX_NOTICES));
    fields.extend(latest.map(|notice| ("Notice", notice.clone())));
    fields
}

fn reservation(Reservation { cores, memory_bytes, gpus, timeout_ms }: Reservation) -> String {
    let parts = [
        Some(count(cores, "core")),
        (memory_bytes > 0).then(|| format!("{} of memory", Size(memory_bytes))),
        (gpus > 0).then(|| count(gpus, "GPU")),
        timeout_ms.map(|ms| format!("for at most {}", table::span(ms))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Returns a line for each world that is in a barrier, which names the ranks that have not reached
/// it. `ranks` must be sorted.
fn barriers(ranks: &[RankRow<'_>]) -> impl Iterator<Item = String> {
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
fn dead(ranks: &[RankRow<'_>]) -> String {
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
fn usage(ranks: &[RankRow<'_>]) -> Option<String> {
    let peaks =
        ranks.iter().filter_map(|rank| Some((rank.status.peak_memory_bytes?, rank.process)));
    let (peak, process) = peaks.max()?;
    let cpu = ranks.iter().filter_map(|rank| rank.status.cpu_ms).fold(0, u64::saturating_add);
    let (cpu, peak) = (table::span(cpu), Size(peak));
    Some(format!("{cpu} of CPU in all; rank {process} has the highest peak memory, {peak}"))
}

/// Renders a table that groups nodes by the state of their share and by their own state.
fn share_states(shares: &[ShareStatus]) -> String {
    let in_service = i32::from(NodeState::Initialized);
    let groups = group_by(shares, |share| (share.state, share.node_state.unwrap_or(in_service)));
    let rows = groups.into_iter().map(|((state, node_state), shares)| {
        let mut state = state_name::<ShareState>(state).to_owned();
        if node_state != in_service {
            state += &format!(", node {}", state_name::<NodeState>(node_state));
        }
        [state, shares.len().to_string(), nodes(shares)]
    });
    table::render(["STATE", "COUNT", "NODES"], rows)
}

/// Renders a table that groups ranks by state.
fn rank_states(ranks: &[RankRow<'_>]) -> String {
    let rows = group_by(ranks, |rank| rank.status.state).into_iter().map(|(state, ranks)| {
        let processes = fold::ranks(ranks.iter().map(|rank| rank.process));
        [state_name::<RankState>(state).to_owned(), ranks.len().to_string(), processes]
    });
    table::render(["STATE", "COUNT", "RANKS"], rows)
}

/// Renders a table with a row for each rank.
fn each_rank(ranks: &[RankRow<'_>]) -> String {
    let rows = ranks.iter().map(|RankRow { process, status, share }| {
        [
            process.to_string(),
            share.node.clone(),
            status.pid.map(|pid| pid.to_string()).unwrap_or_default(),
            state_name::<RankState>(status.state).to_owned(),
            status.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            status.cpu_ms.map(table::span).unwrap_or_default(),
            status.peak_memory_bytes.map(|bytes| Size(bytes).to_string()).unwrap_or_default(),
        ]
    });
    table::render(["RANK", "NODE", "PID", "STATE", "EXIT", "CPU", "PEAK MEMORY"], rows)
}

/// Returns the names of these shares' nodes, folded as in `n[1-4]`.
fn nodes<'a>(shares: impl IntoIterator<Item = &'a ShareStatus>) -> String {
    let mut names: Vec<_> = shares.into_iter().map(|share| share.node.as_str()).collect();
    names.dedup();
    fold::names(names)
}

fn group_by<T, K: Ord>(items: &[T], key: impl Fn(&T) -> K) -> BTreeMap<K, Vec<&T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for item in items {
        groups.entry(key(item)).or_default().push(item);
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a job of 10,000 ranks on 1,000 nodes. The `late` ranks have not reached the first
    /// barrier.
    fn large_job(late: impl Fn(u32) -> bool) -> JobStatus {
        let rank = |rank| RankStatus {
            process: Some(ProcessId { world: 0, rank }.into()),
            state: if late(rank) { RankState::Started } else { RankState::WiringUp }.into(),
            barriers: (!late(rank)).into(),
            ..RankStatus::default()
        };
        let share = |index: u32| ShareStatus {
            node: format!("n{}", index + 1),
            state: ShareState::Running.into(),
            node_state: (index == 4).then_some(NodeState::Suspect.into()),
            ranks: (index * 10..index * 10 + 10).map(rank).collect(),
            ..ShareStatus::default()
        };
        let shares = (0..1000).map(share).collect();
        JobStatus { state: JobState::Running.into(), size: 10_000, shares, ..JobStatus::default() }
    }

    #[test]
    fn says_whom_a_barrier_waits_for_and_which_node_is_silent() {
        let text = render(&large_job(|rank| (40..52).contains(&rank)), false, 0);
        assert!(
            text.contains("9988 of 10000 ranks are waiting for ranks 40-51 on n[5-6]"),
            "{text}"
        );
        assert!(text.contains("RUNNING, node SUSPECT  1      n5"), "{text}");
        assert!(text.contains("0-39,52-9999"), "{text}");
    }

    #[test]
    fn scattered_states_still_fit_a_screen() {
        let job = large_job(|rank| rank % 23 == 0);
        let text = render(&job, false, 0);
        assert!(text.lines().count() <= 24 && text.len() <= 80 * 24, "{text}");
        assert!(render(&job, true, 0).lines().count() > 10_000);
    }
}

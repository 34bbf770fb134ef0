//! Renders `mpictl status JOB`. The report aims to answer "why is it stuck?" on one screen, however
//! large the job is.

use mpictl_common::units::Size;
use mpictl_common::wording::{self, PlacedRank, state_name};
use mpictl_proto::v1::{JobStatus, RankState, ShareStatus};

use super::table;
use crate::console::escape;

/// A job of up to this many ranks gets a row for each rank, even without `--ranks`.
const MAX_RANK_ROWS: usize = 16;
/// How many of the latest notices are shown.
const MAX_NOTICES: usize = 5;

/// Renders the report. With `every_rank`, each rank gets a row however many there are.
pub fn render(job: &JobStatus, every_rank: bool, now_ms: u64) -> String {
    let ranks = wording::sorted_ranks(job);
    let start = job.notices.len().saturating_sub(MAX_NOTICES);
    let facts = wording::facts(job, &ranks, &job.notices[start..], now_ms);
    let line = |(label, text): (&str, String)| {
        let text = if label == wording::COMMAND { table::shorten(&text) } else { text };
        format!("{label:<9}{}", escape(&text))
    };
    let lines: Vec<_> = facts.into_iter().map(line).collect();

    let mut sections = vec![lines.join("\n")];
    if !ranks.is_empty() {
        sections.push(share_states(&job.shares));
        let small = every_rank || ranks.len() <= MAX_RANK_ROWS;
        sections.push(if small { each_rank(&ranks) } else { rank_states(&ranks) });
    }
    sections.join("\n\n")
}

/// Renders a table that groups nodes by the state of their share and by their own state.
fn share_states(shares: &[ShareStatus]) -> String {
    let groups = wording::share_groups(shares).into_iter();
    let rows = groups.map(|group| [group.state, group.count.to_string(), group.members]);
    table::render(["STATE", "COUNT", "NODES"], rows)
}

/// Renders a table that groups ranks by state.
fn rank_states(ranks: &[PlacedRank<'_>]) -> String {
    let groups = wording::rank_groups(ranks).into_iter();
    let rows = groups.map(|group| [group.state, group.count.to_string(), group.members]);
    table::render(["STATE", "COUNT", "RANKS"], rows)
}

/// Renders a table with a row for each rank.
fn each_rank(ranks: &[PlacedRank<'_>]) -> String {
    let rows = ranks.iter().map(|PlacedRank { process, status, share }| {
        [
            process.to_string(),
            share.node.clone(),
            status.pid.map(|pid| pid.to_string()).unwrap_or_default(),
            state_name::<RankState>(status.state).to_owned(),
            status.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            status.cpu_ms.map(wording::span).unwrap_or_default(),
            status.peak_memory_bytes.map(|bytes| Size(bytes).to_string()).unwrap_or_default(),
        ]
    });
    table::render(["RANK", "NODE", "PID", "STATE", "EXIT", "CPU", "PEAK MEMORY"], rows)
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::ProcessId;
    use mpictl_proto::v1::{JobState, NodeState, RankStatus, ShareState};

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

//! Renders the tables of `mpictl status` and `mpictl nodes`.

use mpictl_common::units::Size;
use mpictl_common::verdict::exit_code;
use mpictl_proto::v1::{JobState, JobStatus, NodeState, NodeStatus};

use super::states::{enforcement_name, state_name};
use super::table;

/// Renders a table with a row for each job.
pub fn jobs(jobs: &[JobStatus], now_ms: u64) -> String {
    let row = |job: &JobStatus| {
        [
            job.id.clone(),
            job.user.clone(),
            state_name::<JobState>(job.state).into(),
            job.verdict.as_ref().map(|verdict| exit_code(verdict).to_string()).unwrap_or_default(),
            job.size.to_string(),
            table::run_time(job, now_ms).unwrap_or_default(),
            table::shorten(&if job.name.is_empty() {
                table::command(job)
            } else {
                job.name.clone()
            }),
        ]
    };
    if jobs.iter().all(|job| job.application.is_none()) {
        return table::render(
            ["JOB", "USER", "STATE", "EXIT", "RANKS", "TIME", "NAME"],
            jobs.iter().map(row),
        );
    }
    let with_application = |job: &JobStatus| {
        let [id, user, state, exit, ranks, time, name] = row(job);
        [id, user, state, exit, ranks, time, name, job.application.clone().unwrap_or_default().id]
    };
    let header = ["JOB", "USER", "STATE", "EXIT", "RANKS", "TIME", "NAME", "APPLICATION"];
    table::render(header, jobs.iter().map(with_application))
}

/// Renders a table with a row for each node.
pub fn nodes(nodes: &[NodeStatus]) -> String {
    let row = |node: &NodeStatus| {
        let facts = node.facts.clone().unwrap_or_default();
        let mut attributes: Vec<_> =
            facts.attributes.iter().map(|(key, value)| format!("{key}={value}")).collect();
        attributes.sort_unstable();
        [
            node.name.clone(),
            table::shorten(&facts.host),
            state_name::<NodeState>(node.state).into(),
            node.jobs.to_string(),
            format!("{}/{}", node.free_cores, facts.cores),
            format!("{}/{}", Size(node.free_memory_bytes), Size(facts.memory_bytes)),
            if facts.gpus == 0 {
                String::new()
            } else {
                format!("{}/{}", node.free_gpus, facts.gpus)
            },
            enforcement_name(facts.enforcement).into(),
            table::shorten(&attributes.join(",")),
        ]
    };
    let header = [
        "NODE",
        "HOST",
        "STATE",
        "JOBS",
        "FREE CORES",
        "FREE MEMORY",
        "FREE GPUS",
        "LIMITS",
        "ATTRIBUTES",
    ];
    table::render(header, nodes.iter().map(row))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_name_cannot_add_rows_or_steer_the_terminal() {
        let job = JobStatus { name: "a\nb\x1b[2J".into(), ..JobStatus::default() };
        let text = jobs(&[job], 0);
        assert_eq!(text.lines().count(), 2);
        assert!(text.ends_with(r"a\nb\u{1b}[2J"), "{text}");
    }
}

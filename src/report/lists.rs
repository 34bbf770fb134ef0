//! Renders the tables of `mpictl status` and `mpictl nodes`.

use mpictl_common::units::{Size, count};
use mpictl_common::verdict::exit_code;
use mpictl_common::wording::{
    self, drain_reason, enforcement_name, members, place_in_queue, state_name,
};
use mpictl_proto::v1::{JobState, JobStatus, LeftOut, NodeState, NodeStatus};

use super::table;

/// Renders a table with a row for each job.
pub fn jobs(jobs: &[JobStatus], now_ms: u64) -> String {
    let row = |job: &JobStatus| {
        [
            wording::job_name(job),
            job.user.clone(),
            state_name::<JobState>(job.state).into(),
            job.verdict.as_ref().map(|verdict| exit_code(verdict).to_string()).unwrap_or_default(),
            job.size.to_string(),
            wording::run_time(job, now_ms).unwrap_or_default(),
            table::shorten(&if job.name.is_empty() {
                wording::command(job)
            } else {
                job.name.clone()
            }),
            job.application.clone().unwrap_or_default().id,
            job.array.as_ref().map(members).unwrap_or_default(),
            place_in_queue(job, now_ms).unwrap_or_default(),
        ]
    };
    let header = [
        "JOB",
        "USER",
        "STATE",
        "EXIT",
        "RANKS",
        "TIME",
        "NAME",
        "APPLICATION",
        "MEMBERS",
        "QUEUE",
    ];
    table::render_sparse(header, 3, jobs.iter().map(row))
}

/// Says how many jobs a list leaves out, if any.
pub fn left_out(LeftOut { waiting, ended }: LeftOut) -> Option<String> {
    let part = |(jobs, kind): (u64, &str)| {
        (jobs > 0).then(|| format!("{} (see --{kind})", count(jobs, &format!("more {kind} job"))))
    };
    let parts: Vec<_> =
        [(waiting, "waiting"), (ended, "ended")].into_iter().filter_map(part).collect();
    (!parts.is_empty()).then(|| format!("not listed: {}", parts.join(" and ")))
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
            drain_reason(node).unwrap_or_default(),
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
        "REASON",
    ];
    table::render_sparse(header, 1, nodes.iter().map(row))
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

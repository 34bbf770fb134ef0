//! Formats single values of a job's status.

use std::time::Duration;

use mpictl_proto::v1::{ArrayStatus, JobStatus};

use crate::units::show_duration;

/// Formats a duration. From ten seconds on, it is rounded down to the second.
pub fn span(ms: u64) -> String {
    show_duration(Duration::from_millis(if ms < 10_000 { ms } else { ms - ms % 1000 }))
}

/// Formats how long the job has run, or ran. Returns `None` if it has not started.
pub fn run_time(job: &JobStatus, now_ms: u64) -> Option<String> {
    Some(span(job.ended_at_ms.unwrap_or(now_ms).saturating_sub(job.started_at_ms?)))
}

/// Formats the job's command, with quotes around each argument that a shell would change.
pub fn command(job: &JobStatus) -> String {
    let quote = |word: &bytes::Bytes| {
        let word = String::from_utf8_lossy(word);
        let is_plain = |c: char| c.is_alphanumeric() || "_@%+=:,./-".contains(c);
        if word.is_empty() || !word.chars().all(is_plain) {
            format!("'{}'", word.replace('\'', r"'\''"))
        } else {
            word.into_owned()
        }
    };
    job.command.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// Returns a job's id, or for a member of an array `ARRAY_INDEX`. Every command takes either.
pub fn job_name(job: &JobStatus) -> String {
    job.membership
        .as_ref()
        .map_or_else(|| job.id.clone(), |it| format!("{}_{}", it.array, it.index))
}

/// Counts an array's members, as in `5/200 finished, 1 failed, 8 running`.
pub fn members(array: &ArrayStatus) -> String {
    let others = [(array.failed, "failed"), (array.running, "running")];
    let others = others.into_iter().filter(|(members, _)| *members > 0);
    let first = format!("{}/{} finished", array.finished, array.members);
    others.fold(first, |all, (members, state)| format!("{all}, {members} {state}"))
}

/// Gives a waiting job's position, and its expected start if that is known.
pub fn place_in_queue(job: &JobStatus, now_ms: u64) -> Option<String> {
    let left = job.expected_start_ms.map(|at| at.saturating_sub(now_ms).next_multiple_of(1000));
    let start = left.map(|ms| format!(", to start within {}", span(ms)));
    Some(format!("position {}{}", job.queue_position?, start.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_written_as_a_shell_would_read_it() {
        let words = ["./a.out", "--n=1", "a b", "", "it's", "$HOME", "*", "x;y", "größe"];
        let job = JobStatus { command: words.map(Into::into).into(), ..JobStatus::default() };
        assert_eq!(command(&job), r"./a.out --n=1 'a b' '' 'it'\''s' '$HOME' '*' 'x;y' größe");
    }
}

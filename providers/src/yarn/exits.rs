//! YARN's exit statuses and diagnostics, as a cause with its remedy.

use super::master::BINARY;
use crate::start_failure::StartFailure;

const MAX_DETAIL_CHARS: usize = 400;
/// The NodeManager puts the end of a failed container's stderr after this.
const STDERR_MARK: &str = " bytes of stderr :";

/// Which kind of container has ended.
#[derive(Clone, Copy)]
pub enum Role {
    Worker,
    Master,
}

/// Says whether YARN took the container for reasons that have nothing to do with the job.
pub fn is_taken_away(status: i32) -> bool {
    matches!(status, -100 | -101 | -102 | -106 | -108)
}

/// Explains a container's end, with a remedy and YARN's own words.
pub fn cause(role: Role, status: i32, diagnostics: &str) -> String {
    let (more_memory, again) = match role {
        Role::Worker => ("raise --mem-per-rank or yarn.overhead", "--restarts lets a job go on"),
        Role::Master => ("raise yarn.master-memory", "run the job again"),
    };
    // YARN forgets why it killed a container that then exits well, except in its words.
    let status = match status {
        0 if diagnostics.contains("'VIRTUAL' memory limit") => -103,
        0 if diagnostics.contains("'PHYSICAL' memory limit") => -104,
        _ => status,
    };
    // A status above 0 is the process's own, so the process may have failed to start.
    let unstartable = StartFailure::find(diagnostics, &format!("/{BINARY}"))
        .filter(|_| status > 0)
        .map(|failure| failure.explain("yarn.binary"));
    let (what, remedy) = match status {
        -100 => ("YARN lost its container or its host", again),
        -101 => ("the disks of its host failed", again),
        -102 | -108 => ("YARN preempted its container", again),
        -103 => ("YARN killed its container for using too much virtual memory", more_memory),
        -104 => ("YARN killed its container for using too much memory", more_memory),
        -107..=-105 => ("YARN stopped its container", again),
        -109 => ("YARN killed its container for writing too much to its logs", "print less"),
        -1000 => (
            "YARN could not fetch its container's files",
            "check yarn.staging-dir and the host's disks",
        ),
        137 => ("its container was killed with SIGKILL", "see the host's kernel log"),
        0 | 143 => ("its container was told to stop", again),
        _ => ("its container failed", unstartable.as_deref().unwrap_or("`yarn logs` has the rest")),
    };
    match detail(diagnostics) {
        detail if detail.is_empty() => format!("{what} (exit status {status}); {remedy}"),
        detail => format!("{what} (exit status {status}); {remedy}. YARN says: {detail}"),
    }
}

/// Explains why an application ended with no verdict from its master, from the diagnostics of its
/// report.
pub fn of_master(diagnostics: &str) -> String {
    let after = diagnostics.split_once("exitCode: ").map(|(_, after)| after.trim_start());
    let status = after.and_then(|after| {
        after.split(|c: char| c != '-' && !c.is_ascii_digit()).next()?.parse().ok()
    });
    match status {
        Some(status) => {
            let own = diagnostics.split_once("Diagnostics: ").map_or(diagnostics, |(_, own)| own);
            let own = own.split("For more detailed output").next().unwrap_or_default();
            cause(Role::Master, status, own)
        }
        None => detail(diagnostics),
    }
}

/// Returns the end of the container's stderr if YARN gives it, and otherwise the first line of the
/// diagnostics.
pub fn detail(diagnostics: &str) -> String {
    let lines = |text: &str| -> Vec<String> {
        let unstamped = |line: &'_ str| {
            line.strip_prefix("[2")
                .and_then(|rest| rest.split_once(']'))
                .map_or(line, |(_, rest)| rest)
                .trim()
                .to_owned()
        };
        text.lines().map(unstamped).filter(|line| !line.is_empty()).collect()
    };
    let stderr =
        diagnostics.rsplit_once(STDERR_MARK).map(|(_, stderr)| lines(stderr)).unwrap_or_default();
    let text = match stderr.len() {
        0 => lines(diagnostics).into_iter().next().unwrap_or_default(),
        length => stderr[length.saturating_sub(3)..].join(" / "),
    };
    text.chars().take(MAX_DETAIL_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_master_is_explained_by_its_status_and_its_stderr() {
        let diagnostics = "Application failed 1 times due to AM Container for appattempt_1 exited with  exitCode: 126\n\
            Failing this attempt.Diagnostics: [2026-01-01 10:00:00.000]Exception from container-launch.\n\
            Last 4096 bytes of prelaunch.err :\nLast 4096 bytes of stderr :\n./mpictl: cannot execute\n\n\
            For more detailed output, check the tracking page";
        assert_eq!(
            of_master(diagnostics),
            "its container failed (exit status 126); `yarn logs` has the rest. YARN says: ./mpictl: cannot execute"
        );
        assert_eq!(of_master("unknown queue: q\n"), "unknown queue: q");
        assert!(cause(Role::Worker, -102, "").ends_with("--restarts lets a job go on"));
    }

    #[test]
    fn a_binary_that_cannot_start_is_explained_in_either_role() {
        let diagnostics = "Exception from container-launch.\nLast 4096 bytes of stderr :\n\
            ./mpictl: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by ./mpictl)\n";
        for role in [Role::Master, Role::Worker] {
            let cause = cause(role, 1, diagnostics);
            for part in ["glibc is too old", "scripts/dist", "yarn.binary", "GLIBC_2.34"] {
                assert!(cause.contains(part), "{cause}");
            }
        }
    }
}

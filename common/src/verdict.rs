//! The ways that a job can end, each with its exit code and its words. The codes are a promise to
//! scripts, so they are all decided here.

use std::fmt;
use std::time::Duration;

use mpictl_proto::v1::{JobState, Reason, Verdict};

use crate::ids::{JobId, NodeName, ProcessId};
use crate::signal::Signal;
use crate::states;
use crate::units::{Size, show_duration};

/// Bad usage or input: nothing was started.
pub const EXIT_USAGE: u8 = 2;
/// mpictl or the cluster failed, not the program.
pub const EXIT_LAUNCHER: u8 = 125;

/// The rank that a verdict blames.
#[derive(Debug, Clone, Copy)]
pub struct Culprit<'a> {
    pub process: ProcessId,
    pub node: &'a NodeName,
    pub pid: u32,
}

impl fmt::Display for Culprit<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {} on node {} (pid {})", self.process, self.node, self.pid)
    }
}

fn new(reason: Reason, exit_code: impl Into<u32>, message: impl Into<String>) -> Verdict {
    Verdict { reason: reason.into(), exit_code: exit_code.into(), message: message.into() }
}

/// The state that a job with this verdict ends in. A reason from a later release is a failure.
pub fn final_state(verdict: &Verdict) -> JobState {
    match Reason::try_from(verdict.reason) {
        Ok(Reason::None) => JobState::Finished,
        Ok(Reason::Killed | Reason::Dependency) => JobState::Killed,
        Ok(_) | Err(_) => JobState::ErrorFinished,
    }
}

/// The code that a command exits with for this verdict. It is never 0 for a reason from a later
/// release.
pub fn exit_code(verdict: &Verdict) -> u8 {
    match u8::try_from(verdict.exit_code) {
        Ok(0) if Reason::try_from(verdict.reason).is_err() => EXIT_LAUNCHER,
        Ok(code) => code,
        Err(_) => EXIT_LAUNCHER,
    }
}

/// The verdict's reason as scripts see it, such as `rank_exit`. It is `unknown` for a reason from a
/// later release, and `None` only for a job that finished well.
pub fn reason_name(verdict: &Verdict) -> Option<String> {
    Reason::try_from(verdict.reason).map_or(Some("unknown".to_owned()), states::reason_name)
}

pub fn rank_exit(who: Culprit<'_>, code: u8) -> Verdict {
    new(Reason::RankExit, code, format!("{who} exited with code {code}"))
}

pub fn rank_signal(who: Culprit<'_>, signal: Signal) -> Verdict {
    new(Reason::RankSignal, signal.exit_code(), format!("{who} was killed by {signal}"))
}

/// The verdict on a rank that died of a signal, and left a core dump.
pub fn rank_dumped_core(who: Culprit<'_>, signal: Signal) -> Verdict {
    let mut verdict = rank_signal(who, signal);
    verdict.message.push_str(" (core dumped)");
    verdict
}

/// An exit status holds 8 bits, and an abort with 256 must not read as success.
pub fn abort(who: Culprit<'_>, code: i32) -> Verdict {
    let status = if code as u8 == 0 && code != 0 { 1 } else { code as u8 };
    new(Reason::Abort, status, format!("{who} called MPI_Abort with code {code}"))
}

pub fn no_finalize(who: Culprit<'_>) -> Verdict {
    new(Reason::NoFinalize, 1u8, format!("{who} exited without calling MPI_Finalize"))
}

pub fn missed_barrier(who: Culprit<'_>) -> Verdict {
    let message = format!(
        "{who} exited without joining a barrier that other ranks wait in: \
         every rank must call MPI_Init and MPI_Finalize"
    );
    new(Reason::NoFinalize, 1u8, message)
}

pub fn out_of_memory(who: Culprit<'_>, limit: Size, peak: Size) -> Verdict {
    let message = format!(
        "{who} ran out of memory: its limit is {limit} and its peak was {peak}; raise --mem-per-rank"
    );
    new(Reason::Oom, Signal::KILL.exit_code(), message)
}

/// The program or the working directory does not exist.
pub fn not_found(message: impl Into<String>) -> Verdict {
    new(Reason::ExecFailed, 127u8, message)
}

/// The program or the working directory exists and cannot be used.
pub fn not_executable(message: impl Into<String>) -> Verdict {
    new(Reason::ExecFailed, 126u8, message)
}

pub fn stalled(limit: Duration) -> Verdict {
    let limit = show_duration(limit);
    new(
        Reason::Stalled,
        124u8,
        format!("no rank wrote anything for the --stall-timeout of {limit}"),
    )
}

pub fn timeout(limit: Duration) -> Verdict {
    new(Reason::Timeout, 124u8, format!("the job passed its --timeout of {}", show_duration(limit)))
}

pub fn killed(signal: Signal, by: impl fmt::Display) -> Verdict {
    new(Reason::Killed, signal.exit_code(), format!("the job was killed with {signal} by {by}"))
}

/// The verdict on a job that was to follow `predecessor`. `fate` says what became of that.
pub fn dependency(predecessor: JobId, fate: &str) -> Verdict {
    let message = format!("the job was to run --after {predecessor}, which {fate}");
    new(Reason::Dependency, EXIT_LAUNCHER, message)
}

pub fn unschedulable(message: impl Into<String>) -> Verdict {
    new(Reason::Unschedulable, EXIT_LAUNCHER, message)
}

pub fn staging(message: impl Into<String>) -> Verdict {
    new(Reason::Staging, EXIT_LAUNCHER, message)
}

pub fn internal(message: impl Into<String>) -> Verdict {
    new(Reason::Internal, EXIT_LAUNCHER, message)
}

pub fn client_lost(silence: Duration) -> Verdict {
    let message = format!(
        "the job's `mpictl run` was gone for {}; use --detach for a job that should outlive it",
        show_duration(silence)
    );
    new(Reason::ClientLost, EXIT_LAUNCHER, message)
}

pub fn node_lost(node: &NodeName, cause: impl fmt::Display) -> Verdict {
    new(Reason::NodeLost, EXIT_LAUNCHER, format!("node {node} was lost: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_reason_never_reads_as_success() {
        let newer = Verdict { reason: 1000, ..Verdict::default() };
        assert_eq!(final_state(&newer), JobState::ErrorFinished);
        assert_eq!(reason_name(&newer).as_deref(), Some("unknown"));
        assert_eq!(exit_code(&newer), 125);
        assert_eq!(exit_code(&Verdict { exit_code: 124, ..newer }), 124);
        assert_eq!((exit_code(&Verdict::default()), reason_name(&Verdict::default())), (0, None));
    }

    #[test]
    fn an_abort_with_a_code_never_reads_as_success() {
        let node = "n1".parse().unwrap();
        let who = Culprit { process: ProcessId::default(), node: &node, pid: 1 };
        assert_eq!([7, 0, 256, 263, -1].map(|code| abort(who, code).exit_code), [7, 0, 1, 7, 255]);
    }
}

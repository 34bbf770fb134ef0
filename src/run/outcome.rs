//! Ends a run: decides its exit code, and writes its final messages on stderr.

use std::io::{self, ErrorKind};

use mpictl_common::signal::Signal;
use mpictl_common::verdict::{self, EXIT_LAUNCHER};
use mpictl_proto::v1::{JobState, JobStatus, RankStatus, Reason, ShareStatus, Verdict};

use super::attend::ends_job;
use crate::console;
use crate::failure::Failure;
use crate::signals::Signals;
use crate::streams::AttachedStreams;

/// How a job ended, and what is needed to tell the user.
pub struct Outcome {
    /// The job's final status, which holds its verdict.
    pub status: JobStatus,
    /// The job's streams, which may still have output to write. `None` if no job was submitted.
    pub streams: Option<AttachedStreams>,
    /// Why stdout or stderr stopped taking the job's output.
    pub write_error: Option<io::Error>,
    /// How this client ends, if the job goes on without it. `status` then need not be final.
    pub parting: Option<Verdict>,
    /// The verdict is the client's own, because the coordinator was lost, and no user asked for the end.
    pub is_unheard: bool,
}

impl Outcome {
    /// Makes the outcome of a run that ended before any job was accepted.
    pub fn without_job(verdict: Verdict) -> Self {
        let mut status = JobStatus::default();
        set_verdict(&mut status, verdict);
        Self { status, streams: None, write_error: None, parting: None, is_unheard: false }
    }

    /// Prints the ranks' exit codes on stderr, one line for each node. A rank with no code is `-`.
    pub fn list_exit_codes(&self) {
        let code = |rank: &RankStatus| rank.exit_code.map_or("-".into(), |code| code.to_string());
        let line = |share: &ShareStatus| {
            let codes: Vec<String> = share.ranks.iter().map(code).collect();
            console::prefixed(&format!("exit codes on {}: {}", share.node, codes.join(",")))
        };
        let lines = self.status.shares.iter().map(line).reduce(|a, b| a + "\n" + &b);
        if let (Some(streams), Some(lines)) = (&self.streams, lines) {
            streams.notice(lines);
        }
    }

    /// Writes the remaining output and then the verdict, and returns the exit code. `late_failure`
    /// is a failure of mpictl that came after the job's end. A signal that would end the job stops
    /// the wait for output.
    pub async fn conclude(self, late_failure: Option<Failure>, signals: &mut Signals) -> u8 {
        let verdict = self.parting.unwrap_or_else(|| verdict_of(self.status));
        let (code, messages) =
            exit_code_and_messages(verdict, self.write_error.as_ref(), late_failure);
        let Some(streams) = self.streams else {
            messages.iter().for_each(|message| console::say(message));
            return code;
        };
        let lines =
            messages.iter().map(|message| console::prefixed(message)).reduce(|a, b| a + "\n" + &b);
        let late = tokio::select! {
            biased;
            finished = streams.finish(lines) => finished.err().filter(|_| code == 0),
            _ = signals.next_of(ends_job) => None,
        };
        let Some(error) = late else { return code };
        let (code, messages) = exit_code_and_messages(Verdict::default(), Some(&error), None);
        messages.iter().for_each(|message| console::say(message));
        code
    }
}

/// Marks a job as ended, with a verdict that the client made and the coordinator did not.
pub fn set_verdict(status: &mut JobStatus, verdict: Verdict) {
    status.set_state(verdict::final_state(&verdict));
    status.progress.clear();
    status.verdict = Some(verdict);
}

/// Returns the verdict of an ended job. A missing one counts as success only if the job is
/// `FINISHED`.
fn verdict_of(status: JobStatus) -> Verdict {
    let finished = status.state == i32::from(JobState::Finished);
    match status.verdict {
        Some(verdict) => verdict,
        None if finished => Verdict::default(),
        None => verdict::internal("the coordinator did not say how the job ended"),
    }
}

/// Returns the exit code, and the messages for stderr in order.
///
/// A failure of the job itself decides the code, and its verdict comes last. A reader that closed,
/// as in `| head`, gives a code and no message.
fn exit_code_and_messages(
    verdict: Verdict,
    write_error: Option<&io::Error>,
    late_failure: Option<Failure>,
) -> (u8, Vec<String>) {
    let narrow = |code: u32| code.try_into().unwrap_or(EXIT_LAUNCHER);
    let broken_pipe = Signal::PIPE.exit_code();
    let ended_by_us = verdict.reason() == Reason::Killed && verdict.exit_code == broken_pipe;
    let unwritten = write_error.map(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure { code: narrow(broken_pipe), message: String::new() },
        _ => Failure::launcher(format!("cannot write the job's output: {error}")),
    });
    let job = (!ended_by_us || unwritten.is_none())
        .then(|| Failure { code: verdict::exit_code(&verdict), message: verdict.message });
    let all: Vec<_> = [late_failure, unwritten, job].into_iter().flatten().collect();
    let code = all.iter().map(|failure| failure.code).rfind(|code| *code != 0).unwrap_or(0);
    (code, all.into_iter().map(|failure| failure.message).filter(|text| !text.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_reader_is_quiet_and_a_full_disk_is_not() {
        for verdict in [Verdict::default(), verdict::killed(Signal::PIPE, "analyst")] {
            let closed =
                exit_code_and_messages(verdict.clone(), Some(&ErrorKind::BrokenPipe.into()), None);
            assert_eq!(closed, (141, vec![]));
            let (code, messages) =
                exit_code_and_messages(verdict, Some(&ErrorKind::StorageFull.into()), None);
            assert_eq!((code, messages.len()), (125, 1));
        }
    }

    #[test]
    fn an_unknown_reason_or_a_missing_verdict_is_no_success() {
        let code = |state: i32, verdict| {
            let status = JobStatus { state, verdict, ..JobStatus::default() };
            exit_code_and_messages(verdict_of(status), None, None).0
        };
        assert_eq!(code(1000, Some(Verdict { reason: 1000, ..Verdict::default() })), 125);
        assert_eq!(code(JobState::ErrorFinished.into(), None), 125);
        assert_eq!(code(JobState::Finished.into(), None), 0);
    }

    #[test]
    fn the_jobs_own_failure_decides_and_comes_last() {
        let late_failure = || Some(Failure::launcher("no result file"));
        let failed = exit_code_and_messages(verdict::not_found("no program"), None, late_failure());
        assert_eq!(failed, (127, vec!["no result file".into(), "no program".into()]));
        assert_eq!(exit_code_and_messages(Verdict::default(), None, late_failure()).0, 125);
        assert_eq!(exit_code_and_messages(Verdict::default(), None, None), (0, vec![]));
    }
}

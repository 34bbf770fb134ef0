//! The end of a run: its last words on stderr, and its exit code.

use std::io::{self, ErrorKind};

use mpictl_common::signal::Signal;
use mpictl_common::verdict::{self, EXIT_LAUNCHER};
use mpictl_proto::v1::{JobStatus, RankStatus, Reason, ShareStatus, Verdict};

use super::attend::ends_job;
use crate::console;
use crate::failure::Failure;
use crate::signals::Signals;
use crate::streams::Terminal;

pub struct Outcome {
    /// Always holds a verdict.
    pub status: JobStatus,
    pub terminal: Option<Terminal>,
    /// Why stdout or stderr stopped taking the job's output.
    pub write_error: Option<io::Error>,
}

impl Outcome {
    pub fn without_job(verdict: Verdict) -> Self {
        let mut status = JobStatus::default();
        settle(&mut status, verdict);
        Self { status, terminal: None, write_error: None }
    }

    /// One line for each node, with `-` for a rank that has no code.
    pub fn list_exit_codes(&self) {
        let code = |rank: &RankStatus| rank.exit_code.map_or("-".into(), |code| code.to_string());
        let line = |share: &ShareStatus| {
            let codes: Vec<String> = share.ranks.iter().map(code).collect();
            console::signed(&format!("exit codes on {}: {}", share.node, codes.join(",")))
        };
        let lines = self.status.shares.iter().map(line).reduce(|a, b| a + "\n" + &b);
        if let (Some(terminal), Some(lines)) = (&self.terminal, lines) {
            terminal.notice(lines);
        }
    }

    /// Gives the exit code. `mishap` is a failure of our own that came after the job's end.
    pub async fn conclude(self, mishap: Option<Failure>, signals: &mut Signals) -> u8 {
        let verdict = self.status.verdict.unwrap_or_default();
        let (code, messages) = last_words(verdict, self.write_error.as_ref(), mishap);
        let Some(terminal) = self.terminal else {
            messages.iter().for_each(|message| console::say(message));
            return code;
        };
        let lines =
            messages.iter().map(|message| console::signed(message)).reduce(|a, b| a + "\n" + &b);
        let late = tokio::select! {
            biased;
            finished = terminal.finish(lines) => finished.err().filter(|_| code == 0),
            _ = signals.next_of(ends_job) => None,
        };
        let Some(error) = late else { return code };
        let (code, messages) = last_words(Verdict::default(), Some(&error), None);
        messages.iter().for_each(|message| console::say(message));
        code
    }
}

/// Ends a status with a verdict that the coordinator did not give.
pub fn settle(status: &mut JobStatus, verdict: Verdict) {
    status.set_state(verdict::final_state(&verdict));
    status.progress.clear();
    status.verdict = Some(verdict);
}

/// A job's own failure decides the code, and its verdict comes last. A reader that closed is the
/// one failure that needs no words.
fn last_words(
    verdict: Verdict,
    write_error: Option<&io::Error>,
    mishap: Option<Failure>,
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
    let all: Vec<_> = [mishap, unwritten, job].into_iter().flatten().collect();
    let code = all.iter().map(|failure| failure.code).rfind(|code| *code != 0).unwrap_or(0);
    (code, all.into_iter().map(|failure| failure.message).filter(|text| !text.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_reader_is_quiet_and_a_full_disk_is_not() {
        for verdict in [Verdict::default(), verdict::killed(Signal::PIPE, "analyst")] {
            let closed = last_words(verdict.clone(), Some(&ErrorKind::BrokenPipe.into()), None);
            assert_eq!(closed, (141, vec![]));
            let (code, messages) = last_words(verdict, Some(&ErrorKind::StorageFull.into()), None);
            assert_eq!((code, messages.len()), (125, 1));
        }
    }

    #[test]
    fn the_jobs_own_failure_decides_and_comes_last() {
        let mishap = || Some(Failure::launcher("no result file"));
        let failed = last_words(verdict::not_found("no program"), None, mishap());
        assert_eq!(failed, (127, vec!["no result file".into(), "no program".into()]));
        assert_eq!(last_words(Verdict::default(), None, mishap()).0, 125);
        assert_eq!(last_words(Verdict::default(), None, None), (0, vec![]));
    }
}

//! Decides what an attached `run` says about its job's progress, and when. It says nothing about a
//! job that starts quickly and goes well. It does no I/O.

use std::time::Duration;

use mpictl_proto::v1::{JobState, JobStatus};
use tokio::time::Instant;

/// A wait that is shorter than this is not shown.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
/// How long a job may be `STARTING` before that is shown. A large job or a busy machine takes
/// seconds to start, and that is still a run that goes well.
const QUIET_START_PERIOD: Duration = Duration::from_secs(10);

/// Tracks what the job is waiting for, and what the user has been shown.
#[derive(Default)]
pub struct Progress {
    /// Whether the line is redrawn in place, so that it can show a changing count of bytes.
    live: bool,
    moving_files: bool,
    notices_shown: usize,
    /// The job's latest state, or `None` if there is none that this release knows.
    state: Option<JobState>,
    /// When the job last began to wait or to start, and what it is waiting for now.
    waiting: Option<(Instant, String)>,
    shown: String,
}

impl Progress {
    /// Makes a tracker. `live` says whether the line of progress is redrawn in place.
    pub fn new(live: bool) -> Self {
        Self { live, ..Self::default() }
    }

    /// Takes in a new status, and returns those of its notices that have not been shown.
    pub fn update<'a>(&mut self, status: &'a JobStatus, now: Instant) -> &'a [String] {
        let state = JobState::try_from(status.state).ok();
        let same_state = std::mem::replace(&mut self.state, state) == state;
        let since = self.waiting.take().filter(|_| same_state).map_or(now, |(since, _)| since);
        self.moving_files = self.live && !status.transfer.is_empty();
        if self.moving_files {
            self.waiting = Some((since, status.progress.clone()));
        } else if matches!(state, Some(JobState::Pending | JobState::Starting)) {
            let steady = status.steady_progress.as_ref().unwrap_or(&status.progress);
            self.waiting = Some((since, steady.clone()));
        } else {
            self.shown.clear();
        }
        let new = status.notices.get(self.notices_shown..).unwrap_or_default();
        self.notices_shown += new.len();
        new
    }

    /// Returns whether the job is waiting for nodes, starting, or visibly moving files.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Returns when [`take`](Self::take) should next be called, or `None` if there is nothing new.
    pub fn due(&self) -> Option<Instant> {
        let (since, text) = self.waiting.as_ref()?;
        let silent_start = self.state == Some(JobState::Starting) && self.shown.is_empty();
        let quiet =
            if silent_start && !self.moving_files { QUIET_START_PERIOD } else { QUIET_PERIOD };
        (!text.is_empty() && *text != self.shown).then(|| *since + quiet)
    }

    /// Returns what the job is waiting for, and marks it as shown. Changes within the next
    /// [`QUIET_PERIOD`] are shown as one.
    pub fn take(&mut self, now: Instant) -> &str {
        if let Some((since, text)) = &mut self.waiting {
            *since = now;
            self.shown.clone_from(text);
        }
        &self.shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(state: JobState, progress: &str) -> JobStatus {
        JobStatus { state: state.into(), progress: progress.into(), ..JobStatus::default() }
    }

    #[test]
    fn a_wait_is_told_once_and_only_if_it_lasts() {
        let (mut progress, start) = (Progress::default(), Instant::now());
        progress.update(&status(JobState::Pending, "2 cores short"), start);
        progress.update(&status(JobState::Pending, "1 core short"), start + QUIET_PERIOD / 2);
        assert_eq!(progress.due(), Some(start + QUIET_PERIOD));
        assert_eq!(progress.take(start + QUIET_PERIOD), "1 core short");
        assert_eq!(progress.due(), None);

        progress.update(&status(JobState::Starting, "n1 is starting"), start + 9 * QUIET_PERIOD);
        assert_eq!(progress.due(), Some(start + 10 * QUIET_PERIOD));
        progress.update(&status(JobState::Running, "stopping"), start + 9 * QUIET_PERIOD);
        assert_eq!(progress.due(), None);
    }

    #[test]
    fn a_job_that_never_waited_may_take_a_while_to_start_in_silence() {
        let (mut progress, start) = (Progress::default(), Instant::now());
        progress.update(&status(JobState::Starting, "0 of 1 node ready"), start);
        assert_eq!(progress.due(), Some(start + QUIET_START_PERIOD));
    }

    #[test]
    fn an_unknown_state_is_not_taken_for_a_wait() {
        let mut progress = Progress::default();
        let newer = JobStatus { state: 1000, ..status(JobState::Pending, "paused") };
        progress.update(&newer, Instant::now());
        assert_eq!((progress.is_waiting(), progress.due()), (false, None));
    }

    #[test]
    fn bytes_are_counted_only_on_a_terminal() {
        let (start, transfer) = (Instant::now(), "staging in: 1 B of 2 B".to_owned());
        let status = JobStatus {
            transfer,
            steady_progress: Some("n1; staging in".into()),
            ..status(JobState::Starting, "n1; staging in: 1 B of 2 B")
        };
        for (live, quiet, text) in
            [(true, QUIET_PERIOD, &*status.progress), (false, QUIET_START_PERIOD, "n1; staging in")]
        {
            let mut progress = Progress::new(live);
            progress.update(&status, start);
            assert_eq!((progress.due(), progress.take(start)), (Some(start + quiet), text));
        }
    }

    #[test]
    fn each_notice_is_told_once_even_if_the_list_shrinks() {
        let mut progress = Progress::default();
        let mut new = |notices: &[&str]| {
            let notices = notices.iter().map(ToString::to_string).collect();
            progress
                .update(&JobStatus { notices, ..JobStatus::default() }, Instant::now())
                .join(",")
        };
        assert_eq!([new(&["a"]), new(&["a"]), new(&[]), new(&["a", "b"])], ["a", "", "", "b"]);
    }
}

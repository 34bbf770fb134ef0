//! An attached `run` or an `attach`, until the job's output is delivered: passes signals on, says
//! what the job is waiting for, and decides the exit code.

use std::io;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::units::count;
use mpictl_common::verdict;
use mpictl_proto::v1::{AttachResponse, JobState, JobStatus, Reason, TakeOverResponse, Verdict};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::raise;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::attachment::{AttachEvent, Attachment};
use super::files::{Collector, JobEnd, Shipment, Supplier};
use super::leaving;
use super::outcome::{Outcome, set_verdict};
use super::progress::Progress;
use crate::client::Client;
use crate::console::prefixed;
use crate::failure::Failure;
use crate::signals::Signals;
use crate::streams::terminal::RawPermit;
use crate::streams::{self, AttachedStreams, InputMode, Replay, Style};

/// The signals that an attached `run` handles. SIGCONT comes after SIGTSTP, so that the two
/// together leave us running.
pub const SIGNALS: [Signal; 8] =
    [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];

/// How long a user who wants to stop or leave is kept waiting for the coordinator.
pub const LAST_ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// A coordinator in this process stops when we do. It confirms a suspension once the orders are
/// queued, and gets this long to write them out.
const SUSPEND_DELAY: Duration = Duration::from_millis(50);

/// Beyond this many unanswered calls, further signals to deliver are dropped.
const MAX_CALLS: usize = 64;

/// Says whether this signal asks for the job's end.
pub fn ends_job(signal: Signal) -> bool {
    matches!(signal, SIGINT | SIGTERM | SIGHUP | SIGQUIT)
}

/// A job that `attach` has taken over, and how it is to be followed.
pub struct TakenJob {
    pub taken: TakeOverResponse,
    pub style: Style,
    /// Of the output so far, only this many lines of each stream are printed.
    pub tail_lines: Option<u64>,
    pub detach_on_disconnect: bool,
}

/// The state of a `run` that is following its job.
pub struct AttachedRun {
    job: JobId,
    attachment: Attachment,
    streams: AttachedStreams,
    progress: Progress,
    /// A line of progress is on the terminal.
    live: bool,
    status: JobStatus,
    /// The calls that are under way. Each yields a verdict if the run is to end without the
    /// coordinator's.
    calls: JoinSet<Result<Option<Verdict>, Failure>>,
    /// The first signal that asked for the job's end.
    ending: Option<Signal>,
    /// The connection to the coordinator is broken.
    cut: bool,
    write_error: Option<io::Error>,
    /// Why standard input cannot be read. We end the job for that.
    input_error: Option<String>,
    /// After Ctrl-Z, this is when we stop even if the ranks are not known to have stopped.
    stop_at: Option<Instant>,
    /// We have resumed after a stop, and have yet to hear of the SIGCONT that woke us. It may be
    /// reported together with a later Ctrl-Z, which it must not cancel.
    awaits_own_sigcont: bool,
    collector: Option<Collector>,
    _supplier: Option<Supplier>,
    /// The job goes on if we are hung up or cut off.
    detach_on_disconnect: bool,
    /// How we end, once the job is known to go on without us.
    parting: Option<Verdict>,
    /// We have taken the job over, and have yet to hear how far it is.
    has_just_taken_over: bool,
    /// There is one if a rank has a terminal.
    raw_permit: Option<RawPermit>,
}

impl AttachedRun {
    /// Starts to follow a job that we have submitted.
    pub fn new(client: Client, job: JobId, sent: Shipment, style: Style) -> Result<Self, Failure> {
        let (spec, message) = (&sent.spec, sent.spec.message());
        let options = streams::Options {
            style: Style { pty_rank: message.pty.and(message.stdin_rank), ..style },
            stdin: message.stdin_rank.is_some(),
            ranks: spec.size(),
            ..Default::default()
        };
        let mut run = Self::start(client, job, options, message.detach_on_disconnect);
        let clients = run.attachment.clients();
        run.collector = Collector::start(clients.clone(), job, spec);
        run._supplier = Supplier::start(clients, job, sent);
        Ok(run)
    }

    /// Starts to follow a job that we have taken over.
    pub fn taking_up(client: Client, job: JobId, taken_job: TakenJob) -> Self {
        let TakenJob { taken, style, tail_lines, detach_on_disconnect } = taken_job;
        let options = streams::Options {
            style: Style { pty_rank: taken.pty_rank, ..style },
            stdin: true,
            client: taken.client,
            replay: Some(Replay { tail_lines, is_all: taken.has_ended }),
            ..Default::default()
        };
        Self::start(client, job, options, detach_on_disconnect)
    }

    fn start(
        client: Client,
        job: JobId,
        mut options: streams::Options,
        detach_on_disconnect: bool,
    ) -> Self {
        let feeds_terminal = options.style.pty_rank.is_some();
        options.input_mode = InputMode { feeds_terminal, outlives_hang_up: detach_on_disconnect };
        let (attachment, size) =
            (Attachment::open(client.clone(), job, options.client), options.ranks);
        Self {
            has_just_taken_over: options.replay.is_some(),
            collector: None,
            job,
            streams: AttachedStreams::start(
                client.route.clone(),
                client.transport.clone(),
                job,
                options,
            ),
            attachment,
            progress: Progress::new(streams::live_line::is_possible()),
            live: false,
            status: JobStatus { id: job.to_string(), size, ..JobStatus::default() },
            calls: JoinSet::new(),
            ending: None,
            cut: false,
            write_error: None,
            input_error: None,
            stop_at: None,
            awaits_own_sigcont: false,
            _supplier: None,
            detach_on_disconnect,
            parting: None,
            raw_permit: feeds_terminal.then(RawPermit::new),
        }
    }

    /// Follows the job to its end. `in_full` asks for a final status that lists nodes and ranks.
    /// `coordinator_died` is news from elsewhere that the coordinator has ended.
    pub async fn attend(
        mut self,
        signals: &mut Signals,
        in_full: bool,
        coordinator_died: impl Future<Output = Verdict>,
    ) -> Outcome {
        let followed = tokio::select! {
            biased;
            followed = self.follow(signals) => followed,
            verdict = coordinator_died => Err(verdict),
        };
        self.raw_permit = None;
        let is_unheard =
            followed.is_err() && self.status.verdict.is_none() && self.ending.is_none();
        if let Err(cause) = &followed
            && is_unheard
            && self.detach_on_disconnect
        {
            self.parting = Some(leaving::cut_off(self.job, cause));
        }
        if self.parting.is_some() {
            return self.leave(followed.is_ok()).await;
        }
        // A job with results has delivered its output before it finishes, so nothing is missing.
        let has_delivered = self.settle_results(signals).await == Some(JobEnd::ResultsStay);
        match followed {
            Ok(()) if in_full => {
                self.status = self.attachment.client().get(self.job).await.unwrap_or(self.status)
            }
            Ok(()) => {}
            Err(_) if has_delivered => {}
            Err(own) => {
                self.streams.abandon_if_stalled();
                // Output may be missing, so a job that went well is not reported as such.
                let failure = self.status.verdict.take().filter(|it| verdict::exit_code(it) != 0);
                set_verdict(&mut self.status, failure.unwrap_or(own));
            }
        }
        let killed = self.status.verdict.as_ref().is_some_and(|it| it.reason() == Reason::Killed);
        if let Some(cause) = self.input_error.filter(|_| killed && self.ending.is_none()) {
            let remedy = "give --stdin none if the job needs no input";
            let message = format!("cannot read standard input: {cause}; {remedy}");
            set_verdict(&mut self.status, verdict::internal(message));
        }
        let (status, streams, write_error) = (self.status, Some(self.streams), self.write_error);
        Outcome { status, streams, write_error, parting: None, is_unheard }
    }

    /// Ends our part in a job that goes on. `may_answer` says that the coordinator was there until now.
    async fn leave(self, may_answer: bool) -> Outcome {
        if may_answer
            && leaving::if_replaced(self.job, &self.status, self.attachment.number).is_none()
        {
            // Without an answer, the coordinator detaches the job after its node timeout.
            let _ = timeout(LAST_ANSWER_TIMEOUT, self.attachment.detach()).await;
        }
        self.streams.abandon_if_stalled();
        let (status, streams, parting) = (self.status, Some(self.streams), self.parting);
        Outcome { status, streams, write_error: None, parting, is_unheard: false }
    }

    /// Keeps the job's results if the coordinator has said that they stay, and otherwise undoes
    /// them. Returns `None` for a job without results.
    async fn settle_results(&mut self, signals: &mut Signals) -> Option<JobEnd> {
        let collector = self.collector.take()?;
        let end = match self.status.verdict {
            _ if self.status.state == i32::from(JobState::Finished) => JobEnd::ResultsStay,
            Some(_) if self.status.has_partial_results => JobEnd::ResultsStay,
            Some(_) => JobEnd::Failed,
            None => JobEnd::Unheard,
        };
        for notice in collector.finish(end, signals.next_of(ends_job)).await {
            self.say(&notice);
        }
        Some(end)
    }

    /// Handles events until the job's output is delivered, or the job goes on without us. Fails with a
    /// verdict of our own if the coordinator is not there to the end.
    async fn follow(&mut self, signals: &mut Signals) -> Result<(), Verdict> {
        while self.parting.is_none() {
            self.allow_raw_mode();
            tokio::select! {
                event = self.attachment.next() => match event {
                    AttachEvent::Heard(response) => self.on_response(*response),
                    AttachEvent::Cut => self.on_cut(),
                    AttachEvent::Over(end) => return end.map_err(|failure| verdict::internal(failure.message)),
                },
                signal = signals.next() => self.on_signal(signal),
                error = self.streams.reader_closed(), if self.write_error.is_none() => {
                    self.write_error = Some(error);
                    if self.may_leave() {
                        self.parting = Some(leaving::by_signal(self.job, SIGPIPE));
                    } else {
                        self.kill(SIGPIPE);
                    }
                }
                cause = self.streams.input_failed(), if self.input_error.is_none() => {
                    if self.may_leave() {
                        let unread = verdict::internal(format!("cannot read standard input: {cause}"));
                        self.parting = Some(leaving::cut_off(self.job, &unread));
                    } else {
                        self.input_error = Some(cause);
                        self.kill(SIGTERM);
                    }
                }
                Some(Ok(answered)) = self.calls.join_next() => match answered {
                    Ok(None) => {}
                    Ok(Some(own)) => return Err(own),
                    Err(_) if self.status.verdict.is_some() => {}
                    Err(failure) => self.say(&format!("cannot signal the job: {}", failure.message)),
                },
                () = at(self.progress.due()) => {
                    let waiting = self.progress.take(Instant::now()).to_owned();
                    self.show_wait(&waiting);
                }
                () = at(self.stop_at) => self.stop(),
            }
        }
        Ok(())
    }

    /// Lets the user's keys go to the rank's terminal, but only while they can reach it.
    fn allow_raw_mode(&self) {
        let has_ranks = matches!(self.status.state(), JobState::Starting | JobState::Running);
        if let Some(permit) = &self.raw_permit {
            permit.allow(has_ranks && !self.cut && self.stop_at.is_none());
        }
    }

    /// Whether a hang-up now detaches the job, and does not end it.
    fn may_leave(&self) -> bool {
        self.detach_on_disconnect && self.ending.is_none() && self.status.verdict.is_none()
    }

    /// Shows what the job is waiting for. A terminal has the line redrawn, and any other stderr
    /// gets a line for each change.
    fn show_wait(&mut self, waiting: &str) {
        let line = prefixed(&format!("job {}: {waiting}", self.job));
        self.live = streams::live_line::is_possible();
        if self.live { self.streams.live(Some(line)) } else { self.streams.notice(line) }
    }

    fn on_response(&mut self, response: AttachResponse) {
        self.cut = false;
        self.status = response.status.unwrap_or_default();
        self.parting = leaving::if_replaced(self.job, &self.status, self.attachment.number);
        if let Some(array) = &self.status.array {
            let ended = array.finished + array.failed;
            if std::mem::take(&mut self.has_just_taken_over) && ended > 0 {
                let (ended, job) = (count(ended, "member"), self.job);
                let text = format!(
                    "{ended} ended before this; `mpictl logs {job}_INDEX` has the output of each"
                );
                self.streams.notice(prefixed(&text));
            }
            let transport = self.attachment.clients().borrow().transport.clone();
            self.streams.follow_members(&array.live, &transport);
        }
        if let Some(collector) = &self.collector {
            collector.note_attempt(self.status.attempt);
        }
        for notice in self.progress.update(&self.status, Instant::now()) {
            self.streams.notice(prefixed(notice));
        }
        if !self.progress.is_waiting() && std::mem::take(&mut self.live) {
            self.streams.live(None);
        }
        // Whoever ended the job does not want to wait for a reader that has stopped reading.
        let hurried = |verdict: &Verdict| {
            self.ending.is_some() || matches!(verdict.reason(), Reason::Killed | Reason::Timeout)
        };
        if self.status.verdict.as_ref().is_some_and(hurried) {
            self.streams.abandon_if_stalled();
        }
        if let Some(stop_at) = self.stop_at.as_mut().filter(|_| response.suspended) {
            *stop_at = (Instant::now() + SUSPEND_DELAY).min(*stop_at);
        }
    }

    fn on_cut(&mut self) {
        self.streams.dial_again();
        if !std::mem::replace(&mut self.cut, true) && self.ending.is_some() {
            self.explain_delay();
        }
    }

    pub fn on_signal(&mut self, signal: Signal) {
        match signal {
            SIGTSTP => {
                self.attachment.set_suspended(true);
                self.stop_at.get_or_insert(Instant::now() + LAST_ANSWER_TIMEOUT);
            }
            SIGCONT if self.awaits_own_sigcont => self.awaits_own_sigcont = false,
            SIGCONT => self.resume(),
            SIGHUP if self.may_leave() => self.parting = Some(leaving::by_signal(self.job, signal)),
            _ if ends_job(signal) => self.end(signal),
            _ if self.calls.len() < MAX_CALLS => {
                let call = self.attachment.signal(signal.into());
                self.calls.spawn(async { call.await.map(|()| None) });
            }
            _ => {}
        }
    }

    /// Asks for the job's end. A second signal takes the grace away, and limits the wait for the
    /// coordinator.
    fn end(&mut self, signal: Signal) {
        if self.status.verdict.is_some() {
            self.streams.abandon_if_stalled();
        }
        let Some(first) = self.ending else {
            self.ending = Some(signal);
            if self.cut {
                self.explain_delay();
            }
            return self.kill(signal);
        };
        let call = timeout(LAST_ANSWER_TIMEOUT, self.attachment.kill(first.into(), true));
        let fate = match self.detach_on_disconnect {
            true => format!("so it may still run; end it with `mpictl kill {}`", self.job),
            false => "which will end it when it can".to_owned(),
        };
        let message = format!(
            "left job {} without an answer from the coordinator at {}, {fate}",
            self.job,
            self.attachment.client().route
        );
        let unheard = Verdict { message, ..verdict::killed(first.into(), "") };
        self.calls.spawn(async { Ok(call.await.is_err().then_some(unheard)) });
    }

    fn kill(&mut self, signal: Signal) {
        let call = self.attachment.kill(signal.into(), false);
        self.calls.spawn(async { call.await.map(|()| None) });
    }

    /// Stops this process until it is continued. SIGTSTP is caught, so only SIGSTOP can do that.
    fn stop(&mut self) {
        let _ = raise(SIGSTOP);
        self.awaits_own_sigcont = true;
        self.resume();
    }

    fn resume(&mut self) {
        if self.stop_at.take().is_some() {
            self.attachment.set_suspended(false);
        }
    }

    fn explain_delay(&mut self) {
        let route = self.attachment.client().route;
        self.say(&format!("cannot reach the coordinator at {route}; signal again to stop trying"));
    }

    fn say(&mut self, message: &str) {
        self.streams.notice(prefixed(message));
    }
}

/// Waits until the deadline, or for ever if there is none.
async fn at(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

//! The failure policy. Shepherds, agents, providers and timers only report what happened, as a
//! [`Fault`]. This module alone decides the verdict, whether the ranks are stopped, and whether the
//! job restarts.

mod fault;
#[cfg(test)]
mod tests;

use mpictl_common::signal::{Signal, SignalError};
use mpictl_common::spec::{MAX_GROWTHS, MAX_MOVES, Spec};
use mpictl_common::units::count;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, FailureKind, Reason, StoredMove};

use self::fault::sanitised;
pub use self::fault::{Fault, recalled_in, reported_in, shortened};
use super::Time;

/// The message of a verdict that was learnt from [`Fault::Recalled`].
const RECALLED: &str =
    "the job was stopped just before the coordinator restarted, which lost the details";

/// Lists the kinds of failure after which the other ranks are left to run. Shepherds are sent this
/// list, so that after any other kind they do not start ranks that are about to be stopped.
pub fn tolerated(spec: &Spec) -> impl Iterator<Item = FailureKind> {
    let deaths = spec.min_ranks().map(|_| FailureKind::RankEnded);
    [FailureKind::RankEndedAfterFinalize].into_iter().chain(deaths)
}

/// How the ranks are to be stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stop {
    pub signal: Signal,
    pub skip_grace: bool,
}

impl Stop {
    pub const TERM: Self = Self::by(Signal::TERM);

    const fn by(signal: Signal) -> Self {
        Self { signal, skip_grace: false }
    }
}

/// What has been decided about a job's present attempt.
pub struct Outcome {
    attempt: u32,
    /// The attempt's first failure.
    verdict: Option<pb::Verdict>,
    stop: Option<Stop>,
    /// No further attempt will be made, whatever `--restarts` allows.
    last_attempt: bool,
    /// When the verdict became final. A slow reader may still have output to take after that.
    ended_at: Option<Time>,
    /// Grows with each change of the verdict.
    verdicts: u32,
    /// The id of the request that killed the job, if it had one.
    kill_request_id: String,
    /// How many earlier attempts were stopped so that the job could grow.
    growths: u32,
    /// The present attempt is stopped for that, and its verdict only says so.
    is_growing: bool,
    /// How many earlier attempts were given up at no cost, since a node could not prepare them.
    moves: u32,
    /// Whether that is the present attempt's first failure, and what the next would then cost.
    next_move: StoredMove,
}

/// A value that is different after each change of an [`Outcome`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Revision(u32, u32, Option<Stop>, bool, Option<Time>, StoredMove);

impl Default for Outcome {
    fn default() -> Self {
        let (verdict, stop, last_attempt, ended_at, verdicts, kill_request_id) = Default::default();
        Self {
            attempt: 1,
            verdict,
            stop,
            last_attempt,
            ended_at,
            verdicts,
            kill_request_id,
            growths: 0,
            is_growing: false,
            moves: 0,
            next_move: StoredMove::None,
        }
    }
}

impl Outcome {
    /// Applies the policy to one fault.
    pub fn judge(&mut self, fault: Fault, spec: &Spec) {
        match fault {
            Fault::Reported(FailureKind::RankEndedAfterFinalize, verdict) => {
                self.blame(sanitised(verdict));
            }
            Fault::Reported(_, verdict) => {
                // Checkpoints that were not saved must not pass for a growth.
                if self.is_growing && verdict.reason() == Reason::Staging {
                    self.withdraw_verdict();
                }
                self.end_attempt(sanitised(verdict), Stop::TERM);
            }
            Fault::Unprepared(verdict) => {
                if self.verdict.is_none() && self.ended_at.is_none() {
                    let is_free = self.moves < MAX_MOVES;
                    self.next_move = if is_free { StoredMove::Free } else { StoredMove::AsRestart };
                }
                self.end_attempt(sanitised(verdict), Stop::TERM);
            }
            Fault::Inherited(verdict, stop) => self.end_job(verdict, stop, spec),
            Fault::Died { ranks_left, .. } if can_go_on_with(ranks_left, spec) => {}
            Fault::Died { verdict, ranks_left } => {
                let (verdict, fewest) = (sanitised(verdict), spec.min_ranks().unwrap_or(1));
                let left = match ranks_left {
                    0 => "no rank".to_owned(),
                    _ => format!("{}, and --min-ranks is {fewest}", count(ranks_left, "rank")),
                };
                let message = format!("{}; that leaves {left}", verdict.message);
                self.end_attempt(pb::Verdict { message, ..verdict }, Stop::TERM);
            }
            Fault::TooSmall { .. } if !self.may_grow(spec) => {}
            Fault::TooSmall { nodes, possible } => {
                let text = format!("the job has {}, and can have {possible}", count(nodes, "node"));
                self.end_attempt(verdict::internal(text), Stop::by(spec.timeout_signal()));
                self.is_growing = true;
            }
            Fault::CannotProceed(verdict) => self.end_attempt(verdict, Stop::TERM),
            Fault::NodeLost { verdict, was_silent_first } => {
                // A dead node is noticed long after the ranks that talked to it have failed because
                // of it, so it takes the blame from them.
                // A job that grows outlives a loss only if it could have restarted.
                let ends_growth = self.is_growing && self.restarts_left(spec) == 0;
                if (was_silent_first || ends_growth)
                    && !self.last_attempt
                    && self.ended_at.is_none()
                {
                    self.withdraw_verdict();
                }
                self.end_attempt(verdict, Stop::TERM);
            }
            Fault::RanksUnreachable(verdict) => {
                if self.is_growing {
                    self.withdraw_verdict();
                }
                self.blame(verdict);
                self.last_attempt = true;
            }
            Fault::Preempted(verdict) => self.end_attempt(verdict, Stop::by(spec.timeout_signal())),
            Fault::NothingLeftToFinish => self.order_stop(Stop::TERM),
            Fault::Recalled(pb::StopCause { reason, exit_code, ends_job }, stop) => {
                let verdict = pb::Verdict { reason, exit_code, message: RECALLED.to_owned() };
                if ends_job && !self.last_attempt {
                    self.end_job(sanitised(verdict), stop, spec);
                } else if self.stop.is_none() {
                    self.end_attempt(sanitised(verdict), stop);
                }
            }
            Fault::StoppedForLostCause => {
                self.last_attempt = true;
                let verdict = verdict::internal(
                    "the job was stopped while the coordinator could not write its state \
                     directory, and the cause was lost when that restarted",
                );
                self.end_attempt(verdict, Stop::TERM);
            }
            Fault::NotStored(cause) => self.end_job(verdict::internal(cause), Stop::TERM, spec),
            Fault::ProviderFailed(verdict) => self.end_job(verdict, Stop::TERM, spec),
            Fault::TimedOut(limit) => {
                self.end_job(verdict::timeout(limit), Stop::by(spec.timeout_signal()), spec);
            }
            Fault::ClientLost(silence) => {
                self.end_job(verdict::client_lost(silence), Stop::TERM, spec);
            }
            Fault::Killed { signal, skip_grace, by, request_id } => {
                // The kill behind a recalled verdict may be the one that is now repeated.
                let was_killed = self.reason() == Some(Reason::Killed)
                    && !(self.is_recalled() && self.kill_request_id.is_empty());
                let is_repeat = !request_id.is_empty() && request_id == self.kill_request_id;
                let stop = Stop {
                    signal: if signal == Signal::PIPE { Signal::TERM } else { signal },
                    // A second kill does not wait.
                    skip_grace: skip_grace || (was_killed && !is_repeat),
                };
                self.end_job(verdict::killed(signal, by), stop, spec);
                if !was_killed && self.reason() == Some(Reason::Killed) {
                    self.kill_request_id = request_id;
                }
            }
        }
    }

    /// Applies the policy to any fault that comes after the job's results are final. The job has
    /// finished well, so its shares are only told to hurry.
    pub fn stop_without_failure(&mut self) {
        self.last_attempt = true;
        self.order_stop(Stop::TERM);
    }

    /// Takes in that a rank of the attempt may have started, after which a move is a restart like any other.
    pub fn note_rank_started(&mut self) {
        if self.is_moving() {
            self.next_move = StoredMove::AsRestart;
        }
    }

    /// Whether the attempt is given up for one on other nodes, which spends no restart.
    pub fn is_moving(&self) -> bool {
        self.next_move == StoredMove::Free
    }

    /// Whether another attempt will follow this one, as things stand.
    pub fn will_restart(&self, spec: &Spec) -> bool {
        let worth_retrying = self.reason().is_some_and(|reason| match reason {
            Reason::NodeLost => true,
            Reason::RankExit
            | Reason::RankSignal
            | Reason::Abort
            | Reason::NoFinalize
            | Reason::Oom
            | Reason::Stalled
            | Reason::Internal
            | Reason::Staging => spec.restarts_on_any_failure(),
            Reason::None
            | Reason::ExecFailed
            | Reason::Unschedulable
            | Reason::Timeout
            | Reason::Killed
            | Reason::Dependency
            | Reason::ClientLost => false,
        }) || self.next_move == StoredMove::AsRestart;
        let is_free = self.is_growing || self.is_moving();
        !self.last_attempt && (is_free || (worth_retrying && self.restarts_left(spec) > 0))
    }

    /// Whether the present attempt may be stopped for a larger one.
    pub fn may_grow(&self, spec: &Spec) -> bool {
        let has_tries =
            self.growths < MAX_GROWTHS && self.place_in_series(spec) < spec.most_attempts();
        has_tries && self.verdict.is_none() && self.stop.is_none() && !self.last_attempt
    }

    /// Whether the present attempt is being stopped for that.
    pub fn is_growing(&self) -> bool {
        self.is_growing
    }

    pub fn restarts_spent(&self, spec: &Spec) -> u32 {
        (self.place_in_series(spec) - 1)
            .saturating_sub(self.growths + self.moves)
            .min(spec.restarts())
    }

    pub fn restarts_left(&self, spec: &Spec) -> u32 {
        spec.restarts() - self.restarts_spent(spec)
    }

    /// Which of the attempts that the job may make this one is, from 1. See [`series_of`].
    pub fn place_in_series(&self, spec: &Spec) -> u32 {
        self.attempt.saturating_sub(1) % spec.most_attempts() + 1
    }

    /// Gives the present attempt a higher number.
    pub fn skip_to(&mut self, attempt: u32) {
        self.attempt = self.attempt.max(attempt);
    }

    /// Whether the attempt failed in a way that shows that its ranks never all ran.
    pub fn failed_to_start(&self) -> bool {
        matches!(self.reason(), Some(Reason::ExecFailed | Reason::Staging | Reason::Unschedulable))
            || self.next_move != StoredMove::None
    }

    /// Begins the next attempt, and returns the verdict on the last.
    pub fn restart(&mut self) -> pb::Verdict {
        self.attempt += 1;
        self.stop = None;
        self.growths += u32::from(std::mem::take(&mut self.is_growing));
        self.moves += u32::from(std::mem::take(&mut self.next_move) == StoredMove::Free);
        self.verdict.take().unwrap_or_default()
    }

    /// Makes the verdict final. With none, the job has finished well.
    pub fn finalise(&mut self, now: Time) {
        self.ended_at.get_or_insert(now);
    }

    /// The number of the present attempt, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    pub fn verdict(&self) -> Option<&pb::Verdict> {
        self.verdict.as_ref()
    }

    pub fn reason(&self) -> Option<Reason> {
        self.verdict.as_ref().map(pb::Verdict::reason)
    }

    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// The cause that goes with the stop. There is none where a restarted coordinator would need to know more
    /// to make the same decisions.
    pub fn stop_cause(&self) -> Option<pb::StopCause> {
        let is_plain =
            self.stop.is_some() && !self.is_growing && self.next_move == StoredMove::None;
        let &pb::Verdict { reason, exit_code, .. } = self.verdict.as_ref().filter(|_| is_plain)?;
        Some(pb::StopCause { reason, exit_code, ends_job: self.last_attempt })
    }

    pub fn is_last_attempt(&self) -> bool {
        self.last_attempt
    }

    pub fn ended_at(&self) -> Option<Time> {
        self.ended_at
    }

    pub fn revision(&self) -> Revision {
        Revision(
            self.attempt,
            self.verdicts,
            self.stop,
            self.last_attempt,
            self.ended_at,
            self.next_move,
        )
    }

    pub fn write_to(&self, stored: &mut pb::StoredJob) {
        stored.attempt = self.attempt;
        stored.verdict = self.verdict.clone();
        stored.stop_signal = self.stop.map(|stop| stop.signal.number());
        stored.stop_now = self.stop.is_some_and(|stop| stop.skip_grace);
        stored.last_attempt = self.last_attempt;
        stored.ended_at_ms = self.ended_at.map(|time| time.0);
        stored.kill_request_id = self.kill_request_id.clone();
        (stored.growths, stored.is_growing) = (self.growths, self.is_growing);
        (stored.moves, stored.next_move) = (self.moves, self.next_move.into());
    }

    pub fn restore(stored: &pb::StoredJob) -> Result<Self, SignalError> {
        let signal = stored.stop_signal.map(Signal::try_from).transpose()?;
        Ok(Self {
            attempt: stored.attempt,
            verdict: stored.verdict.clone(),
            stop: signal.map(|signal| Stop { signal, skip_grace: stored.stop_now }),
            last_attempt: stored.last_attempt,
            ended_at: stored.ended_at_ms.map(Time),
            verdicts: 0,
            kill_request_id: stored.kill_request_id.clone(),
            growths: stored.growths,
            is_growing: stored.is_growing,
            moves: stored.moves,
            next_move: stored.next_move(),
        })
    }

    /// Ends the job. A failure that would only have led to a restart does not keep the verdict.
    fn end_job(&mut self, verdict: pb::Verdict, stop: Stop, spec: &Spec) {
        if self.will_restart(spec) {
            self.withdraw_verdict();
        }
        self.end_attempt(verdict, stop);
        self.last_attempt = true;
    }

    fn withdraw_verdict(&mut self) {
        (self.verdict, self.is_growing, self.next_move) = (None, false, StoredMove::None);
    }

    fn end_attempt(&mut self, verdict: pb::Verdict, stop: Stop) {
        self.blame(verdict);
        self.order_stop(stop);
    }

    fn is_recalled(&self) -> bool {
        self.verdict.as_ref().is_some_and(|verdict| verdict.message == RECALLED)
    }

    /// Records the verdict, unless an earlier failure has decided it. A recalled one gets its message back
    /// when the same fault is heard of again.
    fn blame(&mut self, verdict: pb::Verdict) {
        let is_open = self.verdict.as_ref().is_none_or(|earlier| {
            self.is_recalled()
                && (earlier.reason, earlier.exit_code) == (verdict.reason, verdict.exit_code)
        });
        if is_open && self.ended_at.is_none() {
            self.verdict = Some(verdict);
            self.verdicts += 1;
        }
    }

    /// Records the stop. A later one keeps the first signal, and can only skip the grace.
    fn order_stop(&mut self, stop: Stop) {
        self.stop.get_or_insert(stop).skip_grace |= stop.skip_grace;
    }
}

/// Whether an attempt that has lost ranks goes on with this many.
pub fn can_go_on_with(ranks_left: u32, spec: &Spec) -> bool {
    spec.min_ranks().is_some_and(|fewest| ranks_left >= fewest)
}

/// The series that an attempt's number lies in. It is 0 unless the coordinator has been restored from a
/// backup, after which a job counts its attempts in a new series.
pub fn series_of(attempt: u32, spec: &Spec) -> u32 {
    attempt.saturating_sub(1) / spec.most_attempts()
}

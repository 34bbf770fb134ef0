//! Lists the times at which something happens to a job by itself, and acts on them.

use std::time::Duration;

use mpictl_common::units::show_duration;
use mpictl_common::verdict;

use super::growth::Growth;
use super::{Advance, Job, Phase, Waiting};
use crate::cluster::attempt::Attempt;
use crate::cluster::failure::Fault;
use crate::cluster::{Context, Settings, Time};

/// How long the end of a stopped job is kept from watchers while a slow reader takes its output.
const READER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long after the grace a stopped job waits for a share that has never answered. An agent that works
/// has by then killed such a share, cleaned up and said so.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Debug, Clone, Copy)]
pub(super) enum Deadline {
    /// The job's `--timeout`.
    Timeout(Duration),
    /// Every share has been quiet for the job's `--stall-timeout`.
    Stall,
    ClientLost,
    /// The delay before a restart is over.
    Delay,
    /// The job has waited this long for nodes.
    Queue(Duration),
    /// The job's `--start-timeout`.
    Start,
    /// See [`READER_TIMEOUT`].
    Reader,
    /// See [`ANSWER_TIMEOUT`].
    Answer,
    /// A spawn has waited too long for cores.
    Spawn,
    /// Nodes have taken too long to send their stacks.
    Trace,
    /// The ranks of the lost shares are surely dead.
    LostRanks,
    /// An elastic job has waited long enough for further nodes.
    Gather,
    /// The job's `--grow-after`.
    Growth,
}

impl Job {
    /// Lists every deadline that applies now. Acting on one must take it off this list.
    pub(super) fn deadlines(
        &self,
        settings: Settings,
    ) -> impl Iterator<Item = (Time, Deadline)> + use<> {
        let (of_phase, has_work_left) = match &self.phase {
            Phase::Queued(Waiting { delay: Some(_), .. }) => {
                (Some((self.since, Deadline::Delay)), true)
            }
            Phase::Queued(waiting) => {
                let limit = settings.queue_limit(&self.spec);
                let since = waiting.corrected_since.unwrap_or(self.since);
                let queue = limit.map(|limit| (since + limit, Deadline::Queue(limit)));
                // A job that could start does so at its limit, with the nodes that it has.
                let gather =
                    |end: Time| (queue.map_or(end, |(at, _)| at.min(end)), Deadline::Gather);
                (waiting.gathers_until.map(gather).or(queue), true)
            }
            Phase::Placed(attempt) => (
                self.deadline_of(attempt),
                attempt.ranks_gone_at().is_none() || self.outcome.will_restart(&self.spec),
            ),
            Phase::Held | Phase::Dealing => (None, false),
            Phase::Ended(_) => return [None; 5].into_iter().flatten(),
        };
        let can_time_out =
            has_work_left && !self.outcome.is_last_attempt() && !self.traces.delay_timeout();
        let timeout = self.started_at().zip(self.spec.timeout()).filter(|_| can_time_out);
        // A member's client speaks only to its array, and no client can speak before it has the job's id.
        let needs_client = settings.policy.watches_clients
            && self.is_accepted()
            && self.attachment.is_attached()
            && self.array_id().is_none();
        let client = self.client.silent_since().filter(|_| needs_client);
        let all = [
            timeout.map(|(start, limit)| (start + limit, Deadline::Timeout(limit))),
            client.map(|since| (since + settings.timeouts.lost_after(), Deadline::ClientLost)),
            of_phase,
            (self.has_stalled() && !self.traces.is_for_stall)
                .then_some((self.since, Deadline::Stall)),
            self.traces.give_up_at().map(|at| (at, Deadline::Trace)),
        ];
        all.into_iter().flatten()
    }

    /// Whether the attempt has stalled, and is not being stopped yet.
    pub(super) fn has_stalled(&self) -> bool {
        self.outcome.stop().is_none() && self.phase.attempt().is_some_and(Attempt::has_stalled)
    }

    /// Converts the stored times that the job's limits count from to this coordinator's clock.
    pub fn correct_times(&mut self, correct: impl Fn(Time) -> Time) {
        self.corrected_start = self.started_at.map(&correct);
        self.meter.correct_time(&correct);
        if let Phase::Queued(waiting @ Waiting { delay: None, .. }) = &mut self.phase {
            waiting.corrected_since = Some(correct(self.since));
        }
    }

    /// The earliest deadline of a placed attempt.
    fn deadline_of(&self, attempt: &Attempt) -> Option<(Time, Deadline)> {
        let stopping = self.outcome.stop().is_some();
        // No node is given its share while that cannot be stored, so the job is as good as queued.
        let start = (!attempt.has_run() && !stopping && !self.saving.is_failing())
            .then(|| (self.since + self.spec.start_timeout(), Deadline::Start));
        let only_output_is_left =
            stopping && !self.has_ended() && !self.outcome.will_restart(&self.spec);
        let reader = attempt.ranks_gone_at().filter(|_| only_output_is_left);
        let reader = reader.map(|gone_at| (gone_at + READER_TIMEOUT, Deadline::Reader));
        let spawns = attempt.pending_spawns().iter().map(|it| (it.give_up_at, Deadline::Spawn));
        let answer_due = |since| (since + self.spec.grace() + ANSWER_TIMEOUT, Deadline::Answer);
        let answer = attempt.unanswered_since().map(answer_due);
        let lost_ranks = attempt.lost_ranks_dead_at().map(|at| (at, Deadline::LostRanks));
        let growth =
            if let Growth::DueAt(at) = self.growth { Some((at, Deadline::Growth)) } else { None };
        let all = [start, reader, answer, lost_ranks, growth].into_iter().flatten();
        all.chain(spawns).min_by_key(|(at, _)| *at)
    }

    /// Acts on the deadlines that have passed.
    pub(super) fn apply_deadlines(&mut self, context: &mut Context) -> Advance {
        let (now, mut advance) = (context.now, Advance::Done);
        for (_, deadline) in self.deadlines(context.settings).filter(|(at, _)| *at <= now) {
            match deadline {
                Deadline::Timeout(limit) => {
                    if self.spec.stacks_on_timeout() && self.traces.request_at_timeout() {
                        self.start_trace(context);
                        advance = Advance::Again;
                    } else {
                        self.judge(Fault::TimedOut(limit));
                    }
                }
                Deadline::Stall => {
                    self.traces.is_for_stall = true;
                    self.start_trace(context);
                    advance = Advance::Again;
                }
                Deadline::ClientLost => self.lose_client(context),
                Deadline::Delay => {
                    if let Phase::Queued(waiting) = &mut self.phase {
                        waiting.delay = None;
                    }
                    context.queue.request_pass();
                    advance = Advance::Again;
                }
                Deadline::Queue(limit) => {
                    let option = match self.spec.queue_timeout() {
                        Some(_) => "--queue-timeout",
                        None => "--start-timeout",
                    };
                    let (limit, why) = (show_duration(limit), self.progress());
                    self.give_up(format!("the job passed its {option} of {limit} while {why}"));
                }
                Deadline::Start => {
                    let (limit, why) = (show_duration(self.spec.start_timeout()), self.progress());
                    self.give_up(format!("the job passed its --start-timeout of {limit}: {why}"));
                }
                // The scheduler refuses the spawn.
                Deadline::Spawn => context.queue.request_pass(),
                Deadline::Reader => self.outcome.finalise(now),
                Deadline::Answer => self.abandon_silent_shares(context),
                Deadline::LostRanks => self.declare_lost_ranks(context),
                Deadline::Gather => {
                    if let Phase::Queued(waiting) = &mut self.phase {
                        waiting.gathers_until = None;
                    }
                    context.queue.request_pass();
                    advance = Advance::Again;
                }
                Deadline::Growth => self.growth = Growth::Due { is_ready: false },
                // `finish_trace` has acted on it.
                Deadline::Trace => {}
            }
        }
        advance
    }

    /// Ends the job without the shares that have never answered. Their nodes still renew their leases,
    /// so no further attempt would be safe.
    fn abandon_silent_shares(&mut self, context: &mut Context) {
        let silent = self.phase.attempt().into_iter().flat_map(Attempt::silent_shares);
        for (share, node) in silent.collect::<Vec<_>>() {
            self.notice(&format!("node {node} never answered about the job; restart its agent"));
            let cause = "it never answered about the job";
            self.lose_share(share, &node, cause, None, context);
            self.judge(Fault::RanksUnreachable(verdict::node_lost(&node, cause)));
            self.teardowns.add_unawaited(&node, self.outcome.attempt());
        }
    }

    /// Ends the job as unschedulable.
    pub(super) fn give_up(&mut self, message: String) {
        self.judge(Fault::CannotProceed(verdict::unschedulable(message)));
    }
}

//! Moves a job between its phases.
//!
//! ```text
//! Held -> Queued     its predecessors have ended; an array goes to Dealing instead
//! Dealing -> Ended   every member has ended
//! Queued -> Placed   the scheduler has found room for all ranks
//! Placed -> Queued   every share is done, and the failure is one to restart on, or the job grows or moves
//! Placed -> Ended    every share is done
//! Queued -> Queued   a node holds an attempt that a restored coordinator does not know
//! Queued -> Ended    killed, timed out, or it cannot fit
//! ```

use std::cmp::Reverse;
use std::time::Duration;

use super::growth::Growth;
use super::{Delay, Job, Phase, Waiting};
use crate::cluster::attempt::Attempt;
use crate::cluster::queue::Ticket;
use crate::cluster::resources::Resources;
use crate::cluster::scheduler::JobPlacement;
use crate::cluster::{Context, Effect};

/// An attempt that ends sooner than this after it was placed has failed quickly.
const QUICK_FAILURE: Duration = Duration::from_secs(60);
/// The pause after the second quick failure in a row. It doubles with each further one.
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);

/// Whether a job may have further moves to make without any new event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Advance {
    Done,
    /// Call `advance` again after the scheduler has run.
    Again,
}

impl Job {
    /// Puts a new or a restored job in the queue, or on its nodes.
    pub fn enter(&mut self, context: &mut Context) {
        let lease = self.lease(context.settings);
        let attempt = match &mut self.phase {
            Phase::Placed(attempt) => attempt,
            Phase::Queued(_) => return context.queue.add(self.arrival, self.ticket()),
            Phase::Held | Phase::Dealing | Phase::Ended(_) => {
                return context.queue.add_unassessed(self.id);
            }
        };
        context.queue.note_placed(self.arrival, self.id);
        self.size = attempt.size();
        let missing = attempt.book(self.id, &mut context.nodes, lease);
        self.charge_user(context);
        if self.is_growing() {
            context.queue.add_growing(self.id);
        }
        self.announce_nodes(context);
        for (share, node) in missing {
            let cause = "it was gone before the coordinator restarted";
            self.lose_share(share, &node, cause, Some(context.now), context);
        }
    }

    /// Moves a queued job to the nodes that the scheduler chose.
    pub fn start(&mut self, placement: JobPlacement, context: &mut Context) {
        self.read_meter(context);
        self.take_unused_number(&context.epoch);
        let mut attempt = Attempt::new(placement, &context.nodes);
        attempt.choose_leader(&mut context.nodes, &mut context.effects);
        self.phase = Phase::Placed(attempt.into());
        self.since = context.now;
        self.enter(context);
    }

    /// Makes the moves that follow from what has happened to the job, and from the time.
    pub fn advance(&mut self, context: &mut Context) -> Advance {
        self.note_progress(context);
        self.finish_trace(context);
        let advance = self.apply_deadlines(context);
        self.move_results_on();
        // A deadline that stops the job can end shares that never started.
        self.note_progress(context);
        match &mut self.phase {
            // Only the queue can restart a job that a restored coordinator finds to have run already.
            Phase::Held if self.awaited.is_empty() || self.outcome.will_restart(&self.spec) => {
                self.awaited.clear();
                (self.phase, self.since) = (self.role.first_phase(), context.now);
                self.enter(context);
                return Advance::Again;
            }
            Phase::Dealing => {
                if self.deal(context) {
                    self.end(context);
                }
            }
            Phase::Queued(_) if self.outcome.will_restart(&self.spec) => self.restart(context),
            Phase::Held | Phase::Queued(_) if self.outcome.verdict().is_some() => self.end(context),
            Phase::Placed(attempt) => {
                attempt.choose_leader(&mut context.nodes, &mut context.effects);
                attempt.note_worlds(&mut context.nodes);
                // A job that has gone on without a node does not finish while ranks may be alive there.
                let awaits_lease =
                    attempt.lost_ranks_dead_at().is_some() && self.outcome.stop().is_none();
                match (attempt.is_over() && !awaits_lease, self.outcome.will_restart(&self.spec)) {
                    (true, true) => self.restart(context),
                    (true, false) => self.end(context),
                    (false, _) => {}
                }
            }
            Phase::Held | Phase::Queued(_) | Phase::Ended(_) => {}
        }
        self.read_meter(context);
        advance.max(self.note_readiness(context))
    }

    /// Tells the caller which nodes the attempt has shares on.
    pub(super) fn announce_nodes(&self, context: &mut Context) {
        if let Some(attempt) = self.phase.attempt() {
            let nodes = attempt.nodes().cloned().collect();
            context.effects.push(Effect::AttemptPlaced(self.attempt_id(), nodes));
        }
    }

    fn ticket(&self) -> Ticket {
        let (job, owner, since) = (self.id, self.owner.clone(), self.since);
        let cores = Resources::least_of(&self.spec).cores;
        Ticket { job, owner, priority: Reverse(self.priority), cores, since }
    }

    /// Notes when every share has started, and when every rank is gone.
    fn note_progress(&mut self, context: &mut Context) {
        let Some(attempt) = self.phase.attempt_mut() else { return };
        if attempt.may_have_started() {
            self.outcome.note_rank_started();
        }
        if !self.outcome.failed_to_start() {
            attempt.note_started();
        }
        if self.outcome.stop().is_some() {
            attempt.note_stopping(context.now);
        }
        // A job that stops of its own accord keeps its nodes until it is back in the queue.
        let unconfirmed = match self.outcome.is_growing() && !attempt.is_over() {
            true => Vec::new(),
            false => attempt.note_ranks_gone(self.id, &mut context.nodes, context.now),
        };
        if attempt.has_run() {
            self.started_at.get_or_insert(context.now);
            self.note_running(context.now);
        }
        if !self.is_stored() {
            for node in unconfirmed {
                context.nodes.await_save(&node, self.id);
                self.nodes_awaiting_save.push(node);
            }
        }
    }

    fn restart(&mut self, context: &mut Context) {
        let (now, is_moving) = (context.now, self.outcome.is_moving());
        let grown = self.phase.attempt().filter(|_| self.is_growing());
        let grows_from = grown.map(|attempt| attempt.holdings().count() as u32);
        self.quick_failures = match now < self.since + QUICK_FAILURE {
            _ if grows_from.is_some() || is_moving => 0,
            true => self.quick_failures + 1,
            false => 1,
        };
        let fence = self.phase.attempt().and_then(Attempt::fence).filter(|end| *end > now);
        self.since = fence.unwrap_or(now).max(now + back_off(self.quick_failures));
        let delay = fence.map(|_| Delay::Fence).or((self.since > now).then_some(Delay::BackOff));
        self.hold_shown_attempt();
        self.leave_phase(
            Phase::Queued(Waiting { delay, grows_from, ..Waiting::default() }),
            context,
        );
        let cause = self.outcome.restart().message;
        let attempt = self.outcome.attempt();
        match is_moving {
            true => self
                .notice(&format!("{cause}; moving the job to other nodes, as attempt {attempt}")),
            false => self.notice_restart(&cause),
        }
        self.enter(context);
    }

    fn end(&mut self, context: &mut Context) {
        // A job that was stopped tells no rank, so this only shows them as dead.
        self.declare_lost_ranks(context);
        let shares = self.phase.attempt().map(|attempt| attempt.share_statuses(|_| None));
        self.leave_phase(Phase::Ended(shares.unwrap_or_default()), context);
        self.outcome.finalise(context.now);
    }

    /// Takes the job out of the queue or off its nodes.
    fn leave_phase(&mut self, next: Phase, context: &mut Context) {
        context.queue.withdraw(self.arrival, self.id);
        self.growth = Growth::NotRunning;
        if let Phase::Placed(attempt) = std::mem::replace(&mut self.phase, next) {
            self.meter_end_of(&attempt, context);
            self.unwritten.drop_attempt();
            for node in attempt.leave_nodes(self.id, &mut context.nodes) {
                self.tear_down(&node, self.outcome.attempt(), &mut context.nodes);
            }
            context.effects.push(Effect::AttemptOver(self.attempt_id()));
        }
    }
}

/// The pause before the next attempt, after this many quick failures in a row.
fn back_off(quick_failures: u32) -> Duration {
    let Some(doublings) = quick_failures.checked_sub(2) else { return Duration::ZERO };
    FIRST_BACK_OFF.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_BACK_OFF)
}

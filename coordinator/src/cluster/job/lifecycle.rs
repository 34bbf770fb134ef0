//! Moves a job between its phases.
//!
//! ```text
//! Queued -> Placed   the scheduler has found room for all ranks
//! Placed -> Queued   every share is done, and the failure is one to restart on
//! Placed -> Ended    every share is done
//! Queued -> Ended    killed, timed out, or it cannot fit
//! ```

use super::{Job, Phase, Waiting};
use crate::cluster::attempt::Attempt;
use crate::cluster::scheduler::JobPlacement;
use crate::cluster::{Context, Effect, Time};

/// Whether a job may have further moves to make without any new event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Advance {
    Done,
    /// Call `advance` again after the scheduler has run.
    Again,
}

impl Job {
    /// Puts a new or a restored job in the queue, or on its nodes.
    pub fn enter(&mut self, context: &mut Context) {
        let Some(attempt) = self.phase.attempt_mut() else {
            return context.queue.add(self.arrival, self.id);
        };
        let safe_at = context.now + context.settings.timeouts.lease_margin();
        let missing = attempt.book(self.id, &mut context.nodes, safe_at);
        self.announce_nodes(context);
        for (share, node) in missing {
            self.lose_share(share, &node, "it was gone before the coordinator restarted", context);
        }
    }

    /// Moves a queued job to the nodes that the scheduler chose.
    pub fn start(&mut self, placement: JobPlacement, context: &mut Context) {
        context.queue.remove_placed(self.arrival);
        self.phase = Phase::Placed(Attempt::new(placement, &context.nodes).into());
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
            Phase::Queued(_) if self.outcome.verdict().is_some() => self.end(context),
            Phase::Placed(attempt) => {
                attempt.note_worlds(&mut context.nodes);
                match (attempt.is_over(), self.outcome.will_restart(&self.spec)) {
                    (true, true) => self.restart(context),
                    (true, false) => self.end(context),
                    (false, _) => {}
                }
            }
            Phase::Queued(_) | Phase::Ended(_) => {}
        }
        advance
    }

    /// Tells the caller which nodes the attempt has shares on.
    pub(super) fn announce_nodes(&self, context: &mut Context) {
        if let Some(attempt) = self.phase.attempt() {
            let nodes = attempt.nodes().cloned().collect();
            context.effects.push(Effect::AttemptPlaced(self.attempt_id(), nodes));
        }
    }

    /// Notes when every share has started, and when every rank is gone.
    fn note_progress(&mut self, context: &mut Context) {
        let Some(attempt) = self.phase.attempt_mut() else { return };
        if !self.outcome.failed_to_start() {
            attempt.note_started();
        }
        if attempt.has_run() {
            self.started_at.get_or_insert(context.now);
        }
        let unconfirmed = attempt.note_ranks_gone(&mut context.nodes, context.now);
        if !self.is_stored() {
            for node in unconfirmed {
                context.nodes.await_save(&node, self.id);
                self.saving.add_waiting_node(node);
            }
        }
    }

    fn restart(&mut self, context: &mut Context) {
        let fence = self.phase.attempt().and_then(Attempt::fence);
        self.since = fence.unwrap_or(Time(0)).max(context.now);
        let waiting = Waiting { fenced: self.since > context.now, ..Waiting::default() };
        self.leave_phase(Phase::Queued(waiting), context);
        let cause = self.outcome.restart().message;
        self.notice_restart(&cause);
        self.enter(context);
    }

    fn end(&mut self, context: &mut Context) {
        let shares = self.phase.attempt().map(|attempt| attempt.share_statuses(|_| None));
        self.leave_phase(Phase::Ended(shares.unwrap_or_default()), context);
        self.outcome.finalise(context.now);
    }

    /// Takes the job out of the queue or off its nodes.
    fn leave_phase(&mut self, next: Phase, context: &mut Context) {
        context.queue.withdraw(self.arrival);
        if let Phase::Placed(attempt) = std::mem::replace(&mut self.phase, next) {
            for node in attempt.leave_nodes(self.id, &mut context.nodes) {
                self.tear_down(&node, self.outcome.attempt(), &mut context.nodes);
            }
            context.effects.push(Effect::AttemptOver(self.attempt_id()));
        }
    }
}

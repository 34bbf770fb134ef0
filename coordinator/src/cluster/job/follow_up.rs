//! Stores a job, and then acts on it. An order or an answer follows the storing of the decision
//! behind it, so that nobody acts on something that a restarted coordinator would not know. The exception is an
//! order to stop, which does not wait for a slow or broken disk. It carries its cause, so a restarted coordinator can
//! learn that from the shares.

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::units::millis;
use mpictl_proto::v1::{self as pb, Reason, order::Kind};

use super::{Job, Shown};
use crate::cluster::attempt::{Attempt, Instructions};
use crate::cluster::failure::Fault;
use crate::cluster::nodes::Nodes;
use crate::cluster::time::Alarm;
use crate::cluster::{Context, Effect, LeaseRule, Settings};

impl Job {
    /// Stores what has changed, sends what is due, shows the result and sets the job's next alarm.
    pub fn follow_up(&mut self, context: &mut Context) {
        if self.saving.begin(self.revision(), context.now) {
            let record = self.take_record(context.now);
            context.effects.push(Effect::Save(self.id, record));
        }
        let is_stored = self.is_stored();
        // Output must wait for a new client before that client is answered.
        if is_stored || self.saving.is_failing() {
            self.show_client(context);
        }
        if is_stored {
            self.shown_attempt = None;
            context.effects.push(Effect::Acknowledge(self.id));
        } else if let Some(cause) = self.saving.failure(self.revision()) {
            context.effects.push(Effect::Unstored(self.id, cause.to_owned()));
        }
        // A slow or broken disk must not keep ranks from being stopped. Only their end is kept from users.
        let mut stop_at = self.outcome.stop_cause().and(self.saving.slow_at());
        let is_stop_due = stop_at.take_if(|at| *at <= context.now).is_some();
        if is_stored || self.saving.is_failing() || is_stop_due {
            self.send_orders(context);
        }
        // A job that has left its nodes is shown as ended once they are clean.
        let has_left_nodes = self.has_left_nodes();
        let is_over = is_stored && has_left_nodes && self.teardowns.are_done();
        if is_over || (is_stored && self.has_ended() && !has_left_nodes) {
            self.shown = self.shown.max(Shown::Verdict);
        }
        context.effects.push(Effect::Publish(self.id, Box::new(self.summary())));
        if is_over && std::mem::replace(&mut self.shown, Shown::Over) != Shown::Over {
            context.effects.push(Effect::Over(self.id));
            context.ended.push((self.id, self.outcome.verdict().cloned().unwrap_or_default()));
        }
        let deadlines = self.deadlines(context.settings).map(|(at, _)| at);
        let next = deadlines.chain(self.saving.retry_at()).chain(stop_at).min();
        context.alarms.set(Alarm::Job(self.id), next);
    }

    /// Whether the store has every decision about the job.
    pub fn is_stored(&self) -> bool {
        self.saving.has_stored(self.revision())
    }

    /// Whether the job's submission is stored.
    pub fn is_accepted(&self) -> bool {
        !self.saving.is_new()
    }

    /// Whether the job has ended, that is stored, and no node holds any of it.
    pub fn can_be_forgotten(&self) -> bool {
        self.shown == Shown::Over && self.is_stored() && self.teardowns.are_done()
    }

    /// Takes in the result of a write. Fails with the cause if the job's submission could not be
    /// stored. The job then holds nothing, and must be dropped.
    pub fn saved(
        &mut self,
        result: Result<(), String>,
        context: &mut Context,
    ) -> Result<(), String> {
        // A member was accepted with its array.
        let was_submission = !self.is_accepted() && self.array_id().is_none();
        // The start timeout begins when the nodes can be told to start.
        if self.saving.is_failing() && self.phase.attempt().is_some_and(|it| !it.has_run()) {
            self.since = context.now;
        }
        // The client learns the job's id only now, so it could not have spoken before.
        if was_submission {
            self.client.forgive_silence(context.now);
        }
        // A provider hears of a job only once it is accepted.
        if was_submission && context.settings.policy.has_provider {
            context.queue.request_pass();
        }
        self.unwritten.finish_write(result.is_ok());
        self.saving.finish(result.clone(), context.now);
        let rejection = result.err().filter(|_| was_submission);
        if let Some(cause) = &rejection {
            // No node has heard of the job, so failing it frees at once all that it holds.
            self.judge(Fault::NotStored(cause.clone()));
            self.advance(context);
        }
        if rejection.is_some() || self.is_stored() {
            for node in self.nodes_awaiting_save.drain(..) {
                context.nodes.job_saved(&node, self.id);
            }
        }
        rejection.map_or(Ok(()), Err)
    }

    /// Has a node tear down its share of a past attempt, once the end of that attempt is stored.
    pub fn tear_down(&mut self, node: &NodeName, attempt: u32, nodes: &mut Nodes) {
        nodes.await_teardown(node, self.id);
        self.teardowns.add(node, attempt);
    }

    fn send_orders(&mut self, context: &mut Context) {
        let attempt = self.phase.attempt();
        let salvage = attempt.and_then(Attempt::salvage);
        // Staging that fails after the ranks have run is a failed upload.
        let upload_failed = attempt.is_some_and(|it| {
            it.has_salvage_failed()
                || (it.has_run() && self.outcome.reason() == Some(Reason::Staging))
        });
        let instructions = Instructions {
            id: self.attempt_id(),
            spec: &self.spec,
            index: self.role.index(),
            user: context.settings.policy.runs_as_submitter.then(|| self.owner.as_str()),
            epoch: context.epoch.current(),
            restarts_spent: self.outcome.restarts_spent(&self.spec),
            stop: self.outcome.stop().map(|stop| pb::Stop {
                signal: stop.signal.number(),
                grace_ms: if stop.skip_grace { 0 } else { millis(self.spec.grace()) },
                keep_results: upload_failed && salvage.is_none(),
                hurried: stop.skip_grace,
                salvage,
                cause: self.outcome.stop_cause(),
            }),
            suspended: self.client.is_suspended(),
            is_stored: self.is_stored(),
            awaits_roll_call: self.awaits_roll_call(),
        };
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.send_orders(&instructions, &context.nodes, &mut context.effects);
        }
        // A node that has torn a share down would start it again if it were asked to.
        if instructions.is_stored {
            for (node, attempt) in self.teardowns.take_unordered() {
                let id = AttemptId { job: self.id, attempt };
                let release = pb::Release { epoch: Some(instructions.epoch) };
                context.effects.push(Effect::order(&node, id, Kind::Release(release)));
            }
        }
    }

    /// The lease that the present attempt's new shares are granted.
    pub(super) fn lease(&self, Settings { timeouts, policy }: Settings) -> Option<pb::Lease> {
        let outlives_nodes = self.outcome.restarts_left(&self.spec) > 0 || self.outlives_ranks();
        let without_coordinator = match policy.leases {
            LeaseRule::None => return None,
            LeaseRule::OrphanTimeout if !outlives_nodes => timeouts.orphaned_after(),
            LeaseRule::OrphanTimeout | LeaseRule::NodeTimeout => timeouts.lost_after(),
        };
        Some(pb::Lease {
            coordinator_ms: millis(without_coordinator),
            agent_ms: millis(timeouts.lost_after()),
            coordinator_suspends: policy.leases == LeaseRule::NodeTimeout,
        })
    }
}

//! Carries out what the cluster has decided, in the order that it decided it.

use mpictl_common::ids::{JobId, NodeName};
use mpictl_common::states::State;
use mpictl_common::task;
use mpictl_common::verdict::reason_name;
use mpictl_proto::v1 as pb;

use super::{Engine, LifecycleEvent};
use crate::cluster::{Effect, Event};
use crate::store::{Write, WriteOutcome};

impl Engine {
    /// Carries out effects until none is left. One effect can raise an event, and so further effects.
    pub(super) fn drain_effects(&mut self) {
        loop {
            let now = self.read_clock();
            let effects = self.cluster.drain_effects(now);
            if effects.is_empty() {
                return;
            }
            // The writes of one round share a commit.
            let mut writes = Vec::new();
            for effect in effects {
                self.carry_out(effect, &mut writes);
            }
            if !writes.is_empty() {
                let outcomes = self.store.write(writes);
                self.apply_write_outcomes(outcomes);
            }
        }
    }

    pub(super) fn apply_write_outcomes(&mut self, outcomes: Vec<WriteOutcome>) {
        for outcome in outcomes {
            match outcome {
                WriteOutcome::Saved(job, result) => self.apply(Event::Saved(job, result)),
                WriteOutcome::NodeSaved(node, result) => self.apply(Event::NodeSaved(node, result)),
                WriteOutcome::EndFound(job, verdict) => self.apply(Event::EndFound(job, verdict)),
                WriteOutcome::TermSaved(term) => self.apply(Event::TermSaved(term)),
                WriteOutcome::Expired(job) => (self.publish)(LifecycleEvent::JobExpired(job)),
            }
        }
    }

    /// Carries out one effect. One that changes the store is only added to `writes`.
    fn carry_out(&mut self, effect: Effect, writes: &mut Vec<Write>) {
        match effect {
            Effect::Save(job, record) => writes.push(Write::SaveJob(job, record)),
            Effect::LookUpEnd(job) => writes.push(Write::LookUpEnd(job)),
            Effect::MemberAdded(job, attached) => self.track_job(job, attached),
            Effect::SaveNode(name, node) => {
                log_node_state(&node);
                writes.push(Write::SaveNode(name, node));
            }
            Effect::AnswerNode(node, result) => {
                for reply in self.node_receipts.remove(&node).unwrap_or_default() {
                    let _ = reply.send(result.clone());
                }
            }
            Effect::SaveEpoch(epoch) => {
                if epoch.awaits_nodes {
                    tracing::warn!(
                        "the nodes know of more than the state directory does, so it is taken for a \
                         backup; its jobs wait until the nodes have ended what it does not know"
                    );
                }
                writes.push(Write::SaveEpoch(epoch));
            }
            Effect::SaveTerm(term) => writes.push(Write::SaveTerm(term)),
            Effect::ForgetNode(node) => writes.push(Write::DeleteNode(node)),
            Effect::Send(node, message) => {
                // A node that is this far behind gets everything again on a new link.
                if self.links.send(&node, *message).is_err() {
                    self.close_link(&node);
                }
            }
            Effect::SendLargeResult(result) => {
                for node in self.links.send_large_result(*result) {
                    self.close_link(&node);
                }
            }
            Effect::CloseLink(node) => self.close_link(&node),
            Effect::FreeName(node) => self.free_name(node),
            Effect::Acknowledge(job) => self.watchers.report_save(job, &Ok(())),
            Effect::Unstored(job, cause) => self.watchers.report_save(job, &Err(cause)),
            Effect::Reject(job, cause) => {
                self.watchers.report_save(job, &Err(cause));
                self.watchers.remove(job);
                (self.publish)(LifecycleEvent::JobOver(job));
            }
            Effect::Publish(job, summary) => self.watchers.publish_summary(job, *summary),
            Effect::AttemptPlaced(id, nodes) => {
                tracing::info!(job = %id.job, attempt = id.attempt, nodes = nodes.len(), "job placed");
                (self.publish)(LifecycleEvent::AttemptPlaced(id, nodes));
            }
            Effect::Wanted(wanted) => {
                self.wanted.send_if_modified(|last| std::mem::replace(last, wanted) != *last);
            }
            Effect::Traced(job, stacks) => self.watchers.report_stacks(job, &stacks),
            Effect::AttemptOver(id) => (self.publish)(LifecycleEvent::AttemptOver(id)),
            Effect::Detach(job) => (self.publish)(LifecycleEvent::ClientDetached(job)),
            Effect::ClientChanged(job, client) => {
                if client.state() != pb::ClientState::Attached {
                    self.watchers.drop_attachment(job);
                }
                (self.publish)(LifecycleEvent::ClientChanged(job, client));
            }
            Effect::Over(job) => self.finish_job(job),
        }
    }

    /// Lets another agent take a lost node's name. That waits for the disk, so another task does it.
    fn free_name(&self, node: NodeName) {
        let Some(trust) = self.trust.clone() else { return };
        task::spawn(async move {
            if let Err(error) = trust.unbind(&node).await {
                tracing::error!(%node, %error, "cannot free the name of a lost node");
            }
        });
    }

    /// Closes the channels of a job that has ended, then counts and logs it.
    fn finish_job(&mut self, job: JobId) {
        (self.publish)(LifecycleEvent::JobOver(job));
        let Some(last) = self.watchers.remove(job) else { return };
        if last.array.is_none() {
            self.totals.job_ended(&last);
        }
        let reason = last.verdict.as_ref().and_then(reason_name);
        tracing::info!(%job, user = last.user, state = last.state().name(), reason, "job ended");
    }
}

fn log_node_state(node: &pb::StoredNode) {
    let state = if node.lost {
        "lost"
    } else if node.draining {
        "draining"
    } else {
        "in service"
    };
    tracing::info!(node = node.name, "node {state}");
}

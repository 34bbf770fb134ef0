//! Takes in what happens to a job's shares, and hands each fault to the failure policy.

use std::time::Duration;

use mpictl_common::ids::NodeName;
use mpictl_common::signal::Signal;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, FailureKind};

use super::Job;
use crate::cluster::failure::{self, Fault};
use crate::cluster::nodes::Nodes;
use crate::cluster::{Context, Effect, ProviderNews, Time};

impl Job {
    pub fn hear_report(&mut self, share: u32, report: &pb::Report, context: &mut Context) {
        if self.spare_abandoned(share, report, context) {
            return;
        }
        for (world, cause) in &report.failed_worlds {
            if let Some(request) = self.phase.attempt_mut().and_then(|it| it.cancel_world(*world)) {
                self.refuse_spawn(request, &failure::shortened(cause));
            }
        }
        self.checkpoint_saved_at_ms =
            self.checkpoint_saved_at_ms.max(report.checkpoint_saved_at_ms);
        let Some(attempt) = self.phase.attempt_mut() else { return };
        let deaths = report.deaths.iter().filter(|it| attempt.note_death(share, it)).collect();
        // This is counted first, while a spawned world that these deaths end still counts.
        let ranks_left = if report.deaths.is_empty() { 0 } else { attempt.ranks_left() };
        attempt.update(share, report);
        let knows_later_world = attempt.node_with_unknown_world(share, report);
        let recalled = failure::recalled_in(report).into_iter();
        let faults: Vec<Fault> = recalled.chain(failure::reported_in(report)).collect();
        let (missed, warning) = (attempt.missed_barrier(), attempt.take_unwired_warning());
        let discarded = attempt.warn_of_discarded_files(share, report);
        if self.outcome.verdict().is_none() && (!faults.is_empty() || missed.is_some()) {
            attempt.note_first_failure();
        }
        if let Some(node) = knows_later_world {
            self.fail_for_restore("the job's last MPI_Comm_spawn", &node);
        }
        faults.into_iter().for_each(|fault| self.judge(fault));
        // Ranks that a stop has ended report no failure. They must not pass for a success.
        if report.stopped && self.outcome.stop().is_none() {
            self.judge(Fault::StoppedForLostCause);
        }
        self.judge_deaths(deaths, ranks_left, context);
        if let Some(missed) = missed {
            self.judge(Fault::CannotProceed(missed));
        }
        report
            .notices
            .iter()
            .chain(&warning)
            .chain(&discarded)
            .for_each(|notice| self.notice(notice));
    }

    /// Takes in that a share has no shepherd. `avoidable` is its node, if the job could move away from that.
    pub fn hear_broken(
        &mut self,
        share: u32,
        broken: pb::Broken,
        avoidable: Option<&NodeName>,
        context: &mut Context,
    ) {
        let verdict = broken.verdict.unwrap_or_default();
        if self.spare_broken(share, &verdict, context) {
            return;
        }
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.note_broken(share, broken.never_started);
        }
        let Some(node) = avoidable else {
            return self.judge(Fault::Reported(FailureKind::Share, verdict));
        };
        if !self.avoided_nodes.contains(node) {
            self.change_avoided_nodes(|all| all.push(node.clone()));
        }
        self.judge(Fault::Unprepared(verdict));
    }

    pub fn hear_fetched(&mut self, share: u32, fetched: pb::Fetched) {
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.fetched(share, fetched);
        }
    }

    pub fn hear_provider(&mut self, news: &ProviderNews, nodes: &Nodes) {
        match news {
            ProviderNews::Progress(text) => self.provider_progress = Some(text.clone()),
            ProviderNews::Notice(text) => self.notice(text),
            ProviderNews::Preempting(name, cause) => {
                if let Some(share) = nodes.get(name).and_then(|node| node.share_of(self.id)) {
                    self.hear_warning(share, verdict::node_lost(name, cause));
                }
            }
            // The cluster acts on these.
            ProviderNews::Abandoned(..) | ProviderNews::Suspended => {}
            ProviderNews::Failed(verdict) => self.judge(Fault::ProviderFailed(verdict.clone())),
        }
    }

    /// Takes in a chunk of a share's contribution to a collective.
    pub fn contribute(
        &mut self,
        share: u32,
        chunk: &pb::CollectiveChunk,
        effects: &mut Vec<Effect>,
    ) -> Result<(), Fault> {
        let id = self.attempt_id();
        self.phase.attempt_mut().map_or(Ok(()), |it| it.contribute(id, share, chunk, effects))
    }

    /// The memory that the job's collectives hold.
    pub fn barrier_memory(&self) -> usize {
        self.phase.attempt().map_or(0, |attempt| attempt.barrier_memory())
    }

    /// Frees that memory, for an attempt that is about to be failed.
    pub fn discard_barriers(&mut self) {
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.discard_barriers();
        }
    }

    /// Sends a signal to every running rank.
    pub fn deliver(&self, signal: Signal, effects: &mut Vec<Effect>) {
        if let Some(attempt) = self.phase.attempt() {
            attempt.deliver(self.attempt_id(), signal, effects);
        }
    }

    /// Notes that the link to a share's node has gone.
    pub fn unlink(&mut self, share: u32) {
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.unlink(share);
        }
    }

    /// Takes a share up again on its node's new link. Returns false if the node has forgotten it.
    pub fn relink(&mut self, share: u32, incarnation: &str, held: bool) -> bool {
        let stopping = self.outcome.stop().is_some();
        self.phase.attempt_mut().is_some_and(|it| it.relink(share, incarnation, held, stopping))
    }

    /// Takes in that a node has lost its share for this cause. `renewed_at` is the last time that the
    /// share's lease may have been renewed, or `None` if its ranks are known to be dead.
    pub fn lose_share(
        &mut self,
        share: u32,
        node: &NodeName,
        cause: &str,
        renewed_at: Option<Time>,
        context: &mut Context,
    ) {
        context.nodes.remove_share(node, self.id);
        let (can_spare, verdict) = (self.can_spare(share), verdict::node_lost(node, cause));
        let Some(attempt) = self.phase.attempt_mut() else { return };
        let dead_at = match renewed_at.filter(|_| attempt.may_have_ranks(share)) {
            None => Some(context.now),
            Some(renewed_at) => attempt
                .lease_of(share)
                .map(|lease| renewed_at + Duration::from_millis(lease.coordinator_ms)),
        };
        let safe_at = dead_at.unwrap_or(context.now) + context.settings.timeouts.lease_margin();
        if can_spare && dead_at.is_some() {
            return self.go_on_without(share, verdict, safe_at, context);
        }
        let was_silent_first = attempt.lose_share(share, safe_at);
        self.judge(Fault::NodeLost { verdict: verdict.clone(), was_silent_first });
        if dead_at.is_none() {
            self.judge(Fault::RanksUnreachable(verdict));
        }
    }
}

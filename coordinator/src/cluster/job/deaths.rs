//! Lets a job with `--on-rank-failure continue` go on without dead ranks and lost nodes.

use std::time::Duration;

use mpictl_common::fold;
use mpictl_proto::v1::{self as pb, FailureKind, Reason};

use super::Job;
use crate::cluster::attempt::Attempt;
use crate::cluster::failure::{self, Fault};
use crate::cluster::resources::Resources;
use crate::cluster::{Context, Time};

/// A job that has this many notices gets none for a further death.
const MAX_NOTICED_DEATHS: usize = 256;
/// The most events of a job's ranks that are carried to other nodes in one [`EVENT_WINDOW`].
const MAX_EVENTS: u32 = 1000;
const EVENT_WINDOW: Duration = Duration::from_secs(1);

/// Counts the events that a job's ranks have raised since a time.
#[derive(Default)]
pub(super) struct EventCount {
    since: Time,
    events: u32,
}

impl Job {
    /// Whether the present attempt could go on without a share.
    pub(super) fn can_spare(&self, share: u32) -> bool {
        self.outlives_ranks() && self.phase.attempt().is_some_and(|it| it.can_spare(share))
    }

    /// Takes in that a provider is about to take a share's node. The ranks are stopped, with their checkpoint
    /// signal, unless the job can do without all such nodes.
    pub(super) fn hear_warning(&mut self, share: u32, verdict: pb::Verdict) {
        match (self.can_spare(share), self.phase.attempt_mut()) {
            (true, Some(attempt)) => attempt.note_warning(share, verdict),
            _ => self.judge(Fault::Preempted(verdict)),
        }
        self.heed_warnings();
    }

    fn heed_warnings(&mut self) {
        if let Some((verdict, left)) = self.phase.attempt().and_then(Attempt::after_warnings)
            && !failure::can_go_on_with(left, &self.spec)
        {
            self.judge(Fault::Preempted(verdict));
        }
    }

    /// Whether a death would now leave the other ranks running.
    pub(super) fn outlives_ranks(&self) -> bool {
        self.spec.min_ranks().is_some() && self.outcome.stop().is_none()
    }

    /// Has the deaths that a report has brought judged, and announced if the job goes on. `left` is how many
    /// ranks the job has after all of them.
    pub(super) fn judge_deaths(
        &mut self,
        deaths: Vec<&pb::Death>,
        left: u32,
        context: &mut Context,
    ) {
        for (later, death) in (0..deaths.len() as u32).rev().zip(&deaths) {
            let verdict = death.verdict.clone().unwrap_or_default();
            match death.outlived {
                true => self.notice_death(&verdict, "it"),
                false => self.judge_death(verdict, left + later, "it"),
            }
        }
        let Some(attempt) = self.phase.attempt_mut().filter(|_| !deaths.is_empty()) else { return };
        // A restarted coordinator has booked both a dead rank and the one that was spawned in its place.
        let may_be_replaced = attempt.world_totals().0 > 1 && deaths.iter().any(|it| it.outlived);
        if may_be_replaced || !attempt.pending_spawns().is_empty() {
            attempt.make_room_for_spawn(Resources::of_rank(&self.spec), &mut context.nodes);
        }
        self.announce_deaths(context);
    }

    /// Goes on without a share that [`Self::can_spare`] allows. Its ranks are surely dead by `safe_at`.
    pub(super) fn go_on_without(
        &mut self,
        share: u32,
        verdict: pb::Verdict,
        safe_at: Time,
        context: &mut Context,
    ) {
        let Some(attempt) = self.phase.attempt_mut() else { return };
        let unstarted = attempt.cancel_worlds_on(share);
        let lost = attempt.presume_dead(share);
        attempt.lose_share(share, safe_at);
        let left = attempt.ranks_left();
        for request in unstarted {
            self.refuse_spawn(request, &failure::shortened(&verdict.message));
        }
        if !lost.is_empty() {
            let noun = if lost.len() == 1 { "rank" } else { "ranks" };
            self.judge_death(verdict, left, &format!("{noun} {}", fold::ranks(lost)));
        }
        self.announce_deaths(context);
    }

    /// Goes on without a share that has ended on a node which is still there, if the job can. Its ranks
    /// have been killed. Returns whether it does.
    pub(super) fn spare_broken(
        &mut self,
        share: u32,
        verdict: &pb::Verdict,
        context: &mut Context,
    ) -> bool {
        let node = self.phase.attempt().and_then(|it| it.node_of(share)).cloned();
        let is_loss = matches!(verdict.reason(), Reason::NodeLost | Reason::Internal);
        let Some(node) = node.filter(|_| is_loss && self.can_spare(share)) else { return false };
        context.nodes.remove_share(&node, self.id);
        self.tear_down(&node, self.outcome.attempt(), &mut context.nodes);
        let safe_at = context.now + context.settings.timeouts.lease_margin();
        self.go_on_without(share, verdict.clone(), safe_at, context);
        true
    }

    /// Does the same if a report shows that its shepherd has given up the node, which is no fault of the ranks.
    pub(super) fn spare_abandoned(
        &mut self,
        share: u32,
        report: &pb::Report,
        context: &mut Context,
    ) -> bool {
        let (tolerated, others): (Vec<_>, Vec<_>) =
            report.failures.iter().partition(|it| it.kind() == FailureKind::RankEndedAfterFinalize);
        let [pb::Failure { verdict: Some(verdict), .. }] = others[..] else { return false };
        let is_spared = verdict.reason() == Reason::NodeLost
            && !report.stopped
            && self.spare_broken(share, verdict, context);
        for failure in tolerated.into_iter().filter(|_| is_spared) {
            self.judge(Fault::Reported(
                failure.kind(),
                failure.verdict.clone().unwrap_or_default(),
            ));
        }
        is_spared
    }

    /// Declares the ranks of lost shares dead.
    pub(super) fn declare_lost_ranks(&mut self, context: &mut Context) {
        if let Some(attempt) = self.phase.attempt_mut() {
            attempt.declare_lost_ranks(Resources::of_rank(&self.spec), &mut context.nodes);
        }
        self.announce_deaths(context);
    }

    /// Carries a rank's event to the other nodes.
    pub fn hear_event(&mut self, share: u32, event: &pb::PmixEvent, context: &mut Context) {
        if context.now >= self.events.since + EVENT_WINDOW {
            self.events = EventCount { since: context.now, events: 0 };
        }
        self.events.events += 1;
        if self.events.events > MAX_EVENTS {
            self.notice(&format!(
                "the ranks raised more than {MAX_EVENTS} PMIx events in a second, and the rest reached only their own node"
            ));
        } else if let Some(attempt) = self.phase.attempt().filter(|_| self.outlives_ranks()) {
            attempt.pass_on(self.attempt_id(), share, event, &mut context.effects);
        }
    }

    /// Hands one death or loss to the failure policy, and tells the user if the job goes on without `whom`.
    fn judge_death(&mut self, verdict: pb::Verdict, ranks_left: u32, whom: &str) {
        if let Some(attempt) = self.phase.attempt_mut()
            && self.outcome.verdict().is_none()
            && !failure::can_go_on_with(ranks_left, &self.spec)
        {
            attempt.note_first_failure();
        }
        self.judge(Fault::Died { verdict: verdict.clone(), ranks_left });
        self.notice_death(&verdict, whom);
        self.heed_warnings();
    }

    fn notice_death(&mut self, verdict: &pb::Verdict, whom: &str) {
        let text = match self.notices.len() < MAX_NOTICED_DEATHS {
            true => failure::shortened(&format!("{}; going on without {whom}", verdict.message)),
            false => "more ranks have died; `mpictl status` lists them".to_owned(),
        };
        // A restarted coordinator hears of each death again.
        if self.outlives_ranks() && !self.notices.contains(&text) {
            self.notices.push(text);
        }
    }

    fn announce_deaths(&mut self, context: &mut Context) {
        let (id, goes_on) = (self.attempt_id(), self.outlives_ranks());
        if let Some(attempt) = self.phase.attempt_mut().filter(|_| goes_on) {
            attempt.announce_deaths(id, &mut context.effects);
        }
    }
}

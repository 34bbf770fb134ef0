//! One job, and how each thing that happens to it changes its verdict and whether it must stop.
//! Moves between phases involve nodes and the queue, and are in `lifecycle`.

use std::collections::BTreeSet;

use mpictl_common::ids::{AttemptId, JobId, NodeName, UserName};
use mpictl_common::signal::Signal;
use mpictl_common::spec::Spec;
use mpictl_common::states::State;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, Reason, ShareState};

use super::Time;
use super::attempt::{Attempt, Told};
use super::traces::{Gathering, LastTrace};

/// Later notices from nodes are dropped.
const MAX_NOTICES: usize = 32;
/// Longer texts from a node are cut.
const MAX_TEXT_CHARS: usize = 2000;

pub struct Job {
    pub id: JobId,
    pub owner: UserName,
    pub request_id: String,
    pub spec: Spec,
    pub arrival: u64,
    pub submitted_at: Time,
    pub started_at: Option<Time>,
    /// Set once the outcome is fixed, which can be before a slow reader has all the output.
    pub ended_at: Option<Time>,
    /// Watchers have been shown the end.
    pub announced: bool,
    pub attempt: u32,
    /// When the present phase began.
    pub since: Time,
    pub phase: Phase,
    /// The attempt's first failure.
    pub verdict: Option<pb::Verdict>,
    pub stop: Option<Stop>,
    pub last_attempt: bool,
    pub client: Client,
    pub notices: Vec<String>,
    /// What the job's provider is waiting for.
    pub provider_says: Option<String>,
    pub gathering: Option<Gathering>,
    pub last_trace: LastTrace,
    pub saving: Saving,
    pub releases: Releases,
}

/// Shares of attempts that are over, by node and attempt.
#[derive(Default)]
pub struct Releases {
    pub untold: Vec<(NodeName, u32)>,
    pub awaited: BTreeSet<(NodeName, u32)>,
}

impl Releases {
    pub fn add(&mut self, node: &NodeName, attempt: u32) {
        self.untold.push((node.clone(), attempt));
        self.awaited.insert((node.clone(), attempt));
    }
}

pub enum Phase {
    Queued(Waiting),
    Placed(Box<Attempt>),
    /// Waiting to be stored, and for its nodes to clean up.
    Ended {
        shares: Vec<pb::ShareStatus>,
        over: bool,
    },
}

#[derive(Default)]
pub struct Waiting {
    /// Ranks of the previous attempt may be alive until `since`.
    pub fenced: bool,
    /// The enrolled nodes could not hold it even when idle, so it does not block the queue.
    pub hopeless: bool,
    /// What it lacks, when it is hopeless or first in line.
    pub shortfall: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stop {
    pub signal: Signal,
    /// With no grace.
    pub now: bool,
}

#[derive(Default)]
pub struct Client {
    pub heard: Time,
    pub suspended: bool,
    /// It is stopped with its connection open, so its silence means nothing.
    pub excused: bool,
    pub gone: bool,
}

#[derive(Default)]
pub struct Saving {
    pub dirty: bool,
    pub in_flight: bool,
    /// Some version of the job is stored.
    pub ever: bool,
    /// The last save failed, and the next is due then.
    pub retry_at: Option<Time>,
    /// The nodes that list the job as unsettled.
    pub awaited_by: Vec<NodeName>,
}

impl Saving {
    pub fn is_done(&self) -> bool {
        !self.dirty && !self.in_flight
    }

    /// Answers and stops wait for the store, unless it is failing: a full disk must not keep a job
    /// from being killed or from ending.
    pub fn is_done_or_failing(&self) -> bool {
        self.is_done() || self.retry_at.is_some()
    }
}

impl Job {
    pub fn new(
        id: JobId,
        owner: UserName,
        request_id: String,
        spec: Spec,
        arrival: u64,
        now: Time,
    ) -> Self {
        Self {
            id,
            owner,
            request_id,
            spec,
            arrival,
            submitted_at: now,
            started_at: None,
            ended_at: None,
            announced: false,
            attempt: 1,
            since: now,
            phase: Phase::Queued(Waiting::default()),
            verdict: None,
            stop: None,
            last_attempt: false,
            client: Client { heard: now, ..Client::default() },
            notices: Vec::new(),
            provider_says: None,
            gathering: None,
            last_trace: LastTrace::default(),
            saving: Saving { dirty: true, ..Saving::default() },
            releases: Releases::default(),
        }
    }

    pub fn share_id(&self) -> AttemptId {
        AttemptId { job: self.id, attempt: self.attempt }
    }

    pub fn placed(&mut self) -> Option<&mut Attempt> {
        match &mut self.phase {
            Phase::Placed(attempt) => Some(attempt),
            _ => None,
        }
    }

    pub fn will_restart(&self) -> bool {
        let wanted = self.verdict.as_ref().is_some_and(|verdict| match verdict.reason() {
            Reason::NodeLost => true,
            Reason::RankExit
            | Reason::RankSignal
            | Reason::Abort
            | Reason::NoFinalize
            | Reason::Oom => self.spec.restarts_on_any_failure(),
            Reason::Internal | Reason::Staging => self.spec.restarts_on_any_failure(),
            Reason::None | Reason::ExecFailed | Reason::Unschedulable => false,
            Reason::Timeout | Reason::Killed | Reason::ClientLost => false,
        });
        wanted && !self.last_attempt && self.attempt <= self.spec.restarts()
    }

    /// Ends the attempt. The first failure keeps the verdict.
    pub fn fail(&mut self, verdict: pb::Verdict) {
        self.fail_with(verdict, Signal::TERM);
    }

    pub fn fail_with(&mut self, verdict: pb::Verdict, signal: Signal) {
        self.blame(verdict);
        self.order_stop(Stop { signal, now: false });
    }

    /// Ends the job. A failure that would only have led to a restart does not keep the verdict.
    pub fn interrupt(&mut self, verdict: pb::Verdict, stop: Stop) {
        if self.will_restart() {
            self.verdict = None;
        }
        self.blame(verdict);
        self.order_stop(stop);
        self.saving.dirty |= !self.last_attempt;
        self.last_attempt = true;
    }

    pub fn kill(&mut self, signal: Signal, now: bool, by: &UserName) {
        let again = self.verdict.as_ref().is_some_and(|verdict| verdict.reason() == Reason::Killed);
        let for_ranks = if signal == Signal::PIPE { Signal::TERM } else { signal };
        self.interrupt(verdict::killed(signal, by), Stop { signal: for_ranks, now: now || again });
    }

    pub fn client_spoke(&mut self, suspended: bool, now: Time) {
        if suspended != self.client.suspended {
            self.saving.dirty = true;
            self.placed().map(Attempt::owe_all);
        }
        self.client = Client { heard: now, suspended, excused: suspended, ..self.client };
    }

    pub fn client_down(&mut self, now: Time) {
        if self.client.excused {
            self.client = Client { heard: now, excused: false, ..self.client };
        }
    }

    pub fn report(&mut self, number: u32, report: pb::Report) {
        let judging = self.verdict.is_none();
        report
            .failed_worlds
            .iter()
            .for_each(|(world, cause)| self.cancel_world(*world, &cut(cause)));
        let Some(attempt) = self.placed() else { return };
        attempt.update(number, &report);
        let (missed, warning) = (attempt.missed_barrier(), attempt.take_warning());
        let idle = report.milestone() != pb::Milestone::None || report.state().is_final();
        if judging && (report.failure.is_some() || missed.is_some()) {
            for suspect in attempt.suspects.clone() {
                attempt.share_mut(suspect).into_iter().for_each(|share| share.failed_first = true);
            }
        }
        match report.failure.map(trimmed) {
            Some(failure) if report.fatal => self.fail(failure),
            Some(failure) => self.blame(failure),
            None => {}
        }
        // A Stop goes out even while the store is failing, so a restart can lose its cause. Ranks
        // that it ended report no failure, and must neither pass for a success nor be waited for.
        if report.stopped && self.stop.is_none() {
            self.last_attempt = true;
            self.fail(verdict::internal(
                "the job was stopped while the coordinator could not write its state directory, \
                 and the cause was lost when that restarted",
            ));
        }
        if let Some(missed) = missed {
            self.fail(missed);
        }
        report.notices.iter().chain(&warning).for_each(|notice| self.notice(notice));
        if idle {
            self.judge_milestones();
        }
    }

    pub fn notice(&mut self, text: &str) {
        let text = cut(text);
        if self.notices.len() < MAX_NOTICES && !self.notices.contains(&text) {
            self.notices.push(text);
        }
    }

    pub fn fetched(&mut self, number: u32, fetched: pb::Fetched) {
        let Some(attempt) = self.placed() else { return };
        let process = fetched.process.into();
        attempt.share_mut(number).map(|share| share.told.fetches.remove(&process));
        attempt.requests.fetched(number, process, fetched.data);
    }

    pub fn broken(&mut self, number: u32, verdict: Option<pb::Verdict>) {
        self.placed().into_iter().for_each(|attempt| attempt.cut_short(number));
        self.fail(trimmed(verdict.unwrap_or_default()));
    }

    pub fn suspect(&mut self, number: u32) {
        self.placed().map(|attempt| attempt.suspects.insert(number));
    }

    /// Takes up a share again on its node's new link. False if the node has forgotten it.
    pub fn relink(&mut self, number: u32, incarnation: &str, held: bool) -> bool {
        let stopping = self.stop.is_some();
        let Some(attempt) = self.placed() else { return false };
        let has_run = attempt.has_run;
        let Some(share) = attempt.share_mut(number) else { return false };
        let original = share.ranks.keys().next().is_some_and(|first| first.world == 0);
        let was_held =
            share.assigned && ((has_run && original) || share.state != ShareState::Assigned);
        if share.incarnation != incarnation || (was_held && !held) {
            return false;
        }
        (share.assigned, share.failed_first, share.told) = (held, false, Told::default());
        attempt.suspects.remove(&number);
        attempt.owed.insert(number);
        if stopping && !held {
            attempt.cut_short(number);
        }
        true
    }

    /// A dead node is noticed long after the ranks that it talked to have failed because of it, so
    /// it takes the verdict from them if it was the first to go quiet.
    pub fn lose_share(&mut self, number: u32, verdict: pb::Verdict, safe_at: Time) {
        let Some(attempt) = self.placed() else { return };
        let Some(share) = attempt.share_mut(number) else { return };
        share.lost = true;
        let (failed_first, confirmed) = (share.failed_first, share.done);
        attempt.cut_short(number);
        attempt.suspects.remove(&number);
        attempt.fence = attempt.fence.max((!confirmed).then_some(safe_at));
        if failed_first && !confirmed {
            attempt.shares.iter_mut().for_each(|share| share.failed_first = false);
            self.verdict.take_if(|_| !self.last_attempt && self.ended_at.is_none());
        }
        self.fail(verdict);
        self.saving.dirty = true;
    }

    fn blame(&mut self, verdict: pb::Verdict) {
        if self.verdict.is_none() && self.ended_at.is_none() {
            self.verdict = Some(verdict);
            self.saving.dirty = true;
        }
    }

    fn order_stop(&mut self, stop: Stop) {
        let stop =
            Some(self.stop.map_or(stop, |first| Stop { now: first.now || stop.now, ..first }));
        let Phase::Placed(attempt) = &mut self.phase else { return };
        if std::mem::replace(&mut self.stop, stop) == stop {
            return;
        }
        self.saving.dirty = true;
        attempt.owe_all();
        for number in 0..attempt.shares.len() as u32 {
            if attempt.share_mut(number).is_some_and(|share| !share.assigned) {
                attempt.cut_short(number);
            }
        }
    }
}

fn cut(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

/// A failure as a node told it, made fit to store and to exit with.
fn trimmed(verdict: pb::Verdict) -> pb::Verdict {
    match verdict.reason() {
        Reason::None => {
            verdict::internal("a node reported a failure that this coordinator does not know")
        }
        _ => pb::Verdict {
            message: cut(&verdict.message),
            exit_code: verdict.exit_code.min(255),
            ..verdict
        },
    }
}

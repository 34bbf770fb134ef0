//! Makes the shepherd's decisions about its share of a job. It does no I/O: events and the time go
//! in, and effects come out.
//!
//! ```text
//! ASSIGNED --Prepared, files fetched--> INITIALIZED --last Started--> RUNNING
//!     any of these --no rank is alive or will start: Sweep, Swept--> FINISHED or ERROR_FINISHED
//!     FINISHED --a spawned world with ranks here--> RUNNING
//! ```
//!
//! A driver passes each event to [`RankSet::handle`], starts the ranks that [`RankSet::next_to_start`]
//! names, and calls [`RankSet::tick`] after each group of events and at [`RankSet::deadline`]. Times
//! are on the node's boot clock. Ranks are known by their slot, their index within the share.
//!
//! A failure is only reported, with its kind. The coordinator decides what follows from it. Ranks are
//! stopped on an order, or when the share is abandoned because its lease has run out.

mod barriers;
mod deaths;
mod events;
mod files;
mod lease;
mod orders;
mod quiet;
mod ranks;
mod requests;
#[cfg(test)]
mod tests;
mod user_signals;
mod worlds;

use std::time::Duration;

use mpictl_common::ids::{NodeName, ProcessId};
use mpictl_common::states::State;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1::{self as pb, FailureKind, ShareState, news, request};

use self::barriers::Barriers;
use self::deaths::Deaths;
pub use self::events::{Effect, Event, RankEvent, RankUsage};
pub use self::files::FileEvent;
use self::files::Files;
use self::lease::Lease;
use self::quiet::QuietClock;
use self::ranks::Ranks;
use self::requests::Requests;
use self::user_signals::UserSignals;
pub use crate::spawn::{Ending, Exit};

/// How long a change that decides nothing may wait for others to share its report.
const REPORT_DELAY: Duration = Duration::from_millis(100);
/// The most notices that a share reports. Later ones are dropped.
const MAX_NOTICES: usize = 32;
/// Why a node is lost to a job whose ranks had to be killed for its shepherd.
pub const STUCK_SHEPHERD: &str = "the job's shepherd was stopped or stuck until its lease ran out";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stopping {
    No,
    Grace { kill_at: Duration },
    Killed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Preparing,
    Live,
    Sweeping,
    Swept,
    Drained,
    Exited,
}

/// Why the shepherd is going to exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Leaving {
    Released,
    Abandoned,
}

/// The shepherd's view of its share: the ranks of one attempt on this node.
#[derive(Debug)]
pub struct RankSet {
    node: NodeName,
    /// The share's number within the attempt.
    number: u32,
    last_world: u32,
    requests: Requests,
    ranks: Ranks,
    barriers: Barriers,
    deaths: Deaths,
    lease: Option<Lease>,
    /// The kinds of failure after which the coordinator lets the attempt go on.
    tolerated: Vec<FailureKind>,
    files: Files,
    phase: Phase,
    stopping: Stopping,
    /// Whether the job's client has asked for the ranks to be stopped.
    suspended: bool,
    /// Whether we have stopped the ranks, for the client or for the lease.
    paused: bool,
    /// Whether the user has sent the ranks SIGSTOP, and nothing has continued them.
    stopped_by_user: bool,
    /// There is none unless a batch system may signal the ranks.
    user_signals: Option<UserSignals>,
    /// There is none unless the job has a `--stall-timeout`.
    quiet: Option<QuietClock>,
    leaving: Option<Leaving>,
    /// The share's present state, less its ranks.
    summary: pb::Report,
    /// The summary as it was last sent. Without one, a report is due at once.
    reported: Option<pb::Report>,
    report_at: Option<Duration>,
}

impl RankSet {
    /// Takes up an assignment. `beat` is the start of the first lease.
    pub fn new(node: NodeName, assign: &pb::Assign, beat: pb::Beat, now: Duration) -> Self {
        let stall_timeout_ms = assign.spec.as_ref().and_then(|spec| spec.timing?.stall_timeout_ms);
        let mut share = Self {
            node,
            number: assign.share,
            last_world: 0,
            requests: Requests::default(),
            ranks: Ranks::default(),
            barriers: Barriers::new(assign.share),
            deaths: Deaths::default(),
            lease: assign.lease.map(|terms| Lease::new(terms, beat, now)),
            tolerated: assign.tolerated().collect(),
            files: Files::new(assign.spec.as_ref()),
            phase: Phase::Preparing,
            stopping: Stopping::No,
            suspended: false,
            paused: false,
            stopped_by_user: false,
            user_signals: None,
            quiet: stall_timeout_ms.map(|ms| QuietClock::new(Duration::from_millis(ms))),
            leaving: None,
            summary: pb::Report::default(),
            reported: None,
            report_at: None,
        };
        if let Some(plan) = &assign.plan {
            share.add_world(plan);
        }
        share
    }

    /// Says that a batch system may signal the ranks, which [`Event::SignalledBySystem`] then reports.
    pub fn expect_system_signals(&mut self) {
        self.user_signals = Some(UserSignals::new());
    }

    /// Adds a world. Its ranks in this share take the next slots, in rising order.
    fn add_world(&mut self, plan: &pb::WorldPlan) {
        let (world, share) = (plan.world, self.number);
        plan::ranks_of(plan, share).for_each(|rank| self.ranks.add(ProcessId { world, rank }));
        self.barriers.add_world(plan);
    }

    /// The slot to start now, which must be answered with `Started` or `Unstartable`.
    pub fn next_to_start(&self, now: Duration) -> Option<usize> {
        let leased = self.lease.as_ref().is_none_or(|it| now < it.end() && !it.holds_ranks(now));
        let may = self.phase == Phase::Live && leased && !self.suspended && !self.is_ending();
        self.ranks.next_unstarted().filter(|_| may && !self.files.are_awaited())
    }

    /// Sends a request to the coordinator. Returns the number that the answer will carry.
    pub fn ask(&mut self, request: request::Kind, effects: &mut Vec<Effect>) -> u64 {
        self.requests.ask(request, effects)
    }

    /// The pids of the ranks that are started and not yet reaped.
    pub fn live_pids(&self) -> impl Iterator<Item = u32> {
        self.ranks.live_pids()
    }

    pub fn slot_of(&self, pid: u32) -> Option<usize> {
        self.ranks.slot_of(pid)
    }

    /// Whether a rank ran to an end of its own, and none ever spoke to us.
    pub fn ended_unwired(&self) -> bool {
        self.ranks.ended_unwired()
    }

    /// When `tick` is next needed if nothing else happens.
    pub fn deadline(&self) -> Option<Duration> {
        let kill_at = match self.stopping {
            Stopping::Grace { kill_at } => Some(kill_at),
            Stopping::No | Stopping::Killed => None,
        };
        let lease = self.lease.as_ref().filter(|_| self.leaving.is_none()).map(Lease::deadline);
        let signal_at = self.user_signals.as_ref().and_then(UserSignals::deadline);
        let quiet_at = self.quiet.as_ref().and_then(QuietClock::deadline);
        let next = [kill_at, lease, signal_at, quiet_at, self.report_at, self.files.deadline()]
            .into_iter()
            .flatten()
            .min();
        next.filter(|_| self.phase != Phase::Exited)
    }

    /// When the job's processes must be dead. `None` if there is no lease, if the job may be suspended
    /// for any time, or if the share is leaving and they have been killed.
    pub fn lease_end(&self) -> Option<Duration> {
        let swept = matches!(self.phase, Phase::Swept | Phase::Drained | Phase::Exited);
        let lease = self.lease.as_ref().filter(|lease| !lease.allows_suspension());
        lease.filter(|_| !(swept && self.leaving.is_some())).map(Lease::end)
    }

    pub fn handle(&mut self, event: Event, now: Duration, effects: &mut Vec<Effect>) {
        if self.phase == Phase::Exited {
            return;
        }
        if let Some(lease) = &mut self.lease {
            lease.note_awake(now);
            if matches!(event, Event::Order(_) | Event::Beat(_) | Event::Repeat) {
                lease.heard_agent(now);
            }
        }
        if let Some(quiet) = &mut self.quiet
            && matches!(event, Event::Wrote | Event::Rank(_, RankEvent::Started { .. }))
        {
            quiet.reset();
        }
        match event {
            Event::Order(order) => self.obey(order, now, effects),
            Event::Beat(beat) => {
                if let Some(lease) = &mut self.lease {
                    lease.renew(beat);
                }
            }
            Event::Repeat => {
                self.ranks.mark_all_changed();
                self.report(effects);
                self.barriers.offer_again(effects);
                self.requests.ask_again(effects);
            }
            Event::AgentGone if !self.lease.as_ref().is_some_and(Lease::awaits_agent) => {
                self.abandon("its agent died", effects)
            }
            Event::AgentGone | Event::Wrote => {}
            Event::SignalledBySystem(signal) => {
                if let Some(signals) = &mut self.user_signals {
                    signals.sent_by_system(signal, now);
                }
            }
            Event::Abandon(cause) => self.abandon(&cause, effects),
            Event::Prepared => self.advance(Phase::Preparing, Phase::Live),
            Event::Files(event) => self.hear_of_files(event),
            Event::Failed(verdict) => self.fail(FailureKind::Share, verdict),
            Event::Unstartable(slot, verdict) => self.cannot_start(slot, verdict),
            Event::Unwired(warning) => self.summary.unwired_warning = warning,
            Event::Discarding(file) => self.summary.discarded_file = file,
            Event::Notice(notice) => self.notice(notice),
            Event::Rank(slot, event) => {
                self.hear_of_rank(slot, event, effects);
                self.report_at.get_or_insert(now + REPORT_DELAY);
            }
            Event::Contributed { world, data } => {
                self.barriers.contribute(barriers::of_world(world), data, effects);
            }
            Event::Collective(pb::Collective { id, data }) => {
                self.barriers.contribute(id.unwrap_or_default(), data, effects);
            }
            Event::Swept => self.advance(Phase::Sweeping, Phase::Swept),
            Event::Drained => self.advance(Phase::Swept, Phase::Drained),
        }
    }

    /// Acts on whatever is due, and reports. Beats that have arrived should be handled first.
    pub fn tick(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        if self.phase == Phase::Exited {
            return;
        }
        // Ranks that were told to stop run during their grace, even if the job is suspended.
        let idle = self.suspended && self.stopping == Stopping::No || self.has_ended();
        if let Some(lease) = &mut self.lease {
            lease.note_awake(now);
            lease.set_ranks_idle(idle);
        }
        if let Some(cause) = self.lease.as_ref().and_then(|lease| lease.expiry(now)) {
            self.abandon(&cause, effects);
        }
        if matches!(self.stopping, Stopping::Grace { kill_at } if kill_at <= now) {
            self.kill(effects);
        }
        self.pause_or_resume(now, effects);
        if let Some(quiet) = &mut self.quiet {
            quiet.advance(
                now,
                !self.paused && !self.stopped_by_user && self.ranks.next_unstarted().is_none(),
            );
            self.summary.quiet = quiet.has_run_out();
        }
        self.deliver_user_signals(now, effects);
        self.move_files(now, effects);
        let more_to_start = self.ranks.next_unstarted().is_some() && !self.is_ending();
        if matches!(self.phase, Phase::Preparing | Phase::Live)
            && !more_to_start
            && !self.files.are_awaited()
            && self.ranks.live_pids().next().is_none()
        {
            self.phase = Phase::Sweeping;
            effects.push(Effect::Sweep);
            // The end state follows at once, and one report can carry both.
            return;
        }
        self.summarise();
        if self.reported.as_ref() != Some(&self.summary)
            || self.report_at.is_some_and(|at| at <= now)
        {
            self.report(effects);
        }
        if let (Some(leaving), Phase::Swept | Phase::Drained) = (self.leaving, self.phase)
            && !self.files.are_unfinished()
        {
            self.phase = Phase::Exited;
            effects.push(Effect::Exit { abandoned: leaving == Leaving::Abandoned });
        }
    }

    /// Kills the ranks without an order, and reports the node as lost.
    fn abandon(&mut self, cause: &str, effects: &mut Vec<Effect>) {
        if self.leaving.is_some() {
            return;
        }
        self.leaving = Some(Leaving::Abandoned);
        // Once everything is delivered, nothing is lost with the node.
        if self.phase != Phase::Drained || self.files.are_unfinished() {
            self.fail(FailureKind::Share, verdict::node_lost(&self.node, cause));
        }
        self.kill(effects);
    }

    /// Adds something to tell the user to the report, unless it is there.
    fn notice(&mut self, notice: String) {
        let notices = &mut self.summary.notices;
        if notices.len() < MAX_NOTICES && !notices.contains(&notice) {
            notices.push(notice);
        }
    }

    /// Adds a failure to the report, if it is the first of its kind.
    fn fail(&mut self, kind: FailureKind, verdict: pb::Verdict) {
        if self.summary.failures.iter().any(|failure| failure.kind() == kind) {
            return;
        }
        // An agent of protocol 1 passes on only these two fields.
        self.summary.failure.get_or_insert_with(|| verdict.clone());
        self.summary.fatal |= !self.tolerated.contains(&kind);
        self.summary.failures.push(pb::Failure { kind: kind.into(), verdict: Some(verdict) });
    }

    /// Whether the share has been told to stop, or has had a failure after which it is sure to be.
    pub fn is_ending(&self) -> bool {
        let mut failures = self.summary.failures.iter();
        self.is_stopped() || failures.any(|it| !self.tolerated.contains(&it.kind()))
    }

    /// Whether the ranks have been told to stop, or killed.
    fn is_stopped(&self) -> bool {
        self.stopping != Stopping::No
    }

    /// Moves to the phase `to`, if the share is in the phase `from`.
    fn advance(&mut self, from: Phase, to: Phase) {
        if self.phase == from {
            self.phase = to;
        }
    }

    /// Brings the summary's state up to date.
    fn summarise(&mut self) {
        let state = match self.phase {
            _ if self.summary.state().is_final() => self.summary.state(),
            Phase::Preparing => ShareState::Assigned,
            Phase::Live if self.files.are_awaited() => ShareState::Assigned,
            Phase::Live | Phase::Sweeping if self.ranks.next_unstarted().is_none() => {
                ShareState::Running
            }
            Phase::Live => ShareState::Initialized,
            Phase::Sweeping => self.summary.state(),
            _ if self.files.are_unfinished() => ShareState::Running,
            _ if self.summary.failures.is_empty() && self.ranks.all_finished() => {
                ShareState::Finished
            }
            Phase::Swept | Phase::Drained | Phase::Exited => ShareState::ErrorFinished,
        };
        self.summary.set_state(state);
        self.summary.spawned_worlds = self.spawned_worlds_dealt_with();
        self.summary.drained = self.phase == Phase::Drained;
    }

    fn report(&mut self, effects: &mut Vec<Effect>) {
        self.summarise();
        self.reported = Some(self.summary.clone());
        self.report_at = None;
        let (ranks, deaths) = self.ranks.take_changes(&self.deaths.outlived);
        let report =
            pb::Report { wired_up: self.ranks.any_spoke, ranks, deaths, ..self.summary.clone() };
        effects.push(Effect::Send(news::Kind::Report(report)));
    }
}

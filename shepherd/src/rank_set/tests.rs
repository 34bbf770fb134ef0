use std::collections::BTreeMap;

use mpictl_common::collective;
use mpictl_common::signal::Signal;
use mpictl_proto::v1::{RankState, Reason, order};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const LEASE: pb::Lease =
    pb::Lease { coordinator_ms: 60_000, agent_ms: 10_000, coordinator_suspends: false };

/// Share 0 of a world, with a driver that sweeps at once.
struct Rig {
    share: RankSet,
    now: Duration,
    report: pb::Report,
    ranks: BTreeMap<u32, pb::RankStatus>,
}

impl Rig {
    fn new(runs: &[(u32, u32)], lease: Option<pb::Lease>) -> Self {
        let plan = Some(plan::from_runs(0, runs.iter().copied()));
        let tolerated = vec![FailureKind::RankEndedAfterFinalize.into()];
        let assign = pb::Assign { plan, lease, tolerated, ..Default::default() };
        let share =
            RankSet::new("n1".parse().unwrap(), &assign, pb::Beat::default(), Duration::ZERO);
        let mut rig =
            Self { share, now: Duration::ZERO, report: Default::default(), ranks: BTreeMap::new() };
        rig.step(Event::Prepared);
        rig
    }

    fn running(runs: &[(u32, u32)], lease: Option<pb::Lease>) -> Self {
        let mut rig = Self::new(runs, lease);
        while rig.start_one() {}
        assert_eq!(rig.report.state(), ShareState::Running);
        rig
    }

    fn start_one(&mut self) -> bool {
        let Some(slot) = self.share.next_to_start(self.now) else { return false };
        self.rank(slot, RankEvent::Started { pid: 100 + slot as u32 });
        true
    }

    fn rank(&mut self, slot: usize, event: RankEvent) -> Vec<Effect> {
        self.step(Event::Rank(slot, event))
    }

    fn step(&mut self, event: Event) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.share.handle(event, self.now, &mut effects);
        self.tick(effects)
    }

    fn pass(&mut self, time: Duration) -> Vec<Effect> {
        self.now += time;
        self.tick(Vec::new())
    }

    /// Takes in the reports, and returns the other effects.
    fn tick(&mut self, mut effects: Vec<Effect>) -> Vec<Effect> {
        self.share.tick(self.now, &mut effects);
        if effects.last() == Some(&Effect::Sweep) {
            self.share.handle(Event::Swept, self.now, &mut effects);
            self.share.tick(self.now, &mut effects);
        }
        effects.retain(|effect| {
            let Effect::Send(news::Kind::Report(report)) = effect else { return true };
            self.report = report.clone();
            self.ranks.extend(report.ranks.iter().map(|r| (r.process.unwrap().rank, *r)));
            false
        });
        effects
    }

    fn failure(&self) -> Option<(Reason, u32, bool)> {
        let failure = self.report.failure.as_ref()?;
        Some((failure.reason(), failure.exit_code, self.report.fatal))
    }
}

fn exited(code: u8) -> RankEvent {
    RankEvent::Exited(Exit { ending: Ending::Code(code), cpu: SECOND, peak_memory_bytes: 1 })
}

fn stop(grace_ms: u64) -> Event {
    Event::Order(order::Kind::Stop(pb::Stop {
        signal: Signal::TERM.number(),
        grace_ms,
        keep_results: false,
        ..Default::default()
    }))
}

fn release() -> Event {
    Event::Order(order::Kind::Release(pb::Release::default()))
}

fn offers(effects: &[Effect]) -> Vec<&pb::CollectiveChunk> {
    let chunks = effects.iter().filter_map(|effect| match effect {
        Effect::Send(news::Kind::Contribution(chunk)) => Some(chunk),
        _ => None,
    });
    chunks.collect()
}

#[test]
fn a_good_job_finishes_drains_and_stays_until_released() {
    let mut rig = Rig::running(&[(0, 2)], None);
    assert_eq!(rig.rank(0, exited(0)), []);
    assert_eq!(rig.rank(1, exited(0)), [Effect::Sweep]);
    assert_eq!((rig.report.state(), rig.report.drained), (ShareState::Finished, false));
    assert_eq!(rig.ranks[&0].cpu_ms, Some(1000));
    assert_eq!(rig.step(Event::Drained), []);
    assert!(rig.report.drained);
    assert_eq!(rig.step(release()), [Effect::Exit { abandoned: false }]);
}

/// With one rank and one output that nodes write themselves, when that rank has just finished.
fn with_results() -> Rig {
    let output = pb::StagedOutput { name: "OUT".into(), uri: "hdfs:///out".into() };
    let files = Some(pb::JobFiles { outputs: vec![output], ..Default::default() });
    let mut rig = Rig::new(&[(0, 1)], None);
    let (plan, spec) =
        (Some(plan::from_runs(0, [(0, 1)])), Some(pb::JobSpec { files, ..Default::default() }));
    let assign = pb::Assign { plan, spec, ..Default::default() };
    rig.share = RankSet::new("n1".parse().unwrap(), &assign, pb::Beat::default(), Duration::ZERO);
    assert_eq!(rig.step(Event::Prepared), [Effect::Stage(Some(pb::StageStep::Fetch))]);
    assert_eq!((rig.start_one(), rig.report.state()), (false, ShareState::Assigned));
    rig.step(Event::Files(FileEvent::Done));
    assert_eq!((rig.report.state(), rig.start_one()), (ShareState::Initialized, true));
    rig.rank(0, exited(0));
    rig
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn results_move_only_when_cleared_and_end_confirmed_or_discarded(steps in vec(0..13u8, 0..20)) {
        use pb::Milestone::{Committed, RanksFinished, Uploaded};
        use pb::StageStep::{Commit, Confirm, Discard, Upload};
        let (mut rig, mut begun, mut cleared) = (with_results(), Vec::new(), pb::Milestone::None);
        let (mut ending, mut ordered) = (false, false);
        // The job is released in the end, and the last step is then allowed to finish.
        for step in steps.into_iter().chain([13, 0]) {
            let event = match step {
                0..5 => Event::Files(FileEvent::Done),
                5..10 if ending => continue,
                5..10 => {
                    cleared = rig.report.milestone();
                    Event::Order(order::Kind::Cleared(cleared.into()))
                }
                10 => Event::Files(FileEvent::Failed(verdict::staging("full"))),
                11 => stop(0),
                12 if rig.report.undo() != pb::UndoState::Waiting => continue,
                12 => Event::Order(order::Kind::Undo(pb::Undo { perform: true })),
                _ => release(),
            };
            (ending, ordered) = (ending || step >= 10, ordered || step == 12);
            for effect in rig.step(event) {
                if let Effect::Stage(Some(step)) = effect {
                    let allowed = match step {
                        Upload => cleared == RanksFinished,
                        Commit => cleared == Uploaded,
                        Confirm => cleared == Committed,
                        // A share that has committed does not know what was decided.
                        _ => ordered || (ending && rig.report.milestone() < Committed),
                    };
                    prop_assert!(allowed, "{:?}", step);
                    begun.push(step);
                }
            }
            prop_assert!(rig.report.state() == ShareState::Running || cleared == Committed || ending);
        }
        let possible: &[&[_]] = match (cleared, rig.report.milestone()) {
            (Committed, _) => &[&[Upload, Commit, Confirm]],
            (_, Committed) if !ordered => &[&[Upload, Commit]],
            _ => &[&[], &[Discard], &[Upload, Discard], &[Upload, Commit, Discard]],
        };
        prop_assert!(possible.contains(&&begun[..]), "{:?}", begun);
        prop_assert_eq!(rig.share.phase, Phase::Exited);
    }
}

#[test]
fn a_failure_after_finalizing_is_kept_but_is_not_fatal() {
    let mut rig = Rig::running(&[(0, 3)], None);
    rig.rank(0, RankEvent::Finalized);
    rig.rank(0, exited(3));
    assert_eq!(rig.failure(), Some((Reason::RankExit, 3, false)));
    rig.rank(1, RankEvent::Initialized);
    assert_eq!(rig.rank(1, exited(0)), []);
    assert_eq!(rig.failure(), Some((Reason::RankExit, 3, true)));
    let kinds: Vec<_> = rig.report.failures.iter().map(pb::Failure::kind).collect();
    assert_eq!(kinds, [FailureKind::RankEndedAfterFinalize, FailureKind::RankEnded]);
}

#[test]
fn only_the_coordinator_says_which_failures_let_more_ranks_start() {
    let cases = [(vec![], (1, 0, false)), (vec![FailureKind::RankEnded], (0, 1, true))];
    for (tolerated, expected) in cases {
        let mut rig = Rig::new(&[(0, 2)], None);
        rig.share.tolerated = tolerated;
        rig.start_one();
        rig.rank(0, exited(3));
        let (failures, deaths) = (rig.report.failures.len(), rig.report.deaths.len());
        assert_eq!((failures, deaths, rig.start_one()), expected);
    }
}

#[test]
fn leaving_pmi_unfinished_or_aborting_is_fatal() {
    for (event, reason, code) in [
        (exited(0), Reason::NoFinalize, 1),
        (RankEvent::Aborted { code: 7 }, Reason::Abort, 7),
        (RankEvent::Violated("garbage".into()), Reason::Internal, 125),
    ] {
        let mut rig = Rig::running(&[(0, 2)], None);
        rig.rank(1, RankEvent::Initialized);
        rig.rank(1, event);
        assert_eq!(rig.failure(), Some((reason, code, true)));
        assert!(rig.report.failure.unwrap().message.starts_with("rank 1 on node n1 (pid 101)"));
    }
}

#[test]
fn a_second_stop_only_brings_the_kill_forward() {
    let mut rig = Rig::running(&[(0, 1)], None);
    assert!(rig.step(stop(10_000)).contains(&Effect::Signal(Signal::TERM)));
    assert_eq!(rig.step(stop(2000)), []);
    assert_eq!(rig.step(stop(50_000)), []);
    assert_eq!(rig.pass(SECOND), []);
    assert_eq!(rig.pass(SECOND), [Effect::Inspect, Effect::Signal(Signal::KILL)]);
    rig.rank(0, exited(9));
    assert_eq!((rig.failure(), rig.ranks[&0].state()), (None, RankState::Killed));
}

#[test]
fn either_half_of_the_lease_kills_and_says_which() {
    for (beats, cause) in [(0, "its agent was silent for 10s"), (10, "coordinator for 1m")] {
        let mut rig = Rig::running(&[(0, 1)], Some(LEASE));
        assert_eq!(rig.step(Event::AgentGone), []);
        for _ in 0..beats {
            assert_eq!(rig.pass(5 * SECOND), []);
            rig.step(Event::Beat(pb::Beat::default()));
        }
        rig.now += 9 * SECOND;
        if beats > 0 {
            rig.step(Event::Beat(pb::Beat::default()));
        }
        assert!(rig.pass(SECOND).contains(&Effect::Signal(Signal::KILL)));
        assert_eq!(rig.rank(0, exited(9)), [Effect::Sweep, Effect::Exit { abandoned: true }]);
        assert!(rig.report.failure.unwrap().message.ends_with(cause));
    }
}

#[test]
fn no_rank_starts_on_an_expired_lease() {
    let rig = Rig::new(&[(0, 1)], Some(LEASE));
    assert_eq!(rig.share.next_to_start(9 * SECOND), Some(0));
    assert_eq!(rig.share.next_to_start(10 * SECOND), None);
}

#[test]
fn the_ranks_die_with_an_agent_that_cannot_come_back() {
    for lease in [None, Some(pb::Lease { coordinator_suspends: true, ..LEASE })] {
        let mut rig = Rig::running(&[(0, 1)], lease);
        assert!(rig.step(Event::AgentGone).contains(&Effect::Signal(Signal::KILL)));
    }
}

#[test]
fn suspended_ranks_run_again_only_under_a_lease_that_the_coordinator_has_renewed() {
    let suspend = |suspended| Event::Order(order::Kind::Suspend(pb::Suspend { suspended }));
    let stop =
        Event::Order(order::Kind::Stop(pb::Stop { grace_ms: 600_000, ..Default::default() }));
    for (order, renewed_at_ms) in
        [(suspend(false), 0), (stop.clone(), 0), (suspend(false), 99_000), (stop, 99_000)]
    {
        let mut rig =
            Rig::running(&[(0, 1)], Some(pb::Lease { coordinator_suspends: true, ..LEASE }));
        rig.step(suspend(true));
        for _ in 0..100 {
            assert_eq!(rig.pass(SECOND), []);
            rig.step(Event::Beat(pb::Beat::default()));
        }
        rig.step(Event::Beat(pb::Beat { renewed_at_ms, coordinator_is_there: false }));
        let killed = rig.step(order).contains(&Effect::Signal(Signal::KILL));
        assert_eq!(killed, renewed_at_ms == 0);
    }
}

/// Returns a running rank under a lease that a batch system's agent has just renewed.
fn in_a_batch_job() -> Rig {
    let mut rig = Rig::running(&[(0, 1)], Some(pb::Lease { coordinator_suspends: true, ..LEASE }));
    rig.share.expect_system_signals();
    rig.step(beat(0, true));
    rig
}

fn beat(renewed_at_ms: u64, coordinator_is_there: bool) -> Event {
    Event::Beat(pb::Beat { renewed_at_ms, coordinator_is_there })
}

#[test]
fn ranks_are_held_for_a_suspended_coordinator_until_it_answers_or_is_gone() {
    let (stop, resume) = (Effect::Signal(SIGSTOP.into()), Effect::Signal(SIGCONT.into()));
    for is_there in [true, false] {
        let mut rig = in_a_batch_job();
        for second in 1..200 {
            assert_eq!(rig.pass(SECOND).first(), (second == 60).then_some(&stop));
            assert_eq!(rig.step(beat(0, true)), []);
        }
        // Not even the client's order lets them run without a lease.
        assert_eq!(rig.step(Event::Order(order::Kind::Suspend(pb::Suspend::default()))), []);
        let effects = rig.step(beat(if is_there { 199_000 } else { 0 }, is_there));
        assert_eq!(effects.contains(&resume), is_there);
        assert_eq!(effects.contains(&Effect::Signal(Signal::KILL)), !is_there);
    }
}

#[test]
fn only_the_time_that_the_shepherd_ran_counts_against_a_batch_jobs_agent() {
    let mut rig = in_a_batch_job();
    assert_eq!(rig.share.lease_end(), None);
    assert_eq!(rig.pass(3600 * SECOND), [Effect::Signal(SIGSTOP.into())]);
    let woke_at = rig.now;
    while !rig.pass(rig.share.deadline().unwrap() - rig.now).contains(&Effect::Signal(Signal::KILL))
    {
        assert!(rig.now < woke_at + 10 * SECOND);
    }
    assert_eq!(rig.now - woke_at, 9 * SECOND);
}

#[test]
fn a_signal_that_the_batch_system_sends_too_is_not_forwarded() {
    let usr1 = Signal::from(nix::sys::signal::Signal::SIGUSR1);
    let forwarded = Event::Order(order::Kind::Deliver(pb::Deliver { signal: usr1.number() }));
    let (own, stop) =
        (Event::SignalledBySystem(usr1), Event::Order(order::Kind::Stop(Default::default())));
    for (events, delivered) in [
        ([&forwarded, &own], 0),
        ([&own, &forwarded], 0),
        ([&forwarded, &forwarded], 1),
        ([&forwarded, &stop], 1),
    ] {
        let mut rig = in_a_batch_job();
        let mut effects: Vec<_> = events.into_iter().flat_map(|it| rig.step(it.clone())).collect();
        effects.extend(rig.pass(SECOND));
        assert_eq!(effects.iter().filter(|it| **it == Effect::Signal(usr1)).count(), delivered);
    }
    let mut rig = in_a_batch_job();
    rig.step(own);
    rig.pass(2 * SECOND);
    rig.step(forwarded);
    assert_eq!(rig.pass(SECOND), [Effect::Signal(usr1)]);
}

#[test]
fn a_barrier_within_one_share_needs_no_coordinator() {
    let effects =
        Rig::running(&[(0, 2)], None).step(Event::Contributed { world: 0, data: "a".into() });
    assert_eq!(effects, [Effect::ReleaseBarrier { world: 0, data: "a".into() }]);
}

#[test]
fn a_contribution_is_kept_until_the_next_release() {
    let mut rig = Rig::running(&[(0, 1), (1, 1)], None);
    let kept = |rig: &mut Rig| -> Vec<_> {
        let effects = rig.step(Event::Repeat);
        offers(&effects).iter().map(|c| (c.id.as_ref().unwrap().sequence, c.has_release)).collect()
    };
    for sequence in 1..=3 {
        let effects = rig.step(Event::Contributed { world: 0, data: "a".into() });
        let expected = [(sequence - 1, true), (sequence, false)];
        assert_eq!(kept(&mut rig), expected[usize::from(sequence == 1)..]);
        let (id, data) = (offers(&effects)[0].id.clone().unwrap(), bytes::Bytes::from("ab"));
        let chunk = collective::chunks(&id, &data).next().unwrap();
        let order = Event::Order(order::Kind::ReleaseChunk(chunk));
        assert_eq!(rig.step(order.clone()), [Effect::ReleaseBarrier { world: 0, data }]);
        assert_eq!(rig.step(order), []);
        assert_eq!(kept(&mut rig), [(sequence, true)]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_order_of_events_keeps_the_promises(steps in vec((0..20, 0..3usize, 0..3u8), 0..50)) {
        let mut rig = Rig::new(&[(0, 3), (1, 1)], Some(LEASE));
        let (mut stopped, mut effects) = (false, Vec::new());
        for (kind, slot, number) in steps {
            let before = rig.report.clone();
            let suspend = order::Kind::Suspend(pb::Suspend { suspended: number == 0 });
            stopped |= kind == 0;
            effects.extend(match kind {
                0 => rig.step(stop(1000 * u64::from(number))),
                1 => rig.step(Event::Order(suspend)),
                2 => rig.step(Event::Repeat),
                3 => rig.step(Event::Drained),
                4 => rig.rank(slot, RankEvent::Initialized),
                5 => rig.rank(slot, RankEvent::Finalized),
                6 => rig.rank(slot, RankEvent::Aborted { code: number.into() }),
                7..=9 => rig.rank(slot, exited(number)),
                10..=12 => rig.pass(3 * SECOND * number.into()),
                _ => {
                    prop_assert!(!(rig.start_one() && (stopped || before.fatal)));
                    Vec::new()
                }
            });
            let after = &rig.report;
            prop_assert!(after.state >= before.state && after.fatal >= before.fatal);
            prop_assert!(before.failure.is_none() || after.failure == before.failure);
            prop_assert!(!after.drained || after.state().is_final());
            prop_assert!(!after.state().is_final() || rig.share.live_pids().next().is_none());
            prop_assert!(rig.share.deadline().is_none_or(|deadline| deadline > rig.now));
        }
        effects.extend(rig.step(release()));
        (0..3).for_each(|slot| effects.extend(rig.rank(slot, exited(1))));
        prop_assert!(matches!(effects.last(), Some(Effect::Exit { .. })), "no exit");
        prop_assert_eq!(effects.iter().filter(|effect| **effect == Effect::Sweep).count(), 1);
        prop_assert!(rig.ranks.values().all(|rank| rank.pid.is_none() || rank.state().is_final()));
    }
}

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cluster::tests::spec;

fn exit(code: u32) -> pb::Verdict {
    pb::Verdict { reason: Reason::RankExit.into(), exit_code: code, message: "exited".into() }
}

/// The exit code, and whether the ranks are stopped, after this report.
fn judged(report: pb::Report) -> (u32, bool) {
    let mut outcome = Outcome::default();
    reported_in(&report).for_each(|fault| outcome.judge(fault, &spec(1, |_| ())));
    (outcome.verdict().unwrap().exit_code, outcome.stop().is_some())
}

#[test]
fn only_a_failure_after_finalizing_lets_the_others_finish() {
    let listing = |failures: &[(i32, u32)]| {
        let failure = |&(kind, code)| pb::Failure { kind, verdict: Some(exit(code)) };
        judged(pb::Report {
            failures: failures.iter().map(failure).collect(),
            ..Default::default()
        })
    };
    let finalized = FailureKind::RankEndedAfterFinalize.into();
    assert_eq!(listing(&[(finalized, 3)]), (3, false));
    assert_eq!(listing(&[(finalized, 3), (FailureKind::RankEnded.into(), 4)]), (3, true));
    assert_eq!(listing(&[(FailureKind::RankAlive.into(), 5)]), (5, true));
    assert_eq!(listing(&[(1000, 6)]), (6, true));
}

#[test]
fn the_list_outranks_what_a_shepherd_calls_fatal() {
    let old = |fatal| pb::Report { failure: Some(exit(3)), fatal, ..Default::default() };
    assert_eq!([judged(old(true)), judged(old(false))], [(3, true), (3, false)]);
    let failure = pb::Failure { kind: FailureKind::RankEnded.into(), verdict: Some(exit(3)) };
    assert_eq!(judged(pb::Report { failures: vec![failure], ..old(false) }), (3, true));
}

#[test]
fn a_reason_from_a_later_release_is_a_failure() {
    let failure = Some(pb::Verdict { reason: 1000, ..Default::default() });
    assert_eq!(judged(pb::Report { failure, fatal: true, ..Default::default() }), (125, true));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_stored_change_is_a_new_revision(steps in proptest::collection::vec(0..12u32, 0..12)) {
        let policy = pb::RestartPolicy { restarts: 2, on_any_failure: true, ..Default::default() };
        let (spec, mut outcome) = (spec(1, |it| it.restart = Some(policy)), Outcome::default());
        let stored = |outcome: &Outcome| {
            let mut stored = pb::StoredJob::default();
            outcome.write_to(&mut stored);
            stored
        };
        for (index, step) in (1..).zip(steps) {
            let (before, revision) = (stored(&outcome), outcome.revision());
            let node_lost = verdict::node_lost(&"n1".parse().unwrap(), index);
            let by = "user".parse().unwrap();
            match step {
                0 => outcome.judge(Fault::Reported(FailureKind::RankEndedAfterFinalize, exit(index)), &spec),
                1 => outcome.judge(Fault::Reported(FailureKind::RankEnded, exit(index)), &spec),
                2 | 3 => {
                    let fault = Fault::NodeLost { verdict: node_lost, was_silent_first: step == 2 };
                    outcome.judge(fault, &spec);
                }
                4 => outcome.judge(Fault::Killed { signal: Signal::TERM, skip_grace: false, by, request_id: index.to_string() }, &spec),
                5 => outcome.judge(Fault::StoppedForLostCause, &spec),
                6 => outcome.judge(Fault::RanksUnreachable(node_lost), &spec),
                7 => outcome.judge(Fault::Died { verdict: exit(index), ranks_left: 0 }, &spec),
                8 => {
                    let cause = pb::StopCause { reason: Reason::RankExit.into(), exit_code: index + 1, ends_job: index % 2 == 0 };
                    outcome.judge(Fault::Recalled(cause, Stop::TERM), &spec);
                }
                _ if outcome.will_restart(&spec) => drop(outcome.restart()),
                _ => outcome.finalise(Time(index.into())),
            }
            let after = stored(&outcome);
            prop_assert!(after == before || outcome.revision() != revision);
            prop_assert!(before.ended_at_ms.is_none() || after.verdict == before.verdict);
            prop_assert!(after.attempt <= 3);
        }
    }
}

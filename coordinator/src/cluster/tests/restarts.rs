//! When the next attempt starts.

use super::*;

/// Counts the seconds until some node is assigned a share.
fn seconds_until_assigned(rig: &mut Rig, alive: &[u32]) -> u32 {
    for seconds in 0..1000 {
        if rig.orders().iter().any(|order| order.ends_with("Assign")) {
            return seconds;
        }
        rig.wait(1, alive);
    }
    panic!("no share was assigned");
}

fn restarts_on_any_failure(spec: &mut pb::JobSpec) {
    let policy = pb::RestartPolicy { restarts: 1000, on_any_failure: true, ..Default::default() };
    spec.restart = Some(policy);
}

#[test]
fn only_the_word_that_its_ranks_are_dead_cuts_a_lost_shares_lease_short() {
    let forgetful = Hello::try_from(pb::Hello::default()).unwrap();
    // The lease is 37.5 s from the last ping, and the margin 3.75 s.
    for (loss, seconds) in [
        (Event::Remove(name(1)), 32),
        (Event::LinkUp(name(1), forgetful.into()), 32),
        (Event::Provider(ProviderNews::Abandoned(name(1), "unreachable".into())), 32),
        (Event::NodeGone(name(1), "it died".into()), 4),
        (Event::Goodbye(name(1)), 4),
    ] {
        let mut rig = Rig::new(2);
        let id = rig.submit(spec(1, restartable));
        rig.report(1, id, ShareState::Running, |_| ());
        rig.orders();
        rig.wait(10, &[2]);
        rig.send(loss.clone());
        assert_eq!(seconds_until_assigned(&mut rig, &[2]), seconds, "{loss:?}");
    }
}

#[test]
fn an_agent_that_its_provider_gave_up_cannot_come_back_but_a_new_one_can() {
    let hello = |incarnation: &'static str, sent_at_ms| {
        let hello = pb::Hello { incarnation: incarnation.into(), sent_at_ms, ..Default::default() };
        Hello::try_from(hello).unwrap()
    };
    for loss in [
        Event::Provider(ProviderNews::Abandoned(name(1), "preempted".into())),
        Event::NodeGone(name(1), "given back".into()),
    ] {
        let mut rig = Rig::new(0);
        rig.send(Event::LinkUp(name(1), hello("old", 1).into()));
        let refused =
            |rig: &Rig| ["old", "new"].map(|it| rig.cluster.turns_away(&name(1), &hello(it, 2)));
        assert_eq!(refused(&rig), [false, false]);
        rig.send(loss);
        assert_eq!(refused(&rig), [true, false]);
    }
}

#[test]
fn ranks_with_no_lease_on_a_silent_node_are_never_followed_by_another_attempt() {
    let mut rig = Rig::new(0);
    let settings = Settings { timeouts: Timeouts::default(), policy: Policy::ONE_MACHINE };
    rig.cluster = Cluster::new(settings, rig.now);
    [1, 2].into_iter().for_each(|node| rig.hello(node, &[]));
    let id = rig.submit(spec(1, restartable));
    rig.wait(38, &[2]);
    assert_eq!(rig.verdict(id), (Reason::NodeLost, 125));
}

#[test]
fn quick_failures_back_off_and_a_long_attempt_starts_the_count_again() {
    let mut rig = Rig::new(1);
    let mut id = rig.submit(spec(1, restarts_on_any_failure));
    rig.orders();
    let mut pause_after = |seconds_run| {
        rig.wait(seconds_run, &[1]);
        rig.fail(1, id, 1);
        id.attempt += 1;
        seconds_until_assigned(&mut rig, &[1])
    };
    let pauses = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 60, 0].map(&mut pause_after);
    assert_eq!(pauses, [0, 1, 1, 1, 2, 4, 8, 16, 30, 30, 0, 1]);
}

#[test]
fn a_job_that_backs_off_keeps_its_place() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(1, restarts_on_any_failure));
    [1, 2].into_iter().for_each(|attempt| rig.fail(1, AttemptId { attempt, ..id }, 1));
    rig.orders();
    rig.submit(spec(1, |_| ()));
    rig.submit(spec(1, |_| ()));
    assert_eq!(rig.orders(), [""; 0]);
    rig.wait(1, &[1, 2]);
    assert_eq!(rig.cluster.summary(id.job).unwrap().state(), JobState::Starting);
}

#[test]
fn a_killed_job_ends_and_frees_its_cores_though_a_share_never_answers() {
    let mut rig = Rig::new(1);
    let id = rig.submit(spec(1, |_| ()));
    rig.submit(spec(1, |_| ()));
    rig.kill(id, "kill");
    rig.orders();
    // The grace is 10 s.
    assert_eq!(seconds_until_assigned(&mut rig, &[1]), 100);
    assert_eq!(rig.verdict(id), (Reason::Killed, 143));
    assert!(rig.ended[&id.job].notices[0].contains("node n1 never answered"));
}

#[test]
fn a_share_that_never_answers_is_followed_by_no_other_attempt() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(2, restarts_on_any_failure));
    rig.fail(2, id, 7);
    rig.orders();
    rig.wait(100, &[1, 2]);
    assert_eq!(rig.verdict(id), (Reason::RankExit, 7));
    assert_eq!(rig.orders(), ["n1 Release", "n2 Release"]);
}

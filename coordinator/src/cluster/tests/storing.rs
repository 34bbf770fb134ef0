//! What waits for the store, what a repeat does, and how much is written.

use pb::request::Kind;

use super::*;

fn publish(key: u64) -> Kind {
    let (key, value) = (key.to_string().into(), vec![0; 500].into());
    Kind::Publish(pb::Names { names: vec![pb::Name { key, value, ..Default::default() }] })
}

#[test]
fn a_broken_disk_refuses_new_jobs_and_stops_old_ones_but_shows_no_end() {
    let mut rig = Rig::new(2);
    let old = rig.submit(spec(1, |_| ()));
    rig.orders();
    rig.disk = Err("disk full".into());
    let new = rig.submit(spec(1, |_| ()));
    assert_eq!(rig.rejected, [new.job]);
    assert_eq!(rig.cluster.node_statuses()[1].free_cores, 1);
    rig.kill(old, "");
    rig.report(1, old, ShareState::ErrorFinished, |_| ());
    assert_eq!(rig.orders(), ["n1 Stop"]);
    assert_eq!(rig.cluster.summary(old.job).unwrap().verdict, None);
    rig.disk = Ok(());
    rig.wait(1, &[1, 2]);
    assert_eq!(
        (rig.orders(), rig.verdict(old)),
        (vec!["n1 Release".to_owned()], (Reason::Killed, 143))
    );
}

#[test]
fn ranks_are_stopped_while_the_disk_is_still_taking_the_cause() {
    let kill = |rig: &mut Rig, id| rig.kill(id, "");
    let fail = |rig: &mut Rig, id| rig.fail(1, id, 3);
    for (end, reason, exit_code) in
        [(kill as fn(&mut Rig, AttemptId), Reason::Killed, 143), (fail, Reason::RankExit, 3)]
    {
        let mut rig = Rig::new(2);
        let id = rig.submit(spec(2, |_| ()));
        rig.is_stalled = true;
        rig.orders();
        end(&mut rig, id);
        assert_eq!(rig.orders(), [""; 0]);
        rig.now = rig.cluster.next_deadline().unwrap();
        assert_eq!(rig.now, Time(50));
        rig.drain();
        let Some((node, order::Kind::Stop(stop))) = rig.orders.pop() else { panic!("no stop") };
        let ends_job = reason == Reason::Killed;
        let cause = pb::StopCause { reason: reason.into(), exit_code, ends_job };
        assert_eq!((node.as_str(), stop.cause), ("n2", Some(cause)));
        assert_eq!(rig.cluster.summary(id.job).unwrap().verdict, None);
    }
}

#[test]
fn a_cause_that_was_never_stored_is_learnt_from_a_stopped_share() {
    let cause = pb::StopCause { reason: Reason::RankExit.into(), exit_code: 3, ends_job: false };
    let stop = pb::Stop { signal: Signal::TERM.number(), cause: Some(cause), ..Default::default() };
    // The message comes back only with the failure that was the cause.
    for (other_code, message) in [(3, "exited"), (4, "lost the details")] {
        let mut rig = Rig::new(2);
        let id = rig.submit(spec(2, |_| ()));
        rig.report(2, id, ShareState::ErrorFinished, |it| {
            (it.stopped, it.stop) = (true, Some(stop))
        });
        rig.fail(1, id, other_code);
        assert_eq!(rig.verdict(id), (Reason::RankExit, 3));
        assert!(rig.ended[&id.job].verdict.as_ref().unwrap().message.ends_with(message));
    }
}

#[test]
fn a_kill_that_was_never_stored_is_not_undone_by_a_lost_node() {
    let cause = pb::StopCause { reason: Reason::Killed.into(), exit_code: 143, ends_job: true };
    let stop = pb::Stop { signal: Signal::TERM.number(), cause: Some(cause), ..Default::default() };
    let mut rig = Rig::new(3);
    let id = rig.submit(spec(2, restartable));
    rig.send(Event::LinkDown(name(2)));
    rig.report(1, id, ShareState::ErrorFinished, |it| (it.stopped, it.stop) = (true, Some(stop)));
    rig.wait(60, &[1, 3]);
    assert_eq!(rig.verdict(id), (Reason::Killed, 143));
}

#[test]
fn a_client_is_not_missed_while_it_waits_for_its_submission_to_be_stored() {
    let mut rig = Rig::new(1);
    rig.is_stalled = true;
    let id = rig.submit(spec(1, |it| it.detached = false));
    rig.wait(60, &[1]);
    rig.is_stalled = false;
    rig.send(Event::Saved(id.job, Ok(())));
    rig.wait(37, &[1]);
    assert_eq!(rig.orders(), ["n1 Assign"]);
    rig.wait(1, &[1]);
    assert_eq!(rig.orders(), ["n1 Stop"]);
}

#[test]
fn a_published_name_is_answered_only_once_it_is_stored() {
    let mut rig = Rig::new(1);
    let id = rig.submit(spec(1, |_| ()));
    rig.orders();
    rig.disk = Err("disk full".into());
    rig.request(1, id, 1, publish(1));
    assert_eq!(rig.orders(), [""; 0]);
    rig.disk = Ok(());
    rig.wait(1, &[1]);
    assert_eq!(rig.orders(), ["n1 Answer"]);
}

#[test]
fn a_drain_that_cannot_be_stored_is_refused_and_has_no_effect() {
    let mut rig = Rig::new(1);
    rig.node_answers.clear();
    rig.disk = Err("disk full".into());
    rig.send(Event::Drain(name(1), Some(String::new())));
    assert_eq!(rig.node_answers, [rig.disk.clone()]);
    assert_eq!(rig.cluster.node_statuses()[0].state(), pb::NodeState::Initialized);
    rig.disk = Ok(());
    rig.submit(spec(1, |_| ()));
    assert_eq!(rig.orders(), ["n1 Assign"]);
    rig.send(Event::Drain(name(1), Some(String::new())));
    assert_eq!(rig.node_answers.last(), Some(&Ok(())));
    assert_eq!(rig.cluster.node_statuses()[0].state(), pb::NodeState::Draining);
}

#[test]
fn a_repeated_kill_leaves_the_grace_and_a_second_one_takes_it() {
    let mut rig = Rig::new(1);
    let id = rig.submit(spec(1, |_| ()));
    rig.orders();
    ["first", "first", "second"].into_iter().for_each(|request| rig.kill(id, request));
    let grace = |(_, order): &(_, order::Kind)| match order {
        order::Kind::Stop(stop) => stop.grace_ms,
        other => panic!("{other:?}"),
    };
    assert_eq!(Vec::from_iter(rig.orders.iter().map(grace)), [10_000, 0]);
    let mut rig = Rig::new(1);
    let id = rig.submit(spec(1, |_| ()));
    ["first", "first"].into_iter().for_each(|request| rig.kill(id, request));
    assert_eq!(rig.orders(), ["n1 Assign", "n1 Stop"]);
}

#[test]
fn ten_times_the_restarts_spawns_or_names_write_about_ten_times_the_bytes() {
    let restart = |rig: &mut Rig, id, step: u64| {
        rig.fail(1, AttemptId { attempt: step as u32, ..id }, 1);
        rig.wait(30, &[1, 2]);
    };
    let spawn = |rig: &mut Rig, id, step: u64| {
        let apps = spec(1, |_| ()).message().apps.clone();
        rig.request(1, id, step, Kind::Spawn(pb::Spawn { apps, ..Default::default() }));
        let process = Some(pb::Process { world: step as u32, rank: 0 });
        let state = RankState::Finished.into();
        rig.report(2, id, ShareState::Running, |report| {
            report.spawned_worlds = step as u32;
            report.ranks = vec![pb::RankStatus { process, state, ..Default::default() }];
        });
    };
    let name = |rig: &mut Rig, id, step| rig.request(1, id, step, publish(step));
    let changes: [fn(&mut Rig, AttemptId, u64); 3] = [restart, spawn, name];
    for change in changes {
        let [few, many] = [20, 200].map(|steps| {
            let mut rig = Rig::new(2);
            let id = rig.submit(spec(1, |spec| {
                spec.apps[0].argv.push(vec![b'x'; 100_000].into());
                let policy = pb::RestartPolicy::default();
                spec.restart =
                    Some(pb::RestartPolicy { restarts: 1000, on_any_failure: true, ..policy });
            }));
            rig.bytes_written = 0;
            (1..=steps).for_each(|step| change(&mut rig, id, step));
            rig.bytes_written
        });
        assert!((1000..100_000).contains(&few) && many < 12 * few, "{few} and {many} bytes");
    }
}

#[test]
fn a_queued_job_outwaits_a_full_disk_however_long_its_start_timeout() {
    let mut rig = Rig::new(1);
    let [first, second] = [1, 1].map(|ranks| rig.submit(spec(ranks, |_| ())));
    rig.is_full = true;
    rig.report(1, first, ShareState::Finished, |_| ());
    assert_eq!(rig.verdict(first), (Reason::None, 0));
    rig.orders();
    rig.wait(400, &[1]);
    assert_eq!(rig.orders(), [""; 0]);
    rig.is_full = false;
    rig.wait(2, &[1]);
    assert_eq!(rig.orders(), ["n1 Assign"]);
    assert!(!rig.ended.contains_key(&second.job));
}

#[test]
fn a_full_disk_holds_up_a_new_world_or_name_but_no_change_of_an_old_one() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(1, |_| ()));
    let apps = spec(1, |_| ()).message().apps.clone();
    rig.request(1, id, 1, Kind::Spawn(pb::Spawn { apps, ..Default::default() }));
    rig.orders();
    rig.is_full = true;
    rig.report(2, id, ShareState::Running, |report| report.spawned_worlds = 1);
    assert_eq!(rig.orders(), ["n1 Answer"]);
    rig.request(1, id, 2, publish(1));
    assert_eq!(rig.orders(), [""; 0]);
}

#[test]
fn a_restart_is_shown_only_once_it_is_stored() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(1, restartable));
    let shown = |rig: &Rig| rig.cluster.summary(id.job).map(|it| (it.attempt, it.notices.len()));
    let state = |rig: &Rig| rig.cluster.summary(id.job).map(|it| it.state());
    let before = state(&rig);
    rig.disk = Err("disk full".into());
    rig.send(Event::NodeGone(name(1), "it died".into()));
    assert_eq!((shown(&rig), state(&rig)), (Some((1, 0)), before));
    rig.disk = Ok(());
    rig.wait(1, &[2]);
    assert_eq!(shown(&rig), Some((2, 1)));
}

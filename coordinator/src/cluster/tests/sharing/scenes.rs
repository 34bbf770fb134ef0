//! Single situations in the lab.

use mpictl_common::signal::Signal;
use mpictl_common::units::Size;

use super::*;

fn starts<const N: usize>(lab: &Lab, jobs: [JobId; N]) -> [Option<u64>; N] {
    jobs.map(|job| lab.start_of(job))
}

#[test]
fn a_later_job_passes_a_large_one_only_if_it_ends_in_time() {
    let mut lab = Lab::new(3, Rules::default());
    lab.submit("a", job(2, 100, Some(100)));
    let large = lab.submit("b", job(12, 10, Some(10)));
    let [short, long, endless] =
        [Some(100), Some(101), None].map(|timeout| lab.submit("c", job(1, 5, timeout)));
    let waiting = [large, long]
        .map(|job| lab.status(job))
        .map(|it| (it.queue_position, it.expected_start_ms));
    assert_eq!(waiting, [(Some(1), Some(100_000)), (Some(2), Some(110_000))]);
    lab.run_until(200);
    assert_eq!(starts(&lab, [large, short, long, endless]), [100, 0, 110, 110].map(Some));
}

#[test]
fn jobs_for_a_busy_or_a_drained_node_hold_up_no_others_however_many_they_are() {
    let mut lab = Lab::new(3, Rules::default());
    lab.send([Event::Drain(name(3), Some("fan".into()))]);
    lab.submit("a", pinned(1, job(4, 100, None)));
    let whole = lab.submit("a", job(12, 1, None));
    (0..200).for_each(|number| _ = lab.submit("a", pinned(1 + number % 2 * 2, job(1, 1, None))));
    let free = lab.submit("b", job(4, 1, None));
    assert_eq!(starts(&lab, [whole, free]), [None, Some(0)]);
    assert!(lab.status(whole).progress.ends_with("1 node left out: DRAINING"));
}

#[test]
fn fair_share_lets_users_take_turns_and_priority_comes_first() {
    for (order, expected) in
        [(Order::Arrival, [20, 30, 40, 50, 10]), (Order::FairShare, [30, 50, 20, 40, 10])]
    {
        let mut lab = Lab::new(1, Rules { order, ..Default::default() });
        lab.submit("a", job(4, 10, None));
        let [a1, a2] = [(); 2].map(|()| lab.submit("a", job(4, 10, None)));
        let [b1, b2] = [(); 2].map(|()| lab.submit("b", job(4, 10, None)));
        let urgent = lab.submit("c", job(4, 10, None));
        lab.send([Event::SetPriority(urgent, 1)]);
        lab.run_until(100);
        assert_eq!(starts(&lab, [a1, a2, b1, b2, urgent]), expected.map(Some));
    }
}

#[test]
fn a_job_of_low_priority_starts_after_a_day_of_being_passed() {
    let mut lab = Lab::new(1, Rules::default());
    lab.submit("a", job(4, 3600, None));
    let humble = lab.submit("b", queueing(job(4, 1, None), |it| it.priority = -1));
    for hour in 1..30 {
        lab.submit("a", job(4, 3600, None));
        lab.run_until(hour * 3600);
    }
    assert_eq!(lab.start_of(humble), Some(86_400));
}

#[test]
fn the_rules_fill_in_defaults_and_refuse_what_is_past_their_limits() {
    let general = UserRules {
        max_timeout: Some(Duration::from_secs(60)),
        max_cores: Some(3),
        max_queued: Some(2),
        forbids_oversubscribing: true,
        ..Default::default()
    };
    let mut lab = Lab::new(2, Rules { general, ..Default::default() });
    let greedy = pb::JobSpec {
        layout: Some(pb::Layout { oversubscribe: true, ..Default::default() }),
        ..job(1, 1, None)
    };
    assert_eq!(lab.try_submit("a", greedy), Err(Refusal::Oversubscribe));
    assert_eq!(
        lab.try_submit("a", job(1, 1, Some(61))),
        Err(Refusal::Timeout(Duration::from_secs(60)))
    );
    let [first, second, third] = [2, 2, 1].map(|ranks| lab.submit("a", job(ranks, 10, None)));
    assert_eq!(lab.try_submit("a", job(1, 1, None)), Err(Refusal::Queued(2)));
    assert_eq!(lab.status(first).reserved.unwrap().timeout_ms, Some(60_000));
    assert!(lab.status(second).progress.contains("1 left of the 3"));
    let other = lab.submit("b", job(3, 1, None));
    lab.run_until(20);
    assert_eq!(starts(&lab, [first, second, third, other]), [0, 10, 10, 0].map(Some));

    let frugal = UserRules { default_memory: Some(Size(1 << 30)), ..Default::default() };
    assert_eq!(frugal.apply(spec(1, |_| ()), || 0).unwrap().limits().memory_bytes, Some(1 << 30));
}

#[test]
fn a_failure_kills_the_jobs_after_it_in_turn_and_lets_the_others_start() {
    let mut lab = Lab::new(1, Rules::default());
    let blocker = lab.submit("a", job(4, 5, None));
    let failing = lab.submit("a", pb::JobSpec { name: "fail".into(), ..job(1, 0, None) });
    let mut follow = |job_before: JobId, may_fail| {
        let predecessor = pb::Predecessor { job: job_before.to_string(), may_fail };
        lab.submit("a", queueing(job(1, 1, None), |it| it.after.push(predecessor)))
    };
    let (second, anyway, kept) =
        (follow(failing, false), follow(failing, true), follow(blocker, false));
    let third = follow(second, false);
    lab.run_until(10);
    assert_eq!(starts(&lab, [second, third, anyway, kept]), [None, None, Some(5), Some(5)]);
    for job in [second, third].map(|job| lab.status(job)) {
        assert_eq!(
            (job.state(), job.verdict.unwrap().reason()),
            (JobState::Killed, Reason::Dependency)
        );
    }
}

#[test]
fn a_large_array_makes_few_jobs_and_a_kill_ends_them_all() {
    let mut lab = Lab::new(1, Rules::default());
    let indices = mpictl_common::array::parse("1-1000000").ok();
    let array = lab.submit("a", queueing(job(1, 10, None), |it| it.array = indices));
    let later = lab.submit("b", job(1, 1, None));
    lab.run_until(25);
    let (listed, _) = lab.cluster.list(&JobQuery::default());
    assert!(listed.len() == 2 && lab.cluster.job_count() < 300);
    let counts = lab.status(array).array.unwrap();
    assert_eq!(
        (counts.finished, counts.running, lab.status(later).queue_position),
        (8, 4, Some(2))
    );
    let (by, request_id) = ("a".parse().unwrap(), String::new());
    lab.send([Event::Kill { job: array, signal: Signal::TERM, now: false, by, request_id }]);
    assert_eq!((lab.status(array).state(), lab.start_of(later)), (JobState::Killed, Some(25)));
    assert_eq!(lab.start_of(array.member(13)), None);
}

#[test]
fn an_array_remembers_its_failures_through_a_crash_at_any_write() {
    for crash_at in 0..30 {
        let mut lab = Lab::new(1, Rules::default());
        lab.crash_at = Some(crash_at);
        let failing = pb::JobSpec { name: "fail".into(), ..job(2, 0, None) };
        let array = lab.submit(
            "a",
            queueing(failing, |it| it.array = mpictl_common::array::parse("1-6").ok()),
        );
        lab.run_until(1);
        let verdict = lab.ended[&array].verdict.clone().unwrap();
        assert!(
            verdict.exit_code == 3 && verdict.message.starts_with("6 of 6 members failed: 1-6;"),
            "{verdict:?}"
        );
    }
}

#[test]
fn a_job_moves_off_a_sick_node_for_free_only_if_no_rank_has_started() {
    let mut lab = Lab::new(3, Rules::default());
    lab.sick.push(name(1));
    let restartable = |job| pb::JobSpec {
        restart: Some(pb::RestartPolicy { restarts: 1, ..Default::default() }),
        ..job
    };
    for (job, outcome) in [
        (job(1, 1, None), (JobState::Finished, 2)),
        (pinned(1, job(1, 1, None)), (JobState::ErrorFinished, 1)),
        (job(8, 1, None), (JobState::ErrorFinished, 1)),
        (restartable(job(8, 1, None)), (JobState::Finished, 2)),
    ] {
        let id = lab.submit("a", job);
        lab.run_until(lab.now.0 / 1000 + 10);
        assert_eq!((lab.ended[&id].state(), lab.ended[&id].attempt), outcome);
    }
}

#[test]
fn what_a_job_books_is_counted_across_a_crash() {
    let mut lab = Lab::new(1, Rules::default());
    let id = lab.submit("a", job(3, 100, None));
    lab.run_until(40);
    let greetings = lab.restart();
    lab.send(greetings);
    let booked = |lab: &Lab| lab.status(id).usage.unwrap().booked.unwrap().core_seconds;
    assert_eq!(booked(&lab), 120.0);
    lab.run_until(500);
    assert_eq!(booked(&lab), 300.0);
}

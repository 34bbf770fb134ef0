//! What holds for any mix of jobs. The lab itself checks every booking and every limit.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const NODES: u32 = 3;
const END: u64 = 1_000_000;

/// Each job's pause after the last submission, its ranks and its seconds.
fn mix() -> impl Strategy<Value = Vec<(u64, u32, u64)>> {
    vec((0..20u64, 1..=NODES * CORES, 1..100u64), 1..20)
}

/// When each job would start if none could pass another.
fn starts_in_order_of_arrival(jobs: &[(u64, u32, u64)]) -> Vec<u64> {
    let (mut free_at, mut arrival, mut last) = ([0; (NODES * CORES) as usize], 0, 0);
    let start = |&(pause, ranks, seconds): &(u64, u32, u64)| {
        free_at.sort_unstable();
        arrival += pause;
        last = free_at[ranks as usize - 1].max(arrival).max(last);
        free_at[..ranks as usize].fill(last + seconds);
        last
    };
    jobs.iter().map(start).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn no_job_starts_later_than_expected_or_than_in_order_of_arrival(jobs in mix(), has_timeouts: bool) {
        let (mut lab, mut submitted) = (Lab::new(NODES, Rules::default()), Vec::new());
        for &(pause, ranks, seconds) in &jobs {
            lab.run_until(lab.now.0 / 1000 + pause);
            let id = lab.submit("u", job(ranks, seconds, has_timeouts.then_some(seconds)));
            submitted.push((id, lab.status(id).expected_start_ms));
        }
        lab.run_until(END);
        for ((id, expected_ms), latest) in submitted.into_iter().zip(starts_in_order_of_arrival(&jobs)) {
            let start = lab.start_of(id).unwrap();
            prop_assert!(start <= latest, "{} started at {}, not by {}", id, start, latest);
            prop_assert!(expected_ms.is_none_or(|ms| start * 1000 <= ms), "{} at {} {:?}", id, start, expected_ms);
        }
    }

    #[test]
    fn the_first_reservation_is_kept_when_jobs_end_early(jobs in mix(), slack in vec(0..100u64, 20)) {
        let (mut lab, mut promises) = (Lab::new(NODES, Rules::default()), Vec::new());
        for (&(pause, ranks, seconds), slack) in jobs.iter().zip(slack) {
            lab.run_until(lab.now.0 / 1000 + pause);
            let job = job(ranks, seconds, Some(seconds + slack));
            lab.submit("u", if ranks <= 2 { pinned(ranks, job) } else { job });
            let first = lab.cluster.list(&JobQuery::default()).0.into_iter().find(|it| it.queue_position == Some(1));
            promises.extend(first.map(|job| (job.id.parse().unwrap(), job.expected_start_ms.unwrap())));
        }
        lab.run_until(END);
        for (id, expected_ms) in promises {
            prop_assert!(lab.start_of(id).unwrap() * 1000 <= expected_ms);
        }
    }

    #[test]
    fn under_any_rules_and_a_crash_every_job_and_member_runs_once_and_in_its_turn(
        jobs in mix(),
        choices in vec((0..3usize, -1..=1i32, 0..6u32, any::<bool>()), 20),
        is_fair: bool,
        max_cores in proptest::option::of(4..12u64),
        crash_at in 0..80u64,
    ) {
        let order = if is_fair { Order::FairShare } else { Order::Arrival };
        let general = UserRules { max_cores, ..Default::default() };
        let mut lab = Lab::new(NODES, Rules { order, general, ..Default::default() });
        lab.crash_at = Some(crash_at);
        let mut accepted: Vec<(JobId, Vec<JobId>, Option<JobId>)> = Vec::new();
        for (&(pause, ranks, seconds), (user, priority, kind, has_timeout)) in jobs.iter().zip(choices) {
            lab.run_until(lab.now.0 / 1000 + pause);
            let after = accepted.last().map(|(id, ..)| *id).filter(|_| kind < 2);
            let array = (kind % 3 == 0).then(|| mpictl_common::array::parse("1-5%2").unwrap());
            let job = queueing(job(ranks, seconds, has_timeout.then_some(seconds + 5)), |it| {
                it.after.extend(after.map(|job| pb::Predecessor { job: job.to_string(), may_fail: false }));
                (it.priority, it.array) = (priority, array.clone());
            });
            match lab.try_submit(["a", "b", "c"][user], job) {
                Ok(id) if array.is_some() => accepted.push((id, (1..=5).map(|it| id.member(it)).collect(), after)),
                Ok(id) => accepted.push((id, vec![id], after)),
                Err(refusal) => prop_assert_eq!(refusal, Refusal::Cores(ranks.into(), max_cores.unwrap())),
            }
        }
        lab.run_until(END);
        prop_assert_eq!(lab.cluster.job_count(), 0);
        for (id, parts, after) in accepted {
            let status = &lab.ended[&id];
            prop_assert_eq!(status.state(), JobState::Finished, "{:?}", status);
            prop_assert!(status.array.as_ref().is_none_or(|array| array.finished == 5));
            let earliest_ms = after.map_or(0, |job| lab.ended[&job].ended_at_ms());
            let starts: Vec<_> = parts.iter().map(|part| lab.start_of(*part).unwrap() * 1000).collect();
            for start in &starts {
                let is_live = |(part, since): &(&JobId, &u64)| (**since..lab.ended[*part].ended_at_ms()).contains(start);
                prop_assert!(*start >= earliest_ms && parts.iter().zip(&starts).filter(is_live).count() <= 2);
            }
        }
    }
}

use std::collections::BTreeSet;

use mpictl_proto::v1 as pb;
use serde_json::json;

use super::super::config::tests::config;
use super::*;

fn scheduler(ranks: u32, layout: pb::Layout) -> Scheduler {
    let spec = pb::JobSpec {
        apps: vec![pb::App { argv: vec!["a".into()], ranks, ..Default::default() }],
        timing: Some(pb::Timing { start_timeout_ms: 1, ..Default::default() }),
        layout: Some(layout),
        ..Default::default()
    };
    let plan = Plan::new(&spec.try_into().unwrap(), &config(&[]).unwrap());
    let mut scheduler = Scheduler::new(plan);
    scheduler.want(waiting(&[]));
    scheduler
}

fn waiting(joined: &[NodeName]) -> Wanted {
    let nodes = joined.iter().map(|node| (node.clone(), true)).collect();
    Wanted { nodes, unplaced: Some("needs more".into()), ..Wanted::default() }
}

/// A machine's rack is the first letter of its name.
fn offer(host: &str, cpus: u32) -> Offer {
    let scalar = |name, value| json!({ "name": name, "scalar": { "value": value } });
    let offer = json!({
        "id": { "value": host },
        "agent_id": { "value": host },
        "hostname": host,
        "resources": [scalar("cpus", cpus), scalar("mem", 4096)],
        "attributes": [{ "name": "rack", "type": "TEXT", "text": { "value": host[..1] } }],
    });
    Offer::parse(&offer).unwrap()
}

fn update(task: &str, state: &str, reason: &str) -> Event {
    let (task, state, reason) = (task.into(), state.into(), reason.into());
    Event::Update(Status { task, state, reason, ..Status::default() })
}

/// The launches and kills that follow, in short.
fn step(scheduler: &mut Scheduler, event: Event) -> String {
    scheduler.hear(event);
    let show = |call: Call| match call {
        Call::Launch { tasks, .. } => {
            tasks.iter().map(|task| format!("{}x{}", task.node, task.ranks)).collect()
        }
        Call::Kill(id) => vec![format!("kill {}", id.task)],
        Call::Reconcile(ids) => ids.iter().map(|id| format!("ask {}", id.task)).collect(),
        _ => Vec::new(),
    };
    scheduler.effects().calls.into_iter().flat_map(show).collect::<Vec<_>>().join(", ")
}

fn offered(scheduler: &mut Scheduler, offers: &[(&str, u32)]) -> String {
    step(scheduler, Event::Offers(offers.iter().map(|(host, cpus)| offer(host, *cpus)).collect()))
}

#[test]
fn tasks_are_as_few_as_the_layout_allows_and_no_larger_than_their_ranks() {
    let offers = [("a1", 2), ("a2", 4), ("b1", 3)];
    let cut = |ranks, ranks_per_node, nodes| {
        let layout = pb::Layout { ranks_per_node, nodes, ..Default::default() };
        offered(&mut scheduler(ranks, layout), &offers)
    };
    assert_eq!(cut(5, None, None), "a2-1x4, b1-2x1");
    assert_eq!(cut(5, Some(2), None), "a1-3x1, a2-1x2, b1-2x2");
    assert_eq!(cut(4, None, Some(4)), "a1-3x1, a2-1x1, a2-4x1, b1-2x1");
}

#[test]
fn a_pack_starts_only_where_it_can_finish_and_moves_if_it_cannot() {
    let mut pack = scheduler(4, pb::Layout { pack: Some("rack".into()), ..Default::default() });
    assert_eq!(offered(&mut pack, &[("a1", 3), ("b1", 2)]), "");
    assert_eq!(offered(&mut pack, &[("b2", 2)]), "b2-1x2");
    assert_eq!(offered(&mut pack, &[("a1", 3)]), "");
    assert_eq!(offered(&mut pack, &[("a1", 4)]), "kill b2-1, a1-2x4");
}

#[test]
fn a_spread_first_sees_every_machine_once() {
    let mut spread = scheduler(4, pb::Layout { spread: Some("rack".into()), ..Default::default() });
    assert_eq!(offered(&mut spread, &[("a1", 4)]), "");
    assert_eq!(offered(&mut spread, &[("b1", 4)]), "");
    assert_eq!(offered(&mut spread, &[("a1", 4)]), "a1-1x2");
    assert_eq!(offered(&mut spread, &[("a1", 2), ("b1", 4)]), "b1-2x2");
}

#[test]
fn a_task_that_the_master_never_mentions_is_asked_after_and_replaced() {
    let mut one = scheduler(1, pb::Layout::default());
    assert_eq!(offered(&mut one, &[("a", 1)]), "a-1x1");
    assert_eq!(step(&mut one, Event::Heartbeat), "");
    assert_eq!(step(&mut one, Event::Heartbeat), "ask a-1");
    step(&mut one, update("a-1", "TASK_UNKNOWN", "REASON_RECONCILIATION"));
    assert_eq!(offered(&mut one, &[("a", 1)]), "a-2x1");
    assert_eq!(step(&mut one, update("a-1", "TASK_RUNNING", "")), "kill a-1");
}

#[test]
fn a_machine_that_keeps_losing_tasks_is_given_up() {
    let mut one = scheduler(1, pb::Layout::default());
    for number in 1..=MAX_LOSSES {
        assert_eq!(offered(&mut one, &[("a", 1)]), format!("a-{number}x1"));
        step(&mut one, update(&format!("a-{number}"), "TASK_DROPPED", "REASON_INVALID_OFFERS"));
    }
    assert_eq!(offered(&mut one, &[("a", 1)]), "");
    assert!(one.shortfall(&[]).contains("1 Mesos agent kept losing tasks (Mesos reports TASK_DR"));
}

#[test]
fn a_spawn_gets_what_it_lacks_once_and_a_new_attempt_gives_that_back() {
    let mut job = scheduler(1, pb::Layout { distinct_hosts: true, ..Default::default() });
    offered(&mut job, &[("a", 8)]);
    let joined = waiting(&["a-1".parse().unwrap()]);
    job.want(Wanted { ranks: 3, unplaced: None, ..joined.clone() });
    assert_eq!(offered(&mut job, &[("a", 7)]), "a-2x3");
    assert_eq!(offered(&mut job, &[("a", 4)]), "");
    job.want(joined);
    assert_eq!(step(&mut job, Event::Other), "kill a-2");
}

/// Machines make offers in any order, while agents join and tasks are lost.
#[test]
fn whatever_is_offered_the_job_ends_up_with_just_what_it_needs() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (ranks, shape, number) = (random.u32(1..=4), random.u8(..3), random.u32(1..=3));
        let layout = pb::Layout {
            ranks_per_node: (shape == 1).then_some(number),
            nodes: (shape == 2).then_some(number),
            distinct_hosts: random.bool(),
            spread: random.bool().then(|| "rack".to_owned()),
            pack: (random.u8(..3) == 0).then(|| "rack".to_owned()),
            constraints: vec!["host!=a0".into()],
            ..Default::default()
        };
        let mut scheduler = scheduler(ranks, layout.clone());
        let (mut live, mut joined) = (BTreeMap::<NodeName, TaskLaunch>::new(), Vec::new());
        let (mut suppressed, mut losses) = (false, 0);
        for _ in 0..80 {
            let mut unanswered = BTreeSet::new();
            match (random.u8(..6), random.choice(live.keys().cloned().collect::<Vec<_>>())) {
                (0, Some(node)) if losses + 1 < MAX_LOSSES => {
                    losses += 1;
                    live.remove(&node);
                    scheduler.hear(update(node.as_str(), "TASK_GONE", ""));
                }
                (1, Some(node)) => {
                    joined.push(node);
                    scheduler.want(waiting(&joined));
                }
                _ if suppressed => {}
                _ => {
                    let hosts = (0..10).map(|it| format!("{}{it}", if it < 5 { 'a' } else { 'b' }));
                    unanswered.extend(hosts.filter(|_| random.u8(..3) == 0));
                    let offers = unanswered.iter().map(|host| offer(host, 4)).collect();
                    scheduler.hear(Event::Offers(offers));
                }
            }
            for call in scheduler.effects().calls {
                match call {
                    Call::Launch { offer, tasks, .. } => {
                        assert!(unanswered.remove(&offer), "seed {seed}");
                        assert!(tasks.iter().map(|task| task.amounts.cpus()).sum::<u64>() <= 4);
                        live.extend(tasks.into_iter().map(|task| (task.node.clone(), task)));
                    }
                    Call::Decline { offers, .. } => {
                        assert!(offers.iter().all(|it| unanswered.remove(it)), "seed {seed}");
                    }
                    Call::Kill(id) => drop(live.remove(&id.task.parse().unwrap())),
                    Call::Suppress => suppressed = true,
                    Call::Revive => suppressed = false,
                    Call::Acknowledge { .. } | Call::Reconcile(_) => {}
                }
            }
            let room: u32 = live.values().map(|task| task.ranks).sum();
            assert!(unanswered.is_empty() && room <= ranks, "seed {seed}");
            assert_eq!(suppressed, room == ranks, "seed {seed}");
        }

        let hosts: BTreeSet<&str> = live.values().map(|task| task.machine.host.as_str()).collect();
        let [a, b] = ['a', 'b'].map(|rack| {
            let there = live.values().filter(|task| task.machine.host.starts_with(rack));
            there.map(|task| if shape == 0 { task.ranks } else { 1 }).sum::<u32>()
        });
        assert!(!hosts.contains("a0") && (suppressed || losses > 0), "seed {seed}");
        assert!(!layout.distinct_hosts || hosts.len() == live.len(), "seed {seed}");
        assert!(layout.pack.is_none() || a.min(b) == 0, "seed {seed}");
        let even = a.min(b) == 0 || a.abs_diff(b) <= 1;
        assert!(layout.spread.is_none() || !suppressed || even, "seed {seed}");
    }
}

//! The scheduler alone, on nodes that no job runs on.

use std::iter::empty;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cluster::Hello;
use crate::cluster::attempt::{PendingSpawn, RequestId};
use crate::cluster::tests::spec;

/// Linked nodes n1, n2 and so on.
fn nodes(facts: impl IntoIterator<Item = pb::NodeFacts>) -> Nodes {
    let mut nodes = Nodes::default();
    for (number, facts) in (1..).zip(facts) {
        let hello = Hello::try_from(pb::Hello { facts: Some(facts), ..Default::default() });
        nodes.link_up(&format!("n{number}").parse().unwrap(), &hello.unwrap(), Time(0));
    }
    nodes
}

fn schedule(nodes: &Nodes, specs: &[Spec]) -> Vec<(JobId, Decision)> {
    let owner = &"user".parse().unwrap();
    let job = |(id, spec)| WaitingJob {
        id: JobId::from_bits(id),
        spec,
        owner,
        avoided: &[],
        shape: Shape::of(spec, owner, &[]),
        length: None,
        is_delayed: false,
        is_gathering: false,
        grows_from: None,
    };
    let (users, rules) = Default::default();
    let snapshot = Snapshot::new(nodes, &users, &rules, Policy::STANDING, Time(0));
    snapshot.schedule(Purpose::Start, empty(), (0..).zip(specs).map(job), empty(), empty())
}

#[test]
fn a_job_goes_only_to_agents_with_the_capabilities_that_it_needs() {
    let stating = |capabilities| pb::NodeFacts { cores: 1, capabilities, ..Default::default() };
    let nodes = nodes([Some(Default::default()), None, Some(capability::own())].map(stating));
    let placed = |spec: Spec| match schedule(&nodes, &[spec]).remove(0).1 {
        Decision::Start(it) => it.shares.iter().map(|(node, _)| node.as_str()).collect(),
        Decision::Wait(Obstacle::BusyNodes(shortfall)) => shortfall,
        _ => unreachable!(),
    };
    let logging = |spec: &mut pb::JobSpec| spec.log_dir = "/logs".into();
    assert_eq!(placed(spec(2, |_| ())), "n1n2");
    assert_eq!(placed(spec(2, logging)), "n2n3");
    assert_eq!(
        placed(spec(3, logging)),
        "needs 3 cores, with 2 free; 1 node left out: its agent lacks log-dir and must be upgraded"
    );
}

#[test]
fn ranks_with_gpus_are_spawned_only_on_agents_that_deal_them() {
    let stating =
        |capabilities| pb::NodeFacts { cores: 4, gpus: 1, capabilities, ..Default::default() };
    let nodes = nodes([None, Some(capability::own())].map(stating));
    let placed = |gpus, ranks| {
        let spec =
            &spec(1, |spec| spec.limits = Some(pb::RankLimits { gpus, ..Default::default() }));
        let spawn =
            pb::Spawn { apps: vec![pb::App { ranks, ..Default::default() }], ..Default::default() };
        let request = RequestId { share: 0, number: 1 };
        let job = SpawningJob {
            id: JobId::from_bits(1),
            spec,
            owner: &"user".parse().unwrap(),
            pending: &[PendingSpawn { request, spawn, give_up_at: Time(0) }],
            lost_nodes: Vec::new(),
            worlds: 1,
            ranks: 1,
            is_ending: false,
            awaits_nodes: false,
        };
        let (users, rules) = Default::default();
        match Snapshot::new(&nodes, &users, &rules, Policy::STANDING, Time(0))
            .place_spawns(&job)
            .remove(0)
        {
            Decision::Spawn(_, runs) => format!("{} books {}", runs[0].node, runs[0].booking.gpus),
            Decision::RefuseSpawn(_, cause) => cause,
            _ => unreachable!(),
        }
    };
    assert_eq!([placed(0, 1), placed(1, 1)], ["n1 books 0", "n2 books 1"]);
    assert_eq!(placed(1, 2), "it needs 2 GPUs, with 1 in the cluster");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn one_pass_starts_jobs_in_order_and_books_no_core_twice(
        cores in vec(0..6u32, 1..5),
        sizes in vec(1..8u32, 0..8),
    ) {
        let nodes = nodes(cores.iter().map(|&cores| pb::NodeFacts { cores, ..Default::default() }));
        let specs: Vec<_> = sizes.iter().map(|&ranks| spec(ranks, |_| ())).collect();
        let decisions = schedule(&nodes, &specs);
        let (mut booked, mut left) = (HashMap::<_, u64>::new(), cores.iter().sum::<u32>());
        let mut is_blocked = false;
        for (index, (id, decision)) in decisions.iter().enumerate() {
            prop_assert_eq!(*id, JobId::from_bits(index as u64));
            let Decision::Start(placement) = decision else {
                prop_assert!(sizes[index] > left);
                is_blocked = true;
                continue;
            };
            prop_assert!(!is_blocked, "a job has passed one whose start is not known");
            left -= sizes[index];
            for (node, booking) in &placement.shares {
                *booked.entry(node).or_default() += booking.cores;
                prop_assert!(booked[node] <= nodes.get(node).unwrap().capacity().cores);
            }
        }
        prop_assert!(is_blocked || decisions.len() == sizes.len());
    }
}

//! Tests the choice of CPUs on recorded topologies, and the allocation of GPUs.

use std::fs;

use mpictl_common::ids::JobId;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const TWO_SOCKETS: &str = include_str!("topologies/two-sockets.txt");
const FOUR_SOCKETS: &str = include_str!("topologies/four-sockets.txt");

/// Lays a recording out as sysfs and reads it back. `number` renames a CPU, or hides it.
fn machine(recording: &str, number: impl Fn(u32) -> Option<u32>) -> Vec<Cpu> {
    let sysfs = tempfile::tempdir().unwrap();
    let mut ids = Vec::new();
    for line in recording.lines().skip(1) {
        let [id, socket, core, numa] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let Some(id) = number(id.parse().unwrap()) else { continue };
        let dir = sysfs.path().join(format!("cpu{id}"));
        [format!("node{numa}"), "topology".into()]
            .iter()
            .for_each(|sub| fs::create_dir_all(dir.join(sub)).unwrap());
        fs::write(dir.join("topology/physical_package_id"), format!("{socket}\n")).unwrap();
        fs::write(dir.join("topology/core_id"), format!("{core}\n")).unwrap();
        ids.push(id);
    }
    topology::read(sysfs.path(), ids.into_iter()).unwrap()
}

fn share(number: u64) -> AttemptId {
    AttemptId { job: JobId::from_bits(number), attempt: 1 }
}

fn request(limits: pb::RankLimits, ranks: usize) -> DeviceRequest<'static> {
    DeviceRequest { limits, ranks: (0..ranks as u32).collect(), ..Default::default() }
}

fn bind(
    devices: &Devices,
    cpus: &[Cpu],
    job: u64,
    binding: Binding,
    ranks: usize,
    each: u32,
) -> Vec<Vec<u32>> {
    let limits = pb::RankLimits { binding: binding.into(), cpus: Some(each), ..Default::default() };
    devices
        .allocate_from(cpus, share(job), &request(limits, ranks))
        .unwrap()
        .1
        .into_iter()
        .map(|rank| rank.cpus)
        .collect()
}

fn alone(cpus: &[Cpu], binding: Binding, ranks: usize, each: u32) -> Vec<Vec<u32>> {
    bind(&Devices::default(), cpus, 1, binding, ranks, each)
}

fn with_gpus(names: &[&str]) -> Devices {
    let mut gpus = Gpus::default();
    gpus.names = names.iter().map(|name| name.to_string()).collect();
    Devices::new(gpus, false)
}

#[test]
fn ranks_take_whole_cores_before_second_threads() {
    let cpus = machine(TWO_SOCKETS, Some);
    assert_eq!(alone(&cpus, Binding::Core, 8, 1), [[0], [2], [4], [6], [8], [10], [12], [14]]);
    assert_eq!(alone(&cpus, Binding::Core, 2, 2), [[0, 2], [4, 6]]);
    assert_eq!(alone(&cpus, Binding::Core, 8, 2)[..2], [[0, 1], [2, 3]]);
    // Most firmware numbers every core's first thread before any second one.
    let cpus = machine(TWO_SOCKETS, |id| Some(id / 2 + id % 2 * 8));
    assert_eq!(alone(&cpus, Binding::Core, 3, 1), [[0], [1], [2]]);
    assert_eq!(alone(&cpus, Binding::Core, 8, 2)[..2], [[0, 8], [1, 9]]);
}

#[test]
fn ranks_go_evenly_and_in_blocks_to_sockets_and_numa_nodes() {
    let cpus = machine(TWO_SOCKETS, Some);
    let [first, second] = [0..8, 8..16].map(Vec::from_iter);
    assert_eq!(alone(&cpus, Binding::Socket, 4, 1), [first.clone(), first, second.clone(), second]);
    assert_eq!(alone(&cpus, Binding::Numa, 4, 2), [0..4, 4..8, 8..12, 12..16].map(Vec::from_iter));
    assert_eq!(
        alone(&machine(FOUR_SOCKETS, Some), Binding::Socket, 3, 1),
        [[0, 1], [2, 3], [4, 5]]
    );
}

#[test]
fn only_allowed_cpus_are_used_and_extra_ranks_share_them() {
    let cpus = machine(TWO_SOCKETS, |id| [6, 7, 9].contains(&id).then_some(id));
    assert_eq!(alone(&cpus, Binding::Socket, 2, 1), [vec![6, 7], vec![9]]);
    assert_eq!(alone(&cpus, Binding::Core, 5, 1), [[6], [7], [9], [6], [9]]);
}

#[test]
fn a_job_avoids_the_cpus_of_others_until_they_are_given_back() {
    let (devices, cpus) = (Devices::default(), machine(TWO_SOCKETS, Some));
    assert_eq!(bind(&devices, &cpus, 1, Binding::Socket, 1, 1), [Vec::from_iter(0..8)]);
    assert_eq!(bind(&devices, &cpus, 2, Binding::Core, 2, 1), [[8], [10]]);
    assert_eq!(bind(&devices, &cpus, 3, Binding::Socket, 1, 1), [[9, 11, 12, 13, 14, 15]]);
    devices.free(share(1));
    assert_eq!(bind(&devices, &cpus, 4, Binding::Core, 1, 1), [[0]]);
}

#[test]
fn no_gpu_is_dealt_twice() {
    let devices = with_gpus(&["4", "5", "GPU-ab"]);
    let allocate = |job, gpus, ranks| {
        let request = request(pb::RankLimits { gpus, ..Default::default() }, ranks);
        let allocated = devices.allocate_from(&[], share(job), &request)?.1;
        Ok::<Vec<String>, DeviceError>(allocated.into_iter().filter_map(|rank| rank.gpus).collect())
    };
    assert_eq!(allocate(1, 1, 1).unwrap(), ["4"]);
    assert_eq!(allocate(2, 2, 1).unwrap(), ["5,GPU-ab"]);
    assert_eq!(allocate(3, 0, 1).unwrap(), [""]);
    assert_eq!(allocate(4, 1, 1).unwrap_err().to_string(), "it needs 1 GPU, with 0 free");
    devices.free(share(2));
    assert_eq!(allocate(5, 1, 2).unwrap(), ["5", "GPU-ab"]);
}

#[test]
fn spawned_ranks_take_the_cpus_that_their_parents_leave_under_each_rule() {
    let cpus = machine(TWO_SOCKETS, Some);
    let core = pb::CpuUnit::Core.into();
    let map =
        pb::UnitMap { map_by: core, bind_to: core, element: core, width: 1, ..Default::default() };
    let rule = Rule::Units(pb::UnitMap { overload: pb::Overload::Refuse.into(), ..map });
    let rotation = Some(pb::Rotation { unit: core, each: 1, ..Default::default() });
    for (limits, rule) in [
        (pb::RankLimits { binding: Binding::Core.into(), ..Default::default() }, None),
        (pb::RankLimits { rotation, ..Default::default() }, None),
        (pb::RankLimits::default(), Some(&rule)),
    ] {
        let devices = Devices::default();
        let first_cpus = |world, ranks| {
            let request = DeviceRequest { world, rule, ..request(limits, ranks) };
            let allocated = devices.allocate_from(&cpus, share(1), &request).unwrap().1;
            allocated.iter().filter_map(|rank| rank.cpus.first().copied()).collect::<Vec<_>>()
        };
        assert_eq!(
            [first_cpus(0, 2), first_cpus(1, 1), first_cpus(2, 1)],
            [vec![0, 2], vec![4], vec![6]]
        );
        devices.claims().remove(&(share(1), 1));
        assert_eq!(first_cpus(3, 2), [4, 8]);
        // More ranks than cores share them, or are not bound if the mapping forbids that.
        assert_eq!(first_cpus(4, 9).len(), if rule.is_some() { 0 } else { 9 });
    }
}

#[test]
fn a_spawned_world_keeps_its_gpus_through_repeats_and_restarts_until_its_ranks_end() {
    let limits = Some(pb::RankLimits { gpus: 1, ..Default::default() });
    let assign = pb::Assign {
        spec: Some(pb::JobSpec { limits, ..Default::default() }),
        plan: Some(plan::from_runs(0, [(0, 1)])),
        ..Default::default()
    };
    let (id, first) = (share(1), with_gpus(&["a", "b", "c"]));
    let (claim, _) = first.allocate(id, &"n1".parse().unwrap(), &assign).unwrap();
    let deal = |devices: &Devices, world, ranks| {
        let plan = Some(plan::from_runs(world, [(0, ranks)]));
        let dealt = devices.deal(id, &pb::SpawnedWorld { plan, ..Default::default() })?;
        Some(dealt.ranks.iter().map(|rank| rank.gpus()).collect::<String>() + &dealt.failure)
    };
    assert_eq!(deal(&first, 1, 2).unwrap(), "bc");

    let devices = with_gpus(&["a", "b", "c"]);
    devices.restore(id, claim, first.spawn_record(id));
    assert_eq!(deal(&devices, 1, 2).unwrap(), "bc");
    let ended = |rank| {
        let process = Some(pb::Process { world: 1, rank });
        let state = pb::RankState::Finished.into();
        let ranks = vec![pb::RankStatus { process, state, ..Default::default() }];
        devices.free_ended(id, &pb::Report { ranks, ..Default::default() })
    };
    assert!(!ended(1));
    assert_eq!(deal(&devices, 2, 1).unwrap(), "it needs 1 GPU, with 0 free");
    assert!(ended(0));
    assert_eq!(deal(&devices, 1, 2), None);
    assert_eq!(deal(&devices, 3, 1).unwrap(), "b");

    // This report was on its way when world 3 was dealt, so it ends only the worlds before that.
    let state = pb::ShareState::Finished.into();
    devices.free_ended(id, &pb::Report { state, spawned_worlds: 2, ..Default::default() });
    assert_eq!(deal(&devices, 4, 2).unwrap(), "ac");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn jobs_that_fit_never_get_a_cpu_that_another_has_claimed(
        allowed in 1..=u16::MAX,
        jobs in proptest::collection::vec((1..4i32, 1..5usize, 1..4u32), 1..6),
    ) {
        let cpus = machine(TWO_SOCKETS, |id| (allowed >> id & 1 == 1).then_some(id));
        let (devices, mut free) = (Devices::default(), cpus.len());
        for (job, (binding, ranks, each)) in (0..).zip(jobs) {
            let Some(left) = free.checked_sub(ranks * each as usize) else { continue };
            free = left;
            let taken: Vec<u32> = devices.claims().values().flat_map(|claim| claim.cpus.clone()).collect();
            let masks = bind(&devices, &cpus, job, binding.try_into().unwrap(), ranks, each);
            prop_assert_eq!(masks.len(), ranks);
            for mask in masks {
                prop_assert!(mask.len() >= each as usize);
                prop_assert!(mask.iter().all(|cpu| allowed >> cpu & 1 == 1 && !taken.contains(cpu)));
            }
        }
    }
}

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
    bind(&Devices::new(0, ""), cpus, 1, binding, ranks, each)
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
    let (devices, cpus) = (Devices::new(0, ""), machine(TWO_SOCKETS, Some));
    assert_eq!(bind(&devices, &cpus, 1, Binding::Socket, 1, 1), [Vec::from_iter(0..8)]);
    assert_eq!(bind(&devices, &cpus, 2, Binding::Core, 2, 1), [[8], [10]]);
    assert_eq!(bind(&devices, &cpus, 3, Binding::Socket, 1, 1), [[9, 11, 12, 13, 14, 15]]);
    devices.free(share(1));
    assert_eq!(bind(&devices, &cpus, 4, Binding::Core, 1, 1), [[0]]);
}

#[test]
fn no_gpu_is_dealt_twice() {
    let devices = Devices::new(3, "4, 5,GPU-ab,7");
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

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn jobs_that_fit_never_get_a_cpu_that_another_has_claimed(
        allowed in 1..=u16::MAX,
        jobs in proptest::collection::vec((1..4i32, 1..5usize, 1..4u32), 1..6),
    ) {
        let cpus = machine(TWO_SOCKETS, |id| (allowed >> id & 1 == 1).then_some(id));
        let (devices, mut free) = (Devices::new(0, ""), cpus.len());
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

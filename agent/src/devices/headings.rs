//! Words each rank's binding for `--report-bindings` and `--display-map`, as Open MPI 4.1 does.

use mpictl_proto::v1::{CpuMap, CpuUnit, RankDevices};

use mpictl_common::topology::{Cpu, units};

/// A longer description is cut short, so that its line can be written to a new stream at once.
const MAX_DESCRIPTION_BYTES: usize = 3500;

/// Gives each of `ranks` the lines that the job has asked for.
pub fn add(devices: &mut [RankDevices], map: &CpuMap, node: &str, ranks: &[u32], cpus: &[Cpu]) {
    if !map.report_bindings && !map.display_map {
        return;
    }
    let sockets: Vec<_> =
        units(cpus, CpuUnit::Socket).iter().map(|socket| units(socket, CpuUnit::Core)).collect();
    for (own, rank) in devices.iter_mut().zip(ranks) {
        let is_bound = !own.cpus.is_empty() && own.cpus.len() < cpus.len();
        let bound = is_bound.then(|| describe(&sockets, &own.cpus));
        if map.report_bindings {
            let state = bound.as_ref().map_or_else(
                || "is not bound (or bound to all available processors)".to_owned(),
                |bound| format!("bound to {bound}"),
            );
            own.stderr_heading =
                format!("[{node}:{}] MCW rank {rank} {state}\n", std::process::id());
        }
        if map.display_map {
            own.stdout_heading = format!(
                "Data for node: {node}\tNum procs: {}\tProcess rank: {rank} Bound: {}\n",
                ranks.len(),
                bound.as_deref().unwrap_or("N/A")
            );
        }
    }
}

/// Describes a mask, as in "socket 0[core 1[hwt 0-1]]: [../BB][../..]". Each socket is a list of cores.
fn describe(sockets: &[Vec<Vec<Cpu>>], mask: &[u32]) -> String {
    let is_set = |cpu: &Cpu| mask.binary_search(&cpu.id).is_ok();
    let (mut parts, mut picture, mut core) = (Vec::new(), String::new(), 0);
    for (socket, cores) in sockets.iter().enumerate() {
        for threads in cores {
            let set: Vec<usize> = (0..threads.len()).filter(|it| is_set(&threads[*it])).collect();
            let listed = match set[..] {
                [first, .., last] if last - first < set.len() => format!("{first}-{last}"),
                _ => set.iter().map(usize::to_string).collect::<Vec<_>>().join(","),
            };
            if !set.is_empty() {
                parts.push(format!("socket {socket}[core {core}[hwt {listed}]]"));
            }
            core += 1;
        }
        let draw = |threads: &Vec<Cpu>| -> String {
            threads.iter().map(|cpu| if is_set(cpu) { 'B' } else { '.' }).collect()
        };
        picture += &format!("[{}]", cores.iter().map(draw).collect::<Vec<_>>().join("/"));
    }
    let mut text = format!("{}: {picture}", parts.join(", "));
    text.truncate(MAX_DESCRIPTION_BYTES);
    text
}

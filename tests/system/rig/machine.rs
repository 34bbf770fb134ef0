//! Shows commands the CPUs of a recorded machine with several sockets. mpictl reads them from a
//! stand-in for sysfs, and the other launchers from hwloc. A process that is bound keeps its real
//! mask, and the mask that it was given is written to a file.

use std::fs;
use std::path::PathBuf;

use super::{Invocation, Sandbox, programs};

/// A recorded machine. Each core has its own L1 and L2 cache, and each NUMA node an L3 cache.
#[derive(Debug, Clone, Copy)]
pub enum Machine {
    /// Two sockets, each of two NUMA nodes of two cores of two threads.
    TwoSockets,
    /// The same, with every core's first thread numbered before any second one, as most firmware does.
    TwoSocketsInterleaved,
    /// Four sockets, each of one core of two threads.
    FourSockets,
}

/// A machine that has been laid out in a sandbox.
pub struct FakeCpus {
    dir: PathBuf,
    /// The machine as hwloc describes it.
    synthetic: String,
    count: usize,
}

impl FakeCpus {
    pub fn new(sandbox: &Sandbox, machine: Machine) -> Self {
        let (recording, levels) = match machine {
            Machine::TwoSockets | Machine::TwoSocketsInterleaved => (
                include_str!("../../../agent/src/devices/topologies/two-sockets.txt"),
                "pack:2 numa:2 l3:1 l2:2 l1:1 core:1",
            ),
            Machine::FourSockets => (
                include_str!("../../../agent/src/devices/topologies/four-sockets.txt"),
                "pack:4 numa:1 l3:1 l2:1 l1:1 core:1",
            ),
        };
        let parse = |line: &str| {
            let numbers: Vec<u32> = line.split(' ').map(|word| word.parse().unwrap()).collect();
            let [id, socket, core, numa] = numbers[..] else { panic!("{line}") };
            let is_interleaved = matches!(machine, Machine::TwoSocketsInterleaved);
            [if is_interleaved { id / 2 + id % 2 * 8 } else { id }, socket, core, numa]
        };
        let cpus: Vec<_> = recording.lines().skip(1).map(parse).collect();
        let ids = |holds: &dyn Fn(&[u32; 4]) -> bool| {
            let held = cpus.iter().filter(|cpu| holds(cpu)).map(|cpu| cpu[0].to_string());
            held.collect::<Vec<_>>().join(",")
        };
        let dir = sandbox.root().join(format!("cpus-{machine:?}"));
        for &[id, socket, core, numa] in &cpus {
            let write = |file: &str, text: String| {
                let path = dir.join(format!("cpu{id}/{file}"));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text + "\n").unwrap();
            };
            write(&format!("node{numa}/cpulist"), ids(&|cpu| cpu[3] == numa));
            write("topology/physical_package_id", socket.to_string());
            write("topology/core_id", core.to_string());
            for level in 1..=3 {
                let shares = |cpu: &[u32; 4]| cpu[3] == numa && (level == 3 || cpu[2] == core);
                let cache = format!("cache/index{}", level - 1);
                write(&format!("{cache}/level"), level.to_string());
                write(&format!("{cache}/type"), "Unified".into());
                write(&format!("{cache}/shared_cpu_list"), ids(&shares));
            }
        }
        let synthetic = format!("{levels} pu:2(indexes={})", ids(&|_| true));
        Self { dir, synthetic, count: cpus.len() }
    }

    /// Makes a command, and all that it starts, see this machine.
    pub fn show_to<'a>(&self, command: Invocation<'a>) -> Invocation<'a> {
        let command = command.env("LD_PRELOAD", programs::fake_cpus()).env("FAKE_CPUS", &self.dir);
        command.env("HWLOC_SYNTHETIC", &self.synthetic).env("HWLOC_THISSYSTEM", "1")
    }

    /// Returns shell commands that set `cpus` to the shell's own mask, such as `0,1`, or to `all`.
    pub fn read_mask(&self) -> String {
        let all: Vec<_> = (0..self.count).map(|id| id.to_string()).collect();
        let (dir, all) = (self.dir.display(), all.join(","));
        format!(
            "cpus={all}; [ ! -e {dir}/mask.$$ ] || read -r cpus < {dir}/mask.$$; \
             [ $cpus != {all} ] || cpus=all"
        )
    }

    /// Forgets the masks of processes that have ended, since their ids may come again.
    pub fn forget_masks(&self) {
        for entry in fs::read_dir(&self.dir).unwrap().flatten() {
            if entry.file_name().to_string_lossy().starts_with("mask.") {
                fs::remove_file(entry.path()).unwrap();
            }
        }
    }
}

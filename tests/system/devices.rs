//! `--bind-to`, checked against the kernel's own CPU masks, and how GPUs are shared out among ranks.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::rig::{Cluster, GATE, Library, Sandbox, skip};

/// A shell command that prints the CPUs on which it may run.
const MASK: &str = "sed -n 's/^Cpus_allowed_list:\\t//p' /proc/self/status";

/// Returns two CPUs that this test may use, or skips the test.
fn two_cpus() -> Option<[usize; 2]> {
    let mask = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let mut cpus = (0..CpuSet::count()).filter(|cpu| mask.is_set(*cpu).unwrap());
    let pair = cpus.next().zip(cpus.next()).map(<[usize; 2]>::from);
    pair.or_else(|| {
        skip("it needs two CPUs");
        None
    })
}

#[test]
fn bound_jobs_keep_to_the_agents_cpus_and_off_each_others() {
    let Some([first, second]) = two_cpus() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt(
        "n1",
        agent.under(&["taskset", "-c", &format!("{first},{second}")]).start_resident(),
    );

    let mut holder =
        cluster.admin().mpictl("run --bind-to core").sh(&format!("{MASK}; {GATE}")).start();
    holder.wait_for_output("\n", 1);
    for unit in ["core", "socket", "numa"] {
        let mask = cluster.admin().mpictl("run --bind-to").arg(unit).sh(MASK).succeed();
        assert_eq!(mask.trim(), second.to_string(), "{unit}");
    }
    sandbox.write("go", "");
    assert_eq!(holder.finish().sorted_lines(), [first.to_string()]);
    let mut both = [first, second].map(|cpu| cpu.to_string());
    both.sort();
    assert_eq!(
        cluster.admin().mpictl("run -n 2 --bind-to core").sh(MASK).finish().sorted_lines(),
        both
    );
}

#[test]
fn a_spawned_rank_is_bound_to_the_cpu_that_its_parent_leaves() {
    let Some([first, second]) = two_cpus() else { return };
    for library in [Library::Mpich5, Library::SystemOpenMpi, Library::OpenMpi5] {
        let Some(program) = library.program("dynamic") else { return };
        let sandbox = Sandbox::new();
        let script =
            format!("#!/bin/sh\n{MASK} >mask.$MPICTL_WORLD; exec '{}' \"$@\"", program.display());
        sandbox.write("script", script);
        sandbox.command("install script rank").succeed();
        let run = sandbox.client().run("--bind-to core ./rank program=./rank spawn=1");
        let lines =
            run.under(&["taskset", "-c", &format!("{first},{second}")]).finish().sorted_lines();
        assert_eq!(lines[0], "1 parents, 2 together");
        let masks = ["mask.0", "mask.1"].map(|file| sandbox.read(file));
        assert_eq!(masks, [first, second].map(|cpu| format!("{cpu}\n")));
    }
}

#[test]
fn gpus_are_dealt_out_once_each() {
    const SHOW: &str = "echo \"$CUDA_VISIBLE_DEVICES/$ROCR_VISIBLE_DEVICES\"";
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.add_agent("n1", "--gpus 5");
    let run = |options: &str| {
        cluster.admin().mpictl("run").words(options).env("CUDA_VISIBLE_DEVICES", "9")
    };

    let mut holder = run("--gpus-per-rank 1").sh(&format!("{SHOW}; {GATE}")).start();
    holder.wait_for_output("0/0\n", 1);
    assert_eq!(
        run("-n 2 --gpus-per-rank 2").sh(SHOW).finish().sorted_lines(),
        ["1,2/1,2", "3,4/3,4"]
    );
    assert_eq!(run("").sh(SHOW).finish().sorted_lines(), ["/"]);
    assert_eq!(run("-n 3 --gpus-per-rank 2 true").finish().code, 125);
    sandbox.write("go", "");
    assert_eq!(holder.finish().code, 0);
}

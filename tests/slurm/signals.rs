//! Slurm's suspension of a job, and its signals.

use crate::rig::{Invocation, Sandbox};
use crate::{beside_slurm, results};

/// Runs a script that has the functions of `waits.sh`, in a directory with `listener.py`.
fn with_listener<'a>(sandbox: &'a Sandbox, script: &str) -> Option<Invocation<'a>> {
    sandbox.write("listener.py", include_str!("../batch/listener.py"));
    beside_slurm(sandbox, &format!("set -e\n{}{script}", include_str!("../batch/waits.sh")))
}

#[test]
fn a_job_that_is_suspended_for_longer_than_the_node_timeout_resumes() {
    let sandbox = Sandbox::new();
    let run = "mpictl run --set coordinator.node-timeout=6s python3 listener.py";
    sandbox.write("job", format!("#!/bin/sh\n{run} >$1 2>&1; echo $? >$1.code"));
    // Slurm stops `run` under sbatch, and not under salloc. The sleep is the suspension, which is
    // longer than the lease of 7.5 s.
    let script = "sbatch -Q -N 2 job sbatch
        salloc -Q -N 2 sh job salloc &
        seen 2 sbatch ready; seen 2 salloc ready
        scontrol suspend 1,2
        stopped 4
        sleep 11
        scontrol resume 1,2
        touch go
        until [ -s sbatch.code ] && [ -s salloc.code ]; do sleep 0.1; done";
    let Some(command) = with_listener(&sandbox, script) else { return };
    assert_eq!(command.finish().code, 0);
    for way in ["sbatch", "salloc"] {
        let output = sandbox.read(way);
        let events: Vec<_> = results(&output).iter().map(|line| &line[3..]).collect();
        assert_eq!(events, ["done", "ready", "done", "ready"], "{way}: {output}");
        assert_eq!(sandbox.read(&format!("{way}.code")), "0\n", "{way}");
    }
}

#[test]
fn a_signal_for_the_whole_job_reaches_each_rank_once() {
    let sandbox = Sandbox::new();
    // The second signal goes only to `run`, and so comes after any repeat of the first.
    let script = "sbatch -Q -N 2 -o out --wrap 'exec mpictl run python3 listener.py'
        seen 2 out ready
        scancel --full --signal USR1 1
        seen 2 out SIGUSR1
        scancel --batch --signal USR2 1
        seen 2 out SIGUSR2";
    let Some(command) = with_listener(&sandbox, script) else { return };
    assert_eq!(command.finish().code, 0);
    let once = ["n1 SIGUSR1", "n1 SIGUSR2", "n1 ready", "n2 SIGUSR1", "n2 SIGUSR2", "n2 ready"];
    assert_eq!(results(&sandbox.read("out")), once);
}

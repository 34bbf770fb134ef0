//! Jobs in allocations of a real Slurm. Each test has a cluster of its own from scripts/with-slurm.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

#[path = "../system/rig/mod.rs"]
#[allow(unused_macros, unused_imports, clippy::new_without_default, reason = "a shared module")]
pub mod rig;

mod resources;
mod signals;

use std::path::Path;

use mpictl_providers::batch::slurm;
use rig::{Invocation, Library, Sandbox, assert_mentions, wait_until};

/// Runs a shell script beside a new cluster, with `mpictl` in its PATH; `None` after a skip.
fn beside_slurm<'a>(sandbox: &'a Sandbox, script: &str) -> Option<Invocation<'a>> {
    rig::root()?;
    if !Path::new("/usr/sbin/slurmd").exists() {
        rig::skip("it needs Slurm, which scripts/install-slurm installs");
        return None;
    }
    let bin = Path::new(env!("CARGO_BIN_EXE_mpictl")).parent()?.display();
    let with_slurm = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-slurm");
    let command = sandbox.command("").env("PATH", format!("{bin}:/usr/bin:/bin"));
    Some(command.arg(with_slurm).sh(script))
}

/// Returns the lines that are not progress, sorted.
fn results(output: &str) -> Vec<&str> {
    let mut lines: Vec<_> = output.lines().filter(|line| !rig::is_progress(line)).collect();
    lines.sort_unstable();
    lines
}

fn spans_three_nodes(library: Library) {
    let sandbox = Sandbox::new();
    let Some(program) = library.program("mpi") else { return };
    let script = "set -e
        salloc --quiet --nodes 3 --ntasks-per-node 2 mpictl run $0 allreduce >salloc 2>&1
        sbatch --quiet --nodes 3 --ntasks-per-node 2 --output sbatch \
            --wrap \"mpictl mpiexec $0 allreduce; echo \\$? >code\"
        until [ -s code ]; do sleep 0.1; done";
    let Some(command) = beside_slurm(&sandbox, script) else { return };
    let outcome = command.arg(program).finish();
    let line = |rank| {
        let (first, node) = (rank / 2 * 2, rank / 2 + 1);
        format!("rank {rank} of 6: sum 21, node of 2 from rank {first}, on n{node}")
    };
    for file in ["salloc", "sbatch"] {
        assert_eq!(results(&sandbox.read(file)), (0..6).map(line).collect::<Vec<_>>(), "{file}");
    }
    assert_eq!((outcome.code, sandbox.read("code").as_str()), (0, "0\n"));
    sandbox.assert_nothing_left();
}

#[test]
fn mpich_spans_three_nodes_under_salloc_and_sbatch() {
    spans_three_nodes(Library::SystemMpich);
}

#[test]
fn open_mpi_4_spans_three_nodes_under_salloc_and_sbatch() {
    spans_three_nodes(Library::SystemOpenMpi);
}

#[test]
fn open_mpi_5_spans_three_nodes_under_salloc_and_sbatch() {
    spans_three_nodes(Library::OpenMpi5);
}

#[test]
fn uneven_slots_are_filled_and_other_steps_still_run() {
    let sandbox = Sandbox::new();
    sandbox.write("where", "echo $MPICTL_RANK $MPICTL_NODE $(hostname) $SLURM_PROCID");
    sandbox.write("one", "n3:1");
    // Later jobs name their nodes, since Slurm passes over one that is still cleaning up.
    let script = "set -e
        salloc -Q -N 2 -n 3 -c 2 mpictl run sh where >uneven
        salloc -Q -N 3 mpictl run --set batch.hostfile=one sh where >listed
        salloc -Q -N 2 -w n1,n2 srun -N 1 -n 1 -w n2 mpictl run sh where >nested
        salloc -Q -N 2 -w n1,n2 mpictl run -n 1 srun --overlap -n 2 hostname >step";
    let Some(command) = beside_slurm(&sandbox, script) else { return };
    assert_eq!(command.finish().code, 0);
    assert_eq!(results(&sandbox.read("uneven")), ["0 n1 n1", "1 n1 n1", "2 n2 n2"]);
    assert_eq!(results(&sandbox.read("listed")), ["0 n3 n3"]);
    assert_eq!(results(&sandbox.read("nested")), ["0 n2 n2"]);
    assert_eq!(results(&sandbox.read("step")), ["n1", "n2"]);
}

#[test]
fn failures_give_their_cause_and_their_code() {
    let sandbox = Sandbox::new();
    let script = r#"
        run() { salloc -Q -N 3 mpictl run "$@" 2>&1; echo "code $?"; }
        run sh -c '[ $MPICTL_RANK != 1 ] || exit 7; exec sleep 600'
        run --set batch.binary=/absent true
        agent() { echo "cut -d' ' -f4 /proc/\$PPID/stat"; }
        run sh -c "[ \$MPICTL_RANK != 2 ] || kill -KILL \$($(agent)); exec sleep 600""#;
    let Some(command) = beside_slurm(&sandbox, script) else { return };
    let output = command.finish().text();
    let runs: Vec<_> = output.split_inclusive("\ncode ").collect();
    assert_mentions(runs[0], &["rank 1 on node n2"]);
    assert_mentions(runs[1], &["7\n", "no agent started on host n", "/absent: No such file"]);
    assert_mentions(runs[2], &["125\n", "node n3", "srun: Killed"]);
    assert_eq!(runs[3], "125\n");
}

#[test]
fn ranks_get_slurms_signals_and_scancel_leaves_nothing_running() {
    let sandbox = Sandbox::new();
    // Every process of a rank shares a lock, one of them from a session of its own.
    let rank = "exec 9<lock; flock --shared 9; trap '' USR1 TERM; setsid --fork sleep 600
        trap 'echo warned' USR1; trap - TERM; echo ready; while :; do (trap '' USR1; exec sleep 600) & wait; done";
    sandbox.write("rank", rank);
    sandbox.write("lock", "");
    let script = r#"set -e
        seen() { until [ "$(grep -scx $1 out)" = 3 ]; do sleep 0.1; done; }
        job=$(sbatch --parsable --nodes 3 --output out --wrap 'mpictl run sh rank')
        seen ready
        scancel --signal USR1 $job
        seen warned
        scancel $job
        until [ -z "$(squeue --noheader)" ]; do sleep 0.1; done
        flock lock echo cancelled
        exec sleep 600"#;
    let Some(command) = beside_slurm(&sandbox, script) else { return };
    let mut cluster = command.start();
    cluster.wait_for_output("cancelled", 1);
    wait_until("mpictl to be gone", || sandbox.mpictl_processes().is_empty());
}

#[test]
fn node_lists_expand_as_scontrol_expands_them() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut item = || {
        let mut item = String::new();
        for _ in 0..random.u8(1..=3) {
            let ranges = (0..random.u8(1..=2)).map(|_| {
                let (first, width) = (random.u32(..110), random.usize(1..=4));
                match random.u32(..4) {
                    0 => format!("{first:0width$}"),
                    more => format!("{first:0width$}-{:0width$}", first + more),
                }
            });
            let ranges = ranges.collect::<Vec<_>>().join(",");
            item += &format!("{}[{ranges}]", ["n", "gpu-", "r1c", "a.b_"][random.usize(..4)]);
        }
        item
    };
    let mut lists: Vec<_> = (0..60).map(|_| format!("{},head,{}", item(), item())).collect();
    lists.extend(["n[08-11,20],gpu7", "n[8-010]", "a,,b c", "[1-2]", "n1,n1"].map(String::from));

    let sandbox = Sandbox::new();
    let script = r#"while read -r list; do scontrol show hostnames "$list" | xargs; done"#;
    let Some(command) = beside_slurm(&sandbox, script) else { return };
    let expanded = command.input(lists.join("\n") + "\n").succeed();
    assert_eq!(expanded.lines().count(), lists.len());
    for (list, expected) in lists.iter().zip(expanded.lines()) {
        let names: Vec<_> = slurm::expand(list).unwrap().iter().map(ToString::to_string).collect();
        assert_eq!(names.join(" "), expected, "{list}");
    }
}

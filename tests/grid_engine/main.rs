//! Jobs on a real Grid Engine. Each test has a cluster of its own from scripts/with-grid-engine.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

#[path = "../system/rig/mod.rs"]
#[allow(unused_macros, unused_imports, clippy::new_without_default, reason = "a shared module")]
pub mod rig;

use std::fs;
use std::path::{Path, PathBuf};

use rig::{Invocation, Library, Sandbox, assert_mentions};

/// Submits a command with no shell around it, and with its output in the file `out`.
const QSUB: &str = "qsub -terse -cwd -b y -shell n -j y -o out";
/// A run whose lease is 7.5 s.
const LISTEN: &str = "./mpictl run --set coordinator.node-timeout=6s python3 listener.py";

/// Runs a shell script beside a new cluster; `None` after a skip. The script has the functions of
/// `waits.sh`, and its directory holds `mpictl` and `listener.py`.
fn beside_grid_engine<'a>(sandbox: &'a Sandbox, script: &str) -> Option<Invocation<'a>> {
    rig::root()?;
    let in_home = || Some(Path::new(&std::env::var_os("HOME")?).join(".cache"));
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(in_home);
    let files = cache.map(|cache| cache.join("mpictl-tests/grid-engine"));
    let Some(files) = files.filter(|files| files.is_dir()) else {
        rig::skip("it needs Grid Engine, which scripts/install-grid-engine unpacks");
        return None;
    };
    bring_in(sandbox, &rig::binary(), "mpictl");
    sandbox.write("listener.py", include_str!("../batch/listener.py"));
    let command = sandbox.command("").env("PATH", "/usr/bin:/bin");
    let command = command.env("MPICTL_TEST_GRID_ENGINE", files);
    let script = format!("set -e\n{}{script}", include_str!("../batch/waits.sh"));
    Some(command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-grid-engine")).sh(&script))
}

/// Puts a program into the working directory, since the jobs' user may not reach its own.
fn bring_in(sandbox: &Sandbox, program: &Path, name: &str) {
    let path = sandbox.path(name);
    fs::hard_link(program, &path).or_else(|_| fs::copy(program, &path).map(drop)).unwrap();
}

/// Returns the lines that are not progress, sorted.
fn results(output: &str) -> Vec<&str> {
    let mut lines: Vec<_> = output.lines().filter(|line| !rig::is_progress(line)).collect();
    lines.sort_unstable();
    lines
}

#[test]
fn an_mpi_job_spans_three_hosts() {
    let sandbox = Sandbox::new();
    // MPICH 4.0 often hangs in MPI_Finalize when UCX uses TCP, under any launcher.
    let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
    bring_in(&sandbox, &program, "app");
    let script = format!("{QSUB} -sync y -pe mpi 3 ./mpictl run ./app allreduce");
    let Some(command) = beside_grid_engine(&sandbox, &script) else { return };
    let code = command.finish().code;
    let line =
        |rank| format!("rank {rank} of 3: sum 6, node of 1 from rank {rank}, on n{}", rank + 1);
    assert_eq!(results(&sandbox.read("out")), (0..3).map(line).collect::<Vec<_>>());
    assert_eq!(code, 0);
}

#[test]
fn a_refused_task_comes_with_its_remedy() {
    let sandbox = Sandbox::new();
    let busy = "qrsh -inherit $(sed -n '2s/ .*//p' $PE_HOSTFILE) \"touch $PWD/taken; sleep 600\" &
        until [ -e taken ]; do sleep 0.1; done
        ./mpictl run true >busy 2>&1; echo $? >code";
    sandbox.write("take-a-slot", busy);
    let script = format!(
        "{QSUB} -pe mpi 2 sh take-a-slot
        {QSUB} -sync y -pe loose 2 ./mpictl run true || echo code $?
        until [ -s code ]; do sleep 0.1; done"
    );
    let Some(command) = beside_grid_engine(&sandbox, &script) else { return };
    assert_mentions(&command.finish().text(), &["code 125\n"]);
    assert_eq!(sandbox.read("code"), "125\n");
    for file in ["out", "busy"] {
        let remedies =
            ["no agent started on host n", "control_slaves TRUE", "no other task is using"];
        assert_mentions(&sandbox.read(file), &remedies);
    }
}

#[test]
fn a_suspended_job_resumes_and_each_notice_reaches_each_rank_once() {
    let sandbox = Sandbox::new();
    // Grid Engine stops the first host's rank. The others stop when their lease has run out, and the
    // sleep lets the suspension go on past that.
    let script = format!(
        "{QSUB} -notify -pe mpi 3 {LISTEN}
        seen 3 out ready
        qmod -sj 1
        stopped 3
        sleep 2
        qmod -usj 1
        stopped 0
        qdel 1
        for host in n1 n2 n3; do flock $host.lock true; done"
    );
    let Some(command) = beside_grid_engine(&sandbox, &script) else { return };
    assert_eq!(command.finish().code, 0);
    let of_host = |host| ["SIGUSR1", "SIGUSR2", "ready"].map(|event| format!("{host} {event}"));
    assert_eq!(results(&sandbox.read("out")), ["n1", "n2", "n3"].map(of_host).concat());
}

#[test]
fn the_ranks_of_a_suspended_job_die_on_a_host_that_is_cut_off() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{QSUB} -masterq all.q@n1 -pe mpi 3 {LISTEN}
        seen 3 out ready
        qmod -sj 1
        stopped 3
        ip link set n2 down
        flock n2.lock true
        flock --nonblock n3.lock true || echo n3 still waits
        qdel 1
        flock n3.lock true"
    );
    let Some(command) = beside_grid_engine(&sandbox, &script) else { return };
    let outcome = command.finish();
    assert_eq!(outcome.code, 0);
    assert_mentions(&outcome.text(), &["n3 still waits"]);
}

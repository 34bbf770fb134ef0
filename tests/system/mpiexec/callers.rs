//! Callers that run whichever program is named `mpiexec`: scripts, CMake, and MPI programs started alone.

use std::path::Path;

use nix::sys::signal::Signal;

use super::{install_as, require_program};
use crate::rig::{Library, Process, Sandbox, assert_mentions, programs};

#[test]
fn the_binary_answers_to_the_names_of_launchers() {
    let sandbox = Sandbox::new();
    for name in ["mpiexec", "mpirun", "mpiexec.mpictl"] {
        let link = install_as(&sandbox, name);
        let called = |words| sandbox.command("").arg(&link).words(words).succeed();
        assert_eq!(called("-n 2 echo --help -- --profile x"), "--help -- --profile x\n".repeat(2));
        assert!(called("--version").starts_with("mpiexec (mpictl) "));
        assert_mentions(&called("--help"), &["Usage: mpiexec", "-genvlist"]);
    }
}

#[test]
fn ctest_runs_a_projects_tests_through_it() {
    let (Some(()), Some(_)) = (require_program("cmake"), programs::mpich()) else { return };
    let sandbox = Sandbox::new();
    sandbox
        .command("cmake -B build -DMPI_C_COMPILER=mpicc.mpich")
        .arg("-DMPIEXEC_PREFLAGS=-launcher;fork;-hosts;a,b")
        .arg(format!("-DMPIEXEC_EXECUTABLE={}", install_as(&sandbox, "mpiexec").display()))
        .arg(concat!("-S", env!("CARGO_MANIFEST_DIR"), "/tests/programs/cmake"))
        .succeed();
    sandbox.command("cmake --build build").succeed();
    let ctest = |name| sandbox.command("ctest --test-dir build --verbose -R").arg(name).finish();
    assert_mentions(&ctest("reduces").success(), &["rank 2 of 3: sum 6, node of 2 from rank 0"]);
    let failed = ctest("aborts");
    assert_ne!(failed.code, 0);
    assert_mentions(&failed.text(), &["***Failed", "mpictl: rank 1 on node b"]);
}

/// Starts an MPI program with no launcher. mpictl is the first `mpiexec` on its `PATH`, and its
/// environment names a profile that must not be used.
fn start_alone(sandbox: &Sandbox, program: &Path, steps: &str) -> Process {
    install_as(sandbox, "mpiexec");
    let path = format!("{}:/usr/bin:/bin", sandbox.path("bin").display());
    let command = sandbox.command("").arg(program).words(steps);
    command.env("PATH", path).env("MPICTL_PROFILE", "missing.toml").start()
}

#[test]
fn a_program_started_alone_can_spawn() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let mut alone = start_alone(&sandbox, &program, "spawn=2 program=absent spawn=1 wait=go");
    alone.wait_for_output("3 together", 3);
    alone.wait_for_output("waiting", 1);
    assert_mentions(&alone.stdout(), &["1 parents, 3 together", "child 1 of 2", "spawn failed"]);
    sandbox.write("go", "");
    assert_eq!(alone.finish().code, 0);
    sandbox.assert_nothing_left();
}

#[test]
fn a_program_started_alone_and_its_children_end_together() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let failed = start_alone(&sandbox, &program, "program=false spawn=1").finish();
    assert_eq!(failed.code, 143, "{}", failed.stderr);
    sandbox.assert_nothing_left();

    let sandbox = Sandbox::new();
    let mut alone = start_alone(&sandbox, &program, "hold=never spawn=1 wait=never");
    alone.wait_for_output("2 together", 2);
    alone.signal(Signal::SIGKILL);
    sandbox.assert_nothing_left();
}

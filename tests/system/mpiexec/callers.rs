//! Those who run whatever is called `mpiexec`: scripts, CMake, and MPI programs started alone.

use super::{install_as, with_program};
use crate::rig::{Sandbox, assert_mentions, programs};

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
    let (Some(()), Some(_)) = (with_program("cmake"), programs::mpich()) else { return };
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

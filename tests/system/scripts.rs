//! Ranks that are scripts, and run one MPI program after another.

use std::path::PathBuf;

use crate::rig::{Client, Library, everywhere};

/// Runs a program twice in each rank. Then does it again with a rank that leaves in between.
fn run_twice(client: &Client, program: Option<PathBuf>) {
    let Some(program) = program else { return };
    let run = |between: &str| {
        let script = format!(r#""$0" hello; {between}; "$0" hello"#);
        client.run("-n 2").sh(&script).arg(&program).finish()
    };
    let lines = run(":").sorted_lines();
    assert!(lines.len() == 4 && lines.iter().all(|line| line.contains(" of 2")), "{lines:?}");
    let failed = run("[ $MPICTL_RANK = 1 ] && exit 3");
    client.assert_failed(&failed, 3, "rank_exit").assert_blames(1, "exited with code 3");
    let left = run("[ $MPICTL_RANK = 1 ] && exit 0");
    client.assert_failed(&left, 1, "no_finalize").assert_blames(1, "exited without joining");
}

everywhere! {
    fn a_rank_that_leaves_between_two_pmi_1_programs_ends_the_job(client) {
        run_twice(client, Library::Mpich5.program("mpi"));
    }

    fn a_rank_that_leaves_between_two_pmi_2_programs_ends_the_job(client) {
        run_twice(client, Some(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/pmi2_hello").into()));
    }

    fn a_rank_that_leaves_between_two_open_mpi_4_programs_ends_the_job(client) {
        run_twice(client, Library::SystemOpenMpi.program("mpi"));
    }

    fn a_rank_that_leaves_between_two_open_mpi_5_programs_ends_the_job(client) {
        run_twice(client, Library::OpenMpi5.program("mpi"));
    }
}

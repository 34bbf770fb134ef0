//! Ranks that are scripts, and run one MPI program after another.

use crate::rig::{Client, Library, everywhere};

/// Runs a program twice in each rank. Then does it again with a rank that leaves in between.
fn run_twice(client: &Client, library: Library, name: &str, arguments: &str) {
    let Some(program) = library.program(name) else { return };
    let run = |between: &str| {
        let script = format!(r#""$0" {arguments}; {between}; "$0" {arguments}"#);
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
        run_twice(client, Library::Mpich5, "mpi", "hello");
    }

    fn a_rank_that_leaves_between_two_pmi_2_programs_ends_the_job(client) {
        run_twice(client, Library::SlurmPmi2, "slurm_pmi2", "-nl");
    }

    fn a_rank_that_leaves_between_two_open_mpi_4_programs_ends_the_job(client) {
        run_twice(client, Library::SystemOpenMpi, "mpi", "hello");
    }

    fn a_rank_that_leaves_between_two_open_mpi_5_programs_ends_the_job(client) {
        run_twice(client, Library::OpenMpi5, "mpi", "hello");
    }
}

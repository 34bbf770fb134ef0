//! Compares the options for variables, programs and output with those of the real launchers.

use std::fs;

use super::comparison::{Comparison, Launcher};
use crate::rig::Machine;

fn comparison(launcher: Launcher) -> Option<Comparison> {
    let mut both = Comparison::new(launcher, Machine::TwoSockets)?;
    fs::create_dir(both.sandbox.path("sub")).unwrap();
    // Open MPI 5 does not cope with comments and empty lines here.
    both.write("programs", "-n 1 -x T_A=1 ./report a\n-n 1 -x T_A=2 ./report b c\n");
    Some(both)
}

/// The lines that mean the same in Open MPI 4.1 and 5. Their default bindings differ above two ranks.
const OPEN_MPI: &[(&str, usize)] = &[
    ("-n 1 -x T_A=1=2 -x T_B= ./report", 1),
    ("T_A=outer -n 1 -x T_A=inner ./report", 1),
    ("-n 1 -x T_A=1 ./report : -n 1 -x T_A=2 ./report", 2),
    ("-n 1 --mca mca_base_env_list T_A=1;T_B=2 ./report", 1),
    ("-n 2 --mca pml ob1 --mca btl ^openib printenv OMPI_MCA_pml OMPI_MCA_btl", 4),
    ("OMPI_MCA_pml=cm -n 1 -mca pml ob1 printenv OMPI_MCA_pml", 1),
    ("-c 2 --wd sub ../report", 2),
    ("-n 1 --wdir sub ../report : -n 1 ./report", 2),
    ("-n 1 report", 1),
    ("--app programs", 2),
    ("-n 2 --timeout 600 --stdin none ./talk", 6),
    ("-n 1 --noprefix ./talk", 3),
];

#[test]
fn open_mpi_4_gives_the_same_variables_and_output() {
    let Some(mut both) = comparison(Launcher::OpenMpi4) else { return };
    both.write("tune", "-x T_A=1 -x T_B=2\n");
    both.write("placed", "-H @3 -n 1 ./report a\n-H @2:2 -n 2 ./report b\n");
    both.assert_all_same(OPEN_MPI);
    both.assert_all_same(&[
        ("-n 1 --gmca pml ob1 printenv OMPI_MCA_pml : -n 1 printenv OMPI_MCA_pml", 2),
        ("-n 1 --tune tune ./report", 1),
        ("-n 2 --tag-output ./talk", 6),
        ("-n 1 --mca orte_tag_output 1 ./talk", 3),
        ("-n 2 --output-filename out ./talk", 6),
        ("-n 1 --output-filename out:nojobid,nocopy ./talk", 0),
        ("-n 1 --bind-to none -H @3 ./report : -n 2 -H @2:2 ./report", 3),
        ("--bind-to none --app placed", 3),
    ]);
}

#[test]
fn open_mpi_5_gives_the_same_variables_and_output() {
    let Some(both) = comparison(Launcher::OpenMpi5) else { return };
    both.assert_all_same(OPEN_MPI);
    both.assert_all_same(&[
        ("-n 1 -x T_A=1 ./report : -n 1 ./report", 2),
        ("-n 1 --pmixmca a 1 --omca b 2 printenv PMIX_MCA_a OMPI_MCA_b", 2),
        ("-n 1 --display-comm printenv OMPI_MCA_ompi_display_comm", 1),
        ("-n 1 --initial-errhandler abort printenv OMPI_MCA_mpi_initial_errhandler", 1),
        ("-n 2 --merge-stderr-to-stdout ./talk", 6),
        ("-n 2 --output tag ./talk", 6),
        ("-n 2 --output rank ./talk", 6),
        ("-n 1 --output tag,merge-stderr-to-stdout ./talk", 3),
    ]);
}

#[test]
fn hydra_gives_the_same_variables_and_output() {
    for launcher in [Launcher::Hydra4, Launcher::Hydra5] {
        let Some(mut both) = comparison(launcher) else { return };
        both.write("config", "# two\n-n 1 -env T_A 1 ./report a\n-n 2 ./report b c\n");
        both.assert_all_same(&[
            ("-genv T_A 0 -configfile config", 3),
            ("-genv T_A=1 -env T_A=2 ./report : ./report", 2),
            ("-n 2 -demux poll -topolib hwloc -disable-x -rmk user ./report", 2),
            ("-n 2 -enable-auto-cleanup -prepend-rank ./talk", 6),
        ]);
    }
}

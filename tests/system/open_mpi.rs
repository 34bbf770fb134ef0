//! What Open MPI expects of its launcher, with each version of PMIx.

use std::fs;

use crate::rig::programs::future_pmix;
use crate::rig::{Library, Sandbox, assert_mentions, root};

/// Makes one test of each function for each of the libraries.
macro_rules! with_each_open_mpi {
    ($(fn $name:ident($sandbox:ident, $library:ident) $body:block)*) => {$(
        fn $name($sandbox: &Sandbox, $library: Library) $body

        mod $name {
            use super::{Library, Sandbox};

            #[test]
            fn version_4_with_pmix_3() {
                super::$name(&Sandbox::new(), Library::OpenMpi4);
            }

            #[test]
            fn version_4_with_pmix_4() {
                super::$name(&Sandbox::new(), Library::SystemOpenMpi);
            }

            #[test]
            fn version_5_with_pmix_5() {
                super::$name(&Sandbox::new(), Library::OpenMpi5);
            }

            #[test]
            fn version_5_with_pmix_6() {
                super::$name(&Sandbox::new(), Library::OpenMpi5WithPmix6);
            }
        }
    )*};
}

with_each_open_mpi! {
    fn ranks_learn_what_their_own_launcher_tells_them(sandbox, library) {
        let Some(program) = library.program("facts") else { return };
        fs::copy(program, sandbox.path("facts")).unwrap();
        let real = library.prefix().map_or("mpiexec.openmpi".into(), |it| it.join("bin/mpiexec"));
        for line in [
            "--bind-to hwthread --map-by hwthread --use-hwthread-cpus -n 2 ./facts a b",
            "--bind-to socket:overload-allowed --oversubscribe -n 2 ./facts a",
            "--bind-to none --oversubscribe -n 3 ./facts a",
        ] {
            let line = format!("--allow-run-as-root --mca pml ob1 --mca btl self,vader {line}");
            let theirs = sandbox.command("").arg(&real).words(&line).finish();
            assert_eq!(theirs.code, 0, "{line}: {}", theirs.stderr);
            let mut theirs: Vec<_> = theirs.text().lines().map(str::to_owned).collect();
            theirs.sort();
            assert!(theirs[0].starts_with(&format!("rank 0 of {}:", theirs.len().max(2))));
            let ours = sandbox.client().mpictl("mpiexec").words(&line).finish().sorted_lines();
            assert_eq!(ours, theirs, "{line}");
        }
    }

    // Each of Open MPI's launchers gets some of these wrong.
    fn each_program_learns_its_own_place(sandbox, library) {
        let Some(program) = library.program("facts") else { return };
        let run = sandbox.client().run("--programs -n 1").arg(&program).words("a : -n 2").arg(&program);
        let lines = run.words("b c").finish().sorted_lines();
        let whole = "ompi_num_apps=[2] ompi_first_rank=[0 1] ompi_np=[1 2]";
        assert_mentions(&lines[0], &["rank 0 of 3:", " app=0 ", " argv=[a] ", whole]);
        assert_mentions(&lines[2], &["rank 2 of 3:", " app=1 ", " argv=[b c] ", whole]);
    }

    fn bound_ranks_on_two_agents_know_their_neighbours(sandbox, library) {
        let Some(program) = library.program("facts") else { return };
        let run = sandbox.client().mpictl("mpiexec -launcher fork -H a:2,b:2 --cpu-set 0 --bind-to core:overload-allowed");
        let lines = run.words("--oversubscribe -n 4").arg(program).finish().sorted_lines();
        assert_eq!(lines.len(), 4);
        lines.iter().for_each(|line| assert_mentions(line, &[" of 4: node=2 numa=2 socket=2 ", " core=2 "]));
    }

    fn ranks_with_a_private_tmp_share_memory(sandbox, library) {
        let (Some(()), Some(program)) = (root(), library.program("mpi")) else { return };
        fs::copy(program, sandbox.path("mpi")).unwrap();
        let run = sandbox.client().run("-n 2 --env OMPI_MCA_pml=ob1 --env OMPI_MCA_btl=self,vader");
        let container = r#"exec bwrap --dev-bind / / --tmpfs /tmp --bind "$PWD" "$PWD" ./mpi allreduce"#;
        assert_eq!(run.sh(container).succeed().matches("of 2: sum 3, node of 2").count(), 2);
        sandbox.assert_nothing_left();
    }

    fn a_connection_works_within_a_job_and_fails_at_once_between_jobs(sandbox, library) {
        let Some(program) = library.program("dynamic") else { return };
        let client = sandbox.client();
        let both = client.run("--local-agents 2 --programs -n 1").arg(&program).words("accept=ours : -n 1");
        let lines = both.arg(&program).arg("connect=ours").finish().sorted_lines();
        assert_eq!(lines, ["accepted 2 together", "connected 2 together"]);

        let server = client.run("-n 1").arg(&program).arg("accept=theirs").start();
        let outcome = client.run("-n 1").arg(&program).arg("connect=theirs").finish();
        server.terminate();
        let ended = client.assert_failed(&outcome, 125, "internal");
        assert_mentions(ended.message(), &["MPI_Comm_connect with another job's port", "--programs"]);
    }
}

#[test]
fn the_server_is_of_the_ranks_own_version() {
    for (library, file) in [
        (Library::OpenMpi4, "/mca_pmix_pmix3x.so"),
        (Library::OpenMpi5WithPmix6, "/libpmix-6/lib/libpmix.so"),
    ] {
        let Some(program) = library.program("mpi") else { return };
        let sandbox = Sandbox::new();
        let mut run = sandbox.client().run("-n 2").arg(program).words("allreduce go").start();
        run.wait_for_output("of 2: sum 3", 2);
        let maps = |pid| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        assert!(
            sandbox.mpictl_processes().into_iter().any(|pid| maps(pid).contains(file)),
            "{file}"
        );
        run.terminate();
    }
}

#[test]
fn a_rank_with_pmix_3_spawns_under_a_later_server() {
    let Some(program) = Library::OpenMpi4.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let run = sandbox.client().run("--local-agents 2 --env MPICTL_PMIX_LIBRARY=libpmix.so.2");
    assert_mentions(&run.arg(program).arg("spawn=2").succeed(), &["2 parents, 4 together"]);
}

#[test]
fn a_pmix_of_an_unknown_version_is_refused() {
    let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let outcome =
        client.run("-n 2").arg(program).env("MPICTL_PMIX_LIBRARY", future_pmix()).finish();
    let ended = client.assert_failed(&outcome, 125, "internal");
    assert_mentions(ended.message(), &["OpenPMIx 7.0.1", "knows versions 3.2 to 6"]);
}

#[test]
fn taking_the_job_directorys_name_in_shared_memory_does_no_harm() {
    let Some(program) = Library::SystemOpenMpi.program("mpi") else { return };
    let sandbox = Sandbox::new();
    let script =
        r#"taken=/dev/shm/${MPICTL_JOB_DIR##*/}; mkdir -p "$taken" "$taken+"; exec "$0" allreduce"#;
    let output = sandbox.client().run("-n 2").sh(script).arg(program).succeed();
    assert_eq!(output.matches("of 2: sum 3, node of 2").count(), 2);
}

#[test]
fn each_job_has_one_key_for_omni_path() {
    let sandbox = Sandbox::new();
    let run =
        || sandbox.client().run("--local-agents 2 printenv OMPI_MCA_orte_precondition_transports");
    let [first, second] = [run(), run()].map(|run| run.finish().sorted_lines());
    assert!(first[0] == first[1] && second[0] == second[1] && first != second);
    let halves: Vec<_> =
        first[0].split('-').map(|it| (it.len(), u64::from_str_radix(it, 16).is_ok())).collect();
    assert_eq!(halves, [(16, true); 2]);
}

#[test]
fn long_arguments_do_not_overflow_the_variable_that_repeats_them() {
    let sandbox = Sandbox::new();
    let word = "x".repeat(100_000);
    assert_eq!(
        sandbox.client().run("").sh("echo ${#OMPI_ARGV}").arg(&word).arg(&word).succeed(),
        "4096\n"
    );
}

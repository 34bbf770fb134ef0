//! How a job ends when a rank or its program goes wrong: the code, the reason, the verdict, and
//! that nothing is left.

use crate::rig::programs::pmi_client;
use crate::rig::{Cluster, GATE, HOLD, Sandbox, assert_mentions, everywhere, wait_until};

/// Returns a script in which the last of four ranks runs `command`. The others would run for ten minutes.
fn last_rank_does(command: &str) -> String {
    format!("[ $MPICTL_RANK = 3 ] || exec sleep 600; {command}")
}

everywhere! {
    fn a_good_run_prints_nothing_of_its_own(client) {
        let outcome = client.run("-n 4 true").finish();
        assert_eq!(outcome.success(), "");
        let job = outcome.ended().0;
        assert!(job["state"] == "FINISHED" && job["exit_code"] == 0 && job["attempt"] == 1, "{job}");
        let ranks = job["ranks"].as_array().unwrap();
        assert_eq!(ranks.len(), 4);
        assert!(ranks.iter().all(|rank| rank["state"] == "FINISHED" && rank["exit_code"] == 0));
        client.sandbox.assert_nothing_left();
    }

    fn a_nonzero_exit_ends_the_job(client) {
        let failure = last_rank_does("until [ -e up0 ]; do sleep 0.01; done; printf 'last words' >&2; exit 3");
        let outcome = client.run("-n 4 --grace 10m").sh(&format!(": >up$MPICTL_RANK; {failure}")).finish();
        let ended = client.assert_failed(&outcome, 3, "rank_exit");
        ended.assert_blames(3, "exited with code 3");
        assert_eq!(outcome.stderr, format!("last words\nmpictl: {}\n", ended.message()));
        assert_eq!(ended.rank(3)["state"], "ERROR_FINISHED");
        assert_eq!(ended.rank(0)["state"], "KILLED");
    }

    fn a_signal_death_ends_the_job(client) {
        let script = last_rank_does("ulimit -c 0; kill -SEGV $$");
        let outcome = client.run("-n 4 --grace 10m").sh(&script).finish();
        client.assert_failed(&outcome, 139, "rank_signal").assert_blames(3, "was killed by SIGSEGV");
    }

    fn others_get_sigterm_and_their_codes_change_nothing(client) {
        let script = format!(
            "if [ $MPICTL_RANK = 1 ]; then {GATE}; exit 3; fi
             trap 'echo saved; exit 9' TERM; echo ready; sleep 600 & wait"
        );
        let mut run = client.run("-n 2 --grace 10m").sh(&script).start();
        run.wait_for_output("ready", 1);
        client.sandbox.write("go", "");
        let outcome = run.finish();
        client.assert_failed(&outcome, 3, "rank_exit").assert_blames(1, "exited");
        assert_eq!(outcome.text(), "ready\nsaved\n");
    }

    fn a_rank_that_ignores_sigterm_is_killed_after_the_grace(client) {
        let script = format!("if [ $MPICTL_RANK = 1 ]; then {GATE}; exit 3; fi; trap '' TERM; {HOLD}");
        let mut run = client.run("-n 2 --grace 200ms").sh(&script).start();
        run.wait_for_output("ready", 1);
        client.sandbox.write("go", "");
        let ended = client.assert_failed(&run.finish(), 3, "rank_exit");
        assert_eq!(ended.rank(0)["exit_code"], 137);
    }

    fn a_failure_after_finalize_lets_the_others_finish(client) {
        let steps = "init barrier finalize 1:exit=5 await=go say=finished";
        let run = client.run("-n 2 --grace 0s").arg(pmi_client()).words(steps).start();
        let job = client.running_job();
        wait_until("rank 1 to exit", || client.status(&job)["ranks"][1]["exit_code"] == 5);
        client.sandbox.write("go", "");
        let outcome = run.finish();
        let ended = client.assert_failed(&outcome, 5, "rank_exit");
        ended.assert_blames(1, "exited with code 5");
        assert_eq!(outcome.text(), "finished\n");
        assert_eq!(ended.rank(0)["state"], "FINISHED");
    }

    fn an_abort_names_its_caller_and_never_reads_as_success(client) {
        for (given, code) in [(7, 7), (263, 7), (256, 1), (-1, 255)] {
            let steps = format!("init barrier 2:abort={given} barrier");
            let outcome = client.run("-n 4").arg(pmi_client()).words(&steps).finish();
            client.assert_failed(&outcome, code, "abort").assert_blames(2, "called MPI_Abort");
        }
    }

    fn exiting_without_finalize_ends_the_job(client) {
        let steps = "init barrier 3:exit=0 pause";
        let outcome = client.run("-n 4").arg(pmi_client()).words(steps).finish();
        client.assert_failed(&outcome, 1, "no_finalize").assert_blames(3, "exited without");
    }

    fn leaving_before_others_enter_a_barrier_ends_the_job(client) {
        let steps = "1:exit=0 await=go init barrier";
        let run = client.run("-n 2").arg(pmi_client()).words(steps).start();
        let job = client.running_job();
        wait_until("rank 1 to exit", || client.status(&job)["ranks"][1]["exit_code"] == 0);
        client.sandbox.write("go", "");
        client.assert_failed(&run.finish(), 1, "no_finalize").assert_blames(1, "exited without");
    }

    fn leaving_while_others_wait_in_a_barrier_ends_the_job(client) {
        let steps = "1:await=go 1:exit=0 init barrier";
        let run = client.run("-n 2").arg(pmi_client()).words(steps).start();
        let status = format!("status {}", client.running_job());
        wait_until("rank 0 to wait", || client.mpictl(&status).succeed().contains("for rank 1"));
        client.sandbox.write("go", "");
        client.assert_failed(&run.finish(), 1, "no_finalize").assert_blames(1, "exited without");
    }

    fn a_missing_or_unusable_program_or_directory_is_said_once(client) {
        client.sandbox.write("plain-text", "");
        for (words, path, code) in [
            ("./absent-program", "absent-program", 127),
            ("absent-from-path", "absent-from-path", 127),
            ("--wdir /absent/directory true", "/absent/directory", 127),
            ("./plain-text", "plain-text", 126),
        ] {
            let outcome = client.run("-n 4").words(words).finish();
            let ended = client.assert_failed(&outcome, code, "exec_failed");
            assert_eq!(outcome.stderr.matches("mpictl: ").count(), 1, "{}", outcome.stderr);
            assert_mentions(ended.message(), &[path]);
            let mut nodes = ended.0["nodes"].as_array().unwrap().iter();
            let named = nodes.any(|node| ended.message().contains(node["name"].as_str().unwrap()));
            assert!(named, "no node in {:?}", ended.message());
        }
    }

    fn a_timeout_ends_the_job(client) {
        let outcome = client.run("-n 4 --timeout 300ms --grace 10m sleep 600").finish();
        assert_mentions(client.assert_failed(&outcome, 124, "timeout").message(), &["300ms"]);
    }

    fn a_daemonised_child_is_killed_and_never_delays_the_end(client) {
        // The child keeps the rank's pipes, has no parent, session or variable of the job, and ignores SIGTERM.
        let script = r#"(env -i setsid sh -c "trap '' TERM; : > up$MPICTL_RANK; exec sleep 600" &)
                        until [ -e up$MPICTL_RANK ]; do sleep 0.05; done; echo done"#;
        assert_eq!(client.run("-n 2 --grace 10m").sh(script).succeed(), "done\ndone\n");
        client.sandbox.assert_nothing_left();
    }
}

/// The other ranks meet a barrier that rank 2 will never join, and then SIGTERM. Neither of those may
/// become the verdict.
#[test]
fn a_failing_job_gives_the_same_code_100_times_in_100() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    for _ in 0..100 {
        let run = cluster.admin().run("--nodes 2 -n 4").arg(pmi_client());
        let outcome = run.words("init 2:exit=3 barrier").finish();
        assert_eq!(outcome.code, 3, "{}", outcome.stderr);
        outcome.ended().assert_blames(2, "exited with code 3");
    }
    sandbox.assert_nothing_left();
}

//! Further attempts after a failure, and the checkpoints that carry work from one to the next.

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};

use crate::rig::programs::checkpoint;
use crate::rig::{GATE, HOLD, Sandbox, Testbed, assert_mentions, everywhere};
use crate::survival::SHORT_TIMEOUT;

/// The sum of the squares of 1 to n, which is n(n + 1)(2n + 1) / 6.
const SUM: u64 = 1_000_000 * 1_000_001 * 2_000_001 / 6;

/// Makes a rank hold a lock for as long as it lives. It exits 9 if its previous attempt still has the lock.
pub const EXCLUSIVE: &str = "exec 9>lock$MPICTL_RANK; flock --nonblock 9 || exit 9";

everywhere! {
    fn a_failed_rank_is_restarted_only_when_any_failure_is_allowed(client) {
        let script = "[ $MPICTL_RANK = 0 ] || { echo try $MPICTL_ATTEMPT; exit $((10 + MPICTL_ATTEMPT)); }";
        let once = client.run("-n 2 --restarts 2").sh(script).finish();
        assert_eq!(client.assert_failed(&once, 11, "rank_exit").0["attempt"], 1);

        let thrice = client.run("-n 2 --restarts 2 --restart-on any").sh(script).finish();
        assert_eq!(client.assert_failed(&thrice, 13, "rank_exit").0["attempt"], 3);
        assert_eq!(thrice.text(), "try 1\ntry 2\ntry 3\n");
        assert_mentions(&thrice.stderr, &["code 11; starting attempt 2 of 3", "attempt 3 of 3"]);
    }

    fn an_attempt_starts_after_the_last_is_gone_and_finds_its_checkpoint(client) {
        let script = format!(
            r#"{EXCLUSIVE}; cd "$MPICTL_CHECKPOINT_DIR"
               [ $MPICTL_ATTEMPT = 2 ] && exec cat state
               [ $MPICTL_RANK = 0 ] && {{ trap '' TERM; echo kept >state; exec sleep 600; }}
               until [ -s state ]; do sleep 0.05; done; exit 1"#
        );
        let options = "-n 2 --restarts 5 --restart-on any --grace 500ms --checkpoint-dir saved/here";
        let outcome = client.run(options).sh(&script).finish();
        assert_eq!((outcome.code, &*outcome.text()), (0, "kept\nkept\n"), "{}", outcome.stderr);
        assert_eq!(client.sandbox.read("saved/here/state"), "kept\n");
        client.sandbox.assert_nothing_left();
    }

    fn a_timeout_runs_across_attempts_and_is_final(client) {
        let options = "-n 2 --timeout 4s --restarts 1000 --restart-on any";
        let outcome = client.run(options).sh("sleep 0.2; exit 1").finish();
        let ended = client.assert_failed(&outcome, 124, "timeout");
        assert!((2..=21).contains(&ended.0["attempt"].as_u64().unwrap()), "{}", ended.0);
    }

    fn a_timeout_sends_the_checkpoint_signal(client) {
        let script = "trap 'echo saving; exit 0' USR2; sleep 600 & wait";
        let options = "-n 2 --timeout 3s --grace 10m --checkpoint-signal USR2";
        let outcome = client.run(options).sh(script).finish();
        client.assert_failed(&outcome, 124, "timeout");
        assert_eq!(outcome.text(), "saving\nsaving\n");
    }

    fn a_kill_or_a_missing_program_is_never_restarted(client) {
        let options = "-n 2 --restarts 3 --restart-on any";
        let missing = client.run(options).arg("./missing").finish();
        assert_eq!(client.assert_failed(&missing, 127, "exec_failed").0["attempt"], 1);

        let mut run = client.run(options).sh(HOLD).start();
        run.wait_for_output("ready", 2);
        client.mpictl(&format!("kill {}", client.running_job())).succeed();
        assert_eq!(client.assert_failed(&run.finish(), 143, "killed").0["attempt"], 1);
    }
}

/// Breaks n2 while its rank runs on, and checks that the second attempt takes n3 instead.
fn assert_moves_to_the_spare_node(mut bed: Testbed, break_it: fn(&mut Testbed)) {
    let script =
        format!("{EXCLUSIVE}; [ $MPICTL_ATTEMPT = 2 ] && exec printenv MPICTL_NODE; {HOLD}");
    let mut run = bed.user().run("--nodes 2 --restarts 1").sh(&script).start();
    run.wait_for_output("ready", 2);
    break_it(&mut bed);
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["n1\n", "n3\n"]);
    assert_mentions(&outcome.stderr, &["node n2 was lost", "attempt 2 of 2"]);
    bed.user().sandbox.assert_no_process_left();
}

#[test]
fn ranks_on_a_node_that_is_cut_off_are_dead_before_the_next_attempt() {
    let sandbox = Sandbox::new();
    let Some(bed) = Testbed::in_namespaces(&sandbox, 3, SHORT_TIMEOUT) else { return };
    assert_moves_to_the_spare_node(bed, |bed| bed.cut(2));
}

#[test]
fn ranks_of_a_dead_agent_are_dead_before_the_next_attempt() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 3, SHORT_TIMEOUT);
    assert_moves_to_the_spare_node(bed, |bed| bed.stop_agent(2, SIGKILL));
}

#[test]
fn ranks_of_a_silent_node_that_is_removed_are_dead_before_the_next_attempt() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 3, SHORT_TIMEOUT);
    assert_moves_to_the_spare_node(bed, |bed| {
        bed.stop_agent(2, SIGKILL);
        bed.user().mpictl("node remove n2").succeed();
    });
}

#[test]
fn ranks_that_an_agent_has_forgotten_are_dead_before_the_next_attempt() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, SHORT_TIMEOUT);
    let script = format!("{EXCLUSIVE}; [ $MPICTL_ATTEMPT = 2 ] && exec echo again; {HOLD}");
    let mut run = bed.user().run("--restarts 1").sh(&script).start();
    run.wait_for_output("ready", 1);
    bed.stop_agent(1, SIGKILL);
    std::fs::remove_dir_all(bed.cluster.agent_dir("n1").join("shares")).unwrap();
    bed.start_agent(1);
    let outcome = run.finish();
    assert_eq!((outcome.code, &*outcome.text()), (0, "ready\nagain\n"), "{}", outcome.stderr);
}

#[test]
fn a_shorter_node_timeout_does_not_shorten_the_wait_for_a_lease_that_was_granted() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 3, "--node-timeout 20s");
    assert_moves_to_the_spare_node(bed, |bed| {
        bed.stop_agent(2, SIGKILL);
        bed.cluster.stop_coordinator(SIGKILL);
        bed.cluster.set_options(SHORT_TIMEOUT);
        bed.cluster.start_coordinator();
    });
}

#[test]
fn a_longer_node_timeout_does_not_starve_a_lease_that_was_granted() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 1, "--node-timeout 6s");
    let client = bed.user();
    let job = client.detach("--restarts 1", GATE);
    client.wait_for_state(&job, "RUNNING");
    bed.cluster.stop_coordinator(SIGKILL);
    bed.cluster.set_options("--node-timeout 10m");
    bed.cluster.start_coordinator();
    // The cluster's own clock shows that the lease has passed.
    assert_eq!(client.run("--timeout 9s sleep 600").finish().code, 124);
    sandbox.write("go", "");
    assert_eq!(client.wait_for_state(&job, "FINISHED")["attempt"], 1);
}

#[test]
fn with_no_spare_the_next_attempt_waits_for_the_node_across_a_coordinator_restart() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, SHORT_TIMEOUT);
    let client = bed.user();
    let script =
        format!("{EXCLUSIVE}; echo try $MPICTL_ATTEMPT; [ $MPICTL_ATTEMPT = 2 ] || exec sleep 600");
    let mut run = client.run("--nodes 2 --restarts 1 --queue-timeout 10m").sh(&script).start();
    run.wait_for_output("try 1", 2);
    let job = client.running_job();
    bed.signal_agent(2, SIGSTOP);
    assert_eq!(client.wait_for_state(&job, "PENDING")["attempt"], 2);
    bed.cluster.stop_coordinator(SIGKILL);
    bed.cluster.start_coordinator();
    bed.stop_agent(2, SIGKILL);
    bed.start_agent(2);
    let outcome = run.finish();
    assert_eq!((outcome.code, outcome.text()), (0, "try 1\ntry 1\ntry 2\ntry 2\n".to_owned()));
    assert_eq!(client.mpictl(&format!("logs {job} --rank 1")).succeed(), "try 1\ntry 2\n");
    bed.assert_clean();
}

#[test]
fn the_example_loses_a_node_and_gets_the_right_answer_on_a_spare() {
    let Some(program) = crate::rig::Library::Mpich5.compile("examples/checkpoint.c") else {
        return;
    };
    let sandbox = Sandbox::new();
    let Some(mut bed) = Testbed::in_namespaces(&sandbox, 3, SHORT_TIMEOUT) else { return };
    let options = "--nodes 2 --restarts 1 --checkpoint-dir saved";
    let mut run = bed.user().run(options).arg(program).arg("50").start();
    run.wait_for_output("saved step 10\n", 1);
    bed.cut(2);
    bed.stop_agent(2, SIGKILL);
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    let output = outcome.text();
    assert_mentions(&output, &["rank 1 of 2 starts on node n3", &format!("the sum is {SUM}\n")]);
    assert!(!output.contains("n3 at step 0"), "{output}");
    bed.start_agent(2);
    bed.reconnect(2);
    bed.assert_clean();
}

#[test]
fn the_example_saves_at_its_timeout_and_a_later_job_finishes_the_sum() {
    let Some(program) = checkpoint() else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client().running_with("--checkpoint-dir saved --checkpoint-signal USR1");
    let first = client.run("-n 2 --timeout 8s --grace 10m").arg(program).finish();
    client.assert_failed(&first, 124, "timeout");
    let step = sandbox.read("saved/sum").split(' ').next().unwrap().to_owned();
    assert!(first.text().ends_with(&format!("saved step {step}\n")), "{}", first.text());
    assert_eq!(first.ended().rank(1)["exit_code"], 0);

    let second = client.run("-n 1").arg(program).arg("0").succeed();
    assert_mentions(
        &second,
        &["0 of 1 ", &format!("at step {step}\n"), &format!("sum is {SUM}\n")],
    );
}

//! `--stall-timeout`: which silences end an attempt, and which do not.

use std::io::Read;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::rig::{GATE, Sandbox, assert_mentions, everywhere, is_stopped, wait_until};

/// Waits until a job that starts now, with a longer limit than the caller's, has been ended as stalled.
fn outlast_the_limit(options: &str) {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    client.assert_failed(&client.run(options).words("sleep 600").finish(), 124, "stalled");
}

everywhere! {
    fn a_stalled_attempt_shows_its_stacks_and_is_retried_like_any_failure(client) {
        let run = client.run("-n 2 --stall-timeout 1s --restarts 1 --restart-on any");
        let outcome = run.sh("echo attempt $MPICTL_ATTEMPT; exec sleep 600").finish();
        let ended = client.assert_failed(&outcome, 124, "stalled");
        assert_mentions(ended.message(), &["no rank wrote anything", "1s"]);
        assert_eq!(outcome.text().matches("attempt 2").count(), 2);
        assert_mentions(&outcome.stderr, &["attempt 1 has stalled: ranks 0-1 in ", "attempt 2 has stalled"]);
    }
}

#[test]
fn a_stall_is_not_retried_by_default_and_outlasts_a_node_whose_ranks_have_finished() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let run = client.run("--local-agents 2 -n 2 --stall-timeout 1s --restarts 1");
    let outcome = run.sh("[ $MPICTL_RANK = 0 ] || exec sleep 600").finish();
    assert_eq!(client.assert_failed(&outcome, 124, "stalled").0["attempt"], 1);
    client.run("--stall-timeout 10ms true").finish().assert_refused(&["at least 1s"]);
}

#[test]
fn one_rank_that_writes_keeps_every_node_going() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let rank = format!(
        "[ $MPICTL_RANK = 0 ] || until [ -e go ]; do printf . >&2; sleep 0.1; done; echo ready; {GATE}"
    );
    let mut run = client.run("--local-agents 2 -n 2 --stall-timeout 3s").sh(&rank).start();
    run.wait_for_output("ready", 1);
    outlast_the_limit("--stall-timeout 5s");
    sandbox.write("go", "");
    assert_eq!(run.finish().code, 0);
}

#[test]
fn time_spent_suspended_or_waiting_for_a_reader_does_not_count() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let rank = format!("echo ready; until [ -e go ]; do echo; sleep 0.1; done; {GATE}");
    let mut suspended = client.run("--stall-timeout 3s").sh(&rank).start();
    suspended.wait_for_output("ready", 1);
    suspended.signal(Signal::SIGTSTP);
    wait_until("the client to stop", || is_stopped(suspended.pid()));
    let mut stopped =
        client.run("--stall-timeout 3s").sh(&format!("echo $MPICTL_JOB; {rank}")).start();
    stopped.wait_for_output("ready", 1);
    let job = stopped.stdout().lines().next().unwrap().to_owned();
    client.mpictl(&format!("signal {job} STOP")).succeed();
    let flood = client.run("--stall-timeout 3s head -c 30000000 /dev/zero");
    let mut unread = flood.stdout(Stdio::piped()).start();

    outlast_the_limit("--stall-timeout 6s");
    sandbox.write("go", "");
    suspended.signal(Signal::SIGCONT);
    assert_eq!(suspended.finish().code, 0);
    client.mpictl(&format!("signal {job} CONT")).succeed();
    assert_eq!(stopped.finish().code, 0);
    assert_eq!(unread.take_stdout().read_to_end(&mut Vec::new()).unwrap(), 30_000_000);
    assert_eq!(unread.finish().code, 0);
}

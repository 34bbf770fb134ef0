//! Tests that a job leaves all of its results or none, whatever happens in the middle of their commit.

use nix::sys::signal::{Signal, kill};

use super::shell;
use crate::rig::{GATE, HalfCommit, Sandbox, Testbed, assert_mentions, everywhere};

const OUT: &str = "--stage-out OUT=out/{rank}";

type Fault<'a> = &'a dyn Fn(&HalfCommit);

fn half_commit(bed: &Testbed, options: &str) -> HalfCommit {
    let user = bed.user();
    HalfCommit::start(bed, user.run(OUT).words(options), || user.sandbox.path("out/0").exists())
}

/// Lists all that lies beneath `out`, with hidden names.
fn listing(sandbox: &Sandbox) -> String {
    shell(sandbox, "echo -n $(find out -mindepth 1 -printf '%P\\n' | sort)")
}

#[test]
fn a_signal_a_kill_or_a_dead_shepherd_undoes_the_commit() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "");
    let terminate = |held: &HalfCommit| held.run.signal(Signal::SIGTERM);
    let terminate_twice = |held: &HalfCommit| {
        terminate(held);
        HalfCommit::wait_until_stopping(&bed);
        terminate(held);
    };
    let faults: [(Fault, _, _); 3] = [
        (&terminate, 143, "killed"),
        (&terminate_twice, 143, "killed"),
        (&|held| kill(held.shepherds[0], Signal::SIGKILL).unwrap(), 125, "internal"),
    ];
    for (fault, code, reason) in faults {
        let held = half_commit(&bed, "");
        fault(&held);
        HalfCommit::wait_until_stopping(&bed);
        held.resume().ended().assert_is(code, reason);
        assert_eq!(listing(&sandbox), "");
    }
    half_commit(&bed, "").kill(&bed).ended().assert_is(143, "killed");
    assert_eq!(listing(&sandbox), "");
}

#[test]
fn a_run_that_leaves_without_an_answer_undoes_the_commit() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "");
    let HalfCommit { run, shepherds } = half_commit(&bed, "");
    bed.signal_coordinator(Signal::SIGSTOP);
    run.signal(Signal::SIGINT);
    run.signal(Signal::SIGTERM);
    let outcome = run.finish();
    bed.signal_coordinator(Signal::SIGCONT);
    kill(shepherds[1], Signal::SIGCONT).unwrap();
    assert_mentions(&outcome.stderr, &["without an answer"]);
    assert_ne!(outcome.code, 0);
    assert_eq!(listing(&sandbox), "");
}

#[test]
fn a_restarted_coordinator_finishes_the_commit_and_another_run_does_not_disturb_it() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "");
    let held = half_commit(&bed, "");
    sandbox.client().run(OUT).words("-n 2 true").finish().assert_refused(&["already exists"]);
    bed.cluster.stop_coordinator(Signal::SIGKILL);
    bed.cluster.start_coordinator();
    assert_eq!(held.resume().code, 0);
    assert_eq!(listing(&sandbox), "0 0/1 1 1/1");
}

#[test]
fn the_attempt_after_a_lost_node_replaces_what_was_committed() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 0, "");
    (1..=3).for_each(|node| bed.start_stateless_agent(node));
    let held = half_commit(&bed, "--restarts 1");
    bed.stop_agent(1, Signal::SIGTERM);
    HalfCommit::wait_until_stopping(&bed);
    assert_eq!(held.resume().code, 0);
    assert_eq!(listing(&sandbox), "0 0/2 1 1/2");
}

#[test]
fn the_next_run_undoes_the_commit_of_a_killed_one_but_keeps_what_a_user_added() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "");
    let abandon = || {
        let held = half_commit(&bed, "");
        held.run.signal(Signal::SIGKILL);
        assert_eq!(held.kill(&bed).code, 137);
    };
    let next = || sandbox.client().run(OUT).words("touch {OUT}/next").finish();
    abandon();
    next().success();
    assert_eq!(listing(&sandbox), "0 0/next");

    shell(&sandbox, "rm -r out");
    abandon();
    sandbox.write("out/0/notes", "mine");
    next().assert_refused(&["out/0", "has changed"]);
    assert_eq!(listing(&sandbox), "0 0/1 0/notes");
}

everywhere! {
    fn a_rename_that_fails_undoes_those_before_it(client) {
        let sandbox = client.sandbox;
        let script = format!("touch {{OUT}}/f; echo ready; {GATE}");
        let mut run = client.run(OUT).words("-n 4").sh(&script).start();
        run.wait_for_output("ready", 4);
        shell(sandbox, "mkdir -p out/3; touch out/3/f go");
        let ended = run.finish().ended();
        ended.assert_is(125, "staging");
        assert_mentions(ended.message(), &["out/3: it already exists", "still in"]);
        assert_eq!(listing(sandbox), "3 3/f");
    }
}

//! A job that loses one of its two nodes, goes on, and grows again when its provider brings another.

use nix::sys::signal::Signal;

use super::{Invocation, Outcome, assert_mentions, wait_until};

/// Runs that job, and stops it once it has two nodes again. `lose_node` must kill one of its agents. Each
/// rank first runs the command in its variable `FIRST`, if it has one.
#[track_caller]
pub fn lose_a_node_and_grow_back(run: Invocation<'_>, lose_node: impl FnOnce()) -> Outcome {
    let run = run.words("--nodes 1:2 --on-rank-failure continue --grow-after 1s");
    let mut run = run.sh(r#"eval "$FIRST"; echo size $MPICTL_SIZE; exec sleep 600"#).start();
    run.wait_for_output("size 2", 2);
    lose_node();
    wait_until("the loss", || run.stderr().contains("; going on without rank "));
    run.wait_for_output("size 2", 4);
    run.signal(Signal::SIGTERM);
    let outcome = run.finish();
    assert_eq!(outcome.code, 143, "{}", outcome.stderr);
    assert_mentions(&outcome.stderr, &["the job has 1 node, and can have 2"]);
    outcome
}

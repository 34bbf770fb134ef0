//! With `--stage-out-on always`, a job that fails leaves what its ranks wrote, marked as partial.

use nix::sys::signal::{Signal, kill};

use super::files_in;
use crate::rig::{HOLD, HalfCommit, Sandbox, Testbed, assert_mentions, everywhere};

const ALWAYS: &str = "-n 2 --stage-out-on always --stage-out";
/// Each rank writes a file, and goes on once both have.
const WRITE: &str =
    "echo $MPICTL_ATTEMPT > {OUT}/$MPICTL_RANK; touch wrote$MPICTL_ATTEMPT$MPICTL_RANK
    until [ -e wrote${MPICTL_ATTEMPT}0 -a -e wrote${MPICTL_ATTEMPT}1 ]; do sleep 0.05; done";

everywhere! {
    fn the_last_attempt_of_a_failed_job_is_uploaded(client) {
        let run = client.run(ALWAYS).words("OUT=failed --restarts 1 --restart-on any");
        let outcome = run.sh(&format!("{WRITE}; [ $MPICTL_RANK = 1 ] && exit 3; exec sleep 600")).finish();
        assert_eq!(client.assert_failed(&outcome, 3, "rank_exit").0["partial_results"], true);
        assert_mentions(&outcome.stderr, &["marks it as partial"]);
        assert_eq!(files_in(client.sandbox, "work/failed"), ["0", "1", "_PARTIAL"]);
        assert_eq!(client.sandbox.read("failed/0"), "2\n");
        client.sandbox.assert_nothing_left();
    }

    fn only_a_job_that_does_not_finish_marks_its_results(client) {
        let sandbox = client.sandbox;
        let late = client.run(ALWAYS).words("OUT=late/{rank} --timeout 1s").sh(HOLD).finish();
        client.assert_failed(&late, 124, "timeout");
        assert_eq!(files_in(sandbox, "work/late"), ["0/_PARTIAL", "1/_PARTIAL"]);

        let script = "trap 'echo > {OUT}/$MPICTL_RANK; exit' INT; echo ready; while :; do sleep 0.05; done";
        let mut run = client.run(ALWAYS).arg("OUT=killed").sh(script).start();
        run.wait_for_output("ready", 2);
        run.signal(Signal::SIGINT);
        client.assert_failed(&run.finish(), 130, "killed");
        assert_eq!(files_in(sandbox, "work/killed"), ["0", "1", "_PARTIAL"]);

        let whole = client.run(ALWAYS).arg("OUT=whole").sh(WRITE).finish();
        assert_eq!((whole.code, &whole.ended().0["partial_results"]), (0, &false.into()));
        assert_eq!(files_in(sandbox, "work/whole"), ["0", "1"]);
        sandbox.assert_nothing_left();
    }
}

#[test]
fn the_nodes_that_remain_upload_their_part() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 2, "");
    let mut run =
        bed.user().run(ALWAYS).words("OUT=out --nodes 2").sh(&format!("{WRITE}; {HOLD}")).start();
    run.wait_for_output("ready", 2);
    bed.stop_agent(1, Signal::SIGTERM);
    bed.user().assert_failed(&run.finish(), 125, "node_lost");
    assert_eq!(files_in(&sandbox, "work/out"), ["1", "_PARTIAL"]);
}

#[test]
fn a_node_that_drops_out_of_the_commit_leaves_no_result() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "");
    let run = bed.user().run("--stage-out-on always --stage-out OUT=out/{rank}");
    let held = HalfCommit::start(&bed, run, || sandbox.path("out/0").exists());
    kill(held.shepherds[1], Signal::SIGKILL).unwrap();
    let outcome = held.run.finish();
    assert_eq!(outcome.code, 125);
    assert_mentions(&outcome.stderr, &["no partial results"]);
    assert!(files_in(&sandbox, "work/out").is_empty());
}

#[test]
fn nothing_is_uploaded_of_a_job_that_never_ran_or_is_killed_at_once() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    assert_eq!(client.run(ALWAYS).words("OUT=out /absent").finish().code, 127);
    let mut run = client.run(ALWAYS).arg("OUT=out").sh(HOLD).start();
    run.wait_for_output("ready", 2);
    client.mpictl("kill --now").arg(client.running_job()).finish();
    assert_eq!((run.finish().code, sandbox.path("out").exists()), (143, false));
    sandbox.assert_nothing_left();
}

//! Tests `--stage-out` to the submitting host.

use nix::sys::signal::Signal;

use super::{files_in, shell};
use crate::rig::programs::pmi_client;
use crate::rig::{GATE, Sandbox, assert_mentions, everywhere, noise};

everywhere! {
    fn results_are_in_place_when_the_job_has_finished(client) {
        let sandbox = client.sandbox;
        sandbox.write("noise", noise(1_300_000));
        let script = "cp noise {ALL}/$MPICTL_RANK; mkdir -p {ALL}/empty $MPICTL_PATH_OWN/d
            [ $MPICTL_RANK = 3 ] || echo $MPICTL_RANK > {OWN}/d/f; : > {OWN}/x; chmod 700 {OWN}/x";
        let options = "-n 4 --stage-out ALL=all/ --stage-out OWN=new/rank-{rank}";
        let outcome = client.run(options).sh(script).finish();
        assert_eq!((outcome.success().as_str(), &outcome.ended().0["state"]), ("", &"FINISHED".into()));
        shell(sandbox, "for f in 0 1 2 3; do cmp noise all/$f; done; test -d all/empty -a -x new/rank-3/x");
        assert_eq!(sandbox.read("new/rank-2/d/f"), "2\n");
        assert_eq!(shell(sandbox, "echo $(ls -A . new)"), ".: all new noise new: rank-0 rank-1 rank-2 rank-3\n");
        sandbox.assert_nothing_left();
    }

    fn a_destination_that_cannot_be_made_is_refused_before_the_job_starts(client) {
        shell(client.sandbox, "mkdir there out-1; touch plain");
        for (uri, mentions) in [
            ("there", ["there", "already exists"]),
            ("out-{rank}", ["out-1", "already exists"]),
            ("plain/a/b", ["plain/a/b", "not a directory"]),
        ] {
            let outcome = client.run(&format!("-n 2 --stage-out OUT={uri} echo started")).finish();
            assert_mentions(client.assert_failed(&outcome, 125, "staging").message(), &mentions);
            assert_eq!(outcome.text(), "");
        }
    }

    fn a_job_that_fails_uploads_nothing(client) {
        let run = || client.run("-n 2 --stage-out OUT=out-{rank}");
        let outcome = run().sh("touch {OUT}/f; exit $MPICTL_RANK").finish();
        client.assert_failed(&outcome, 1, "rank_exit");
        let outcome = run().arg(pmi_client()).words("init barrier finalize 1:exit=5").finish();
        client.assert_failed(&outcome, 5, "rank_exit");
        let mut held = run().sh("touch {OUT}/f; echo ready; [ $MPICTL_RANK = 0 ] || exec sleep 600").start();
        held.wait_for_output("ready", 2);
        held.signal(Signal::SIGINT);
        client.assert_failed(&held.finish(), 130, "killed");
        assert_eq!(shell(client.sandbox, "ls -A"), "");
    }

    fn a_failed_upload_overwrites_nothing_and_says_where_the_result_is(client) {
        let sandbox = client.sandbox;
        let script = format!("echo ready; echo dear > {{OUT}}/$MPICTL_RANK; {GATE}");
        let mut run = client.run("-n 2 --stage-out OUT=out").sh(&script).start();
        run.wait_for_output("ready", 2);
        shell(sandbox, "mkdir out; touch go");
        let ended = run.finish().ended();
        ended.assert_is(125, "staging");
        assert_mentions(ended.message(), &["/work/out: it already exists"]);
        let kept = ended.message().split(" still in ").nth(1).unwrap().split(',').next().unwrap();
        assert_eq!(shell(sandbox, &format!("cat {kept}/OUT/0; stat -c %a {kept}")), "dear\n700\n");
        assert_eq!(shell(sandbox, "cat ../tmp/mpictl-results-*/OUT/*; ls -A"), "dear\ndear\ngo\nout\n");
        assert!(files_in(sandbox, "work/out").is_empty());
        shell(sandbox, "rm -r ../tmp/mpictl-results-*");
        sandbox.assert_nothing_left();
    }
}

#[test]
fn two_nodes_may_not_write_the_same_file() {
    let sandbox = Sandbox::new();
    let run = sandbox.client().run("--local-agents 2 --stage-out OUT=out");
    let ended = run.sh("hostname > {OUT}/same").finish().ended();
    ended.assert_is(125, "staging");
    assert_mentions(ended.message(), &["out/same", "more than one node", "{rank}"]);
    assert_eq!(shell(&sandbox, "ls -A"), "");
    assert_eq!(files_in(&sandbox, "tmp").len(), 2);
}

#[test]
fn only_the_last_attempt_gives_the_result() {
    let sandbox = Sandbox::new();
    sandbox.write("seed", "s");
    let run = sandbox.client().run("--restarts 1 --restart-on any --file seed --stage-out OUT=out");
    let script =
        "echo $MPICTL_ATTEMPT >> seed; cp seed {OUT}/$MPICTL_ATTEMPT; [ $MPICTL_ATTEMPT = 2 ]";
    assert_eq!(run.sh(script).finish().code, 0);
    assert_eq!(files_in(&sandbox, "work/out"), ["2"]);
    assert_eq!(sandbox.read("out/2"), "s2\n");
}

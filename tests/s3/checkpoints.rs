//! Checkpoints in S3: what is saved, when, and what the next attempt starts with.

use nix::sys::signal::Signal;

use crate::bucket::Bucket;
use crate::rig::{GATE, Library, Testbed, assert_mentions, wait_until};

const OPTION: &str = "--checkpoint-dir s3://@/saved";
/// Goes to the checkpoint directory, and defines `save TEXT NAME`, which renames a file into place.
const PRELUDE: &str = "work=$PWD; cd $MPICTL_CHECKPOINT_DIR; save() { echo $1 > new; mv new $2; }";

#[test]
fn the_example_loses_a_node_and_resumes_on_another_with_the_right_sum() {
    let (Some(bucket), Some(program)) =
        (Bucket::new(), Library::Mpich5.compile("examples/checkpoint.c"))
    else {
        return;
    };
    let mut bed = Testbed::on_loopback(&bucket.sandbox, 3, "--node-timeout 5s");
    let user = bed.user();
    let run =
        bucket.run(&user, OPTION).words("--nodes 2 --restarts 1").arg(program).arg("100").start();
    wait_until("a checkpoint", || bucket.get("saved/sum").is_some());
    let job = user.running_job();
    wait_until("its age", || {
        user.mpictl("status").arg(&job).succeed().contains("last checkpoint was uploaded")
    });
    bed.stop_agent(1, Signal::SIGTERM);

    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    let text = outcome.text();
    assert_mentions(
        &text,
        &["rank 1 of 2 starts on node n3 at step", "the sum is 333333833333500000"],
    );
    assert_eq!(text.matches("at step 0\n").count(), 2, "{text}");
    assert!(outcome.ended().0["checkpoint_saved_at"].is_string());
    assert_eq!(bucket.keys(), "saved/sum");
}

#[test]
fn renames_and_removals_at_any_depth_are_saved_while_the_job_runs() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client();
    bucket.put("saved/old/a", "restored\n");
    bucket.put("saved/kept", "kept\n");
    let script = format!(
        "{PRELUDE}; cat old/a; exec 3> unfinished; mkdir -p s1/deep; save 1 s1/deep/f
        mkdir draft; echo 2 > draft/f; mv draft s2; save 3 s2/g; rm -r old; save s2 latest; cd $work; {GATE}"
    );
    let job = bucket.run(&client, OPTION).sh(&script).start();
    wait_until("the last changes", || {
        bucket.get("saved/latest").is_some() && bucket.get("saved/old/a").is_none()
    });
    assert_eq!(bucket.keys(), "saved/kept saved/latest saved/s1/deep/f saved/s2/f saved/s2/g");
    bucket.sandbox.write("go", "");
    assert_eq!(job.finish().success(), "restored\n");
    let again = bucket.run(&client, OPTION).words("--local-agents 2");
    assert_eq!(
        again.sh(&format!("{PRELUDE}; echo $(cat s*/[fg] s1/*/f unfinished)")).succeed(),
        "2 3 1\n".repeat(2)
    );
    bucket.sandbox.assert_nothing_left();
}

#[test]
fn a_directory_that_is_emptied_as_its_ranks_die_stays_saved() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client();
    bucket.put("saved/sum", "1\n");
    let emptied =
        |end| bucket.run(&client, OPTION).sh(&format!("{PRELUDE}; rm sum; {end}")).finish();
    assert_eq!((emptied("kill -KILL $$").code, bucket.keys().as_str()), (137, "saved/sum"));
    assert_eq!((emptied("true").code, bucket.keys().as_str()), (0, ""));
}

#[test]
fn what_remains_at_the_end_is_saved_unless_it_may_be_half_written() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client();
    let hold = "echo ready; while :; do sleep 0.05; done";
    let open = "exec 3> open; echo half >&3";
    for (case, (script, expected)) in [
        // It is killed at the end of the grace.
        (format!("trap 'echo > last; sleep 0.1; echo handled' TERM; {open}; {hold}"), "last"),
        (format!("trap 'echo > last; echo handled; exit 143' TERM; {open}; {hold}"), "last"),
        (format!("trap 'echo > cut; save 1 last; echo handled; exit 1' TERM; {hold}"), "last"),
        (
            format!("trap 'echo > cut; save 1 last; echo handled; kill -KILL $$' TERM; {hold}"),
            "last",
        ),
        (format!("save 1 last; {open}; echo ready handled; exit 1"), "last"),
        ("echo > last; echo ready handled".to_owned(), "last"),
    ]
    .into_iter()
    .enumerate()
    {
        bucket.put(&format!("saved{case}/open"), "whole");
        let run = bucket.run(&client, &format!("{OPTION}{case} --grace 3s"));
        let mut job = run.sh(&format!("{PRELUDE}; {script}")).start();
        job.wait_for_output("ready", 1);
        if script.starts_with("trap") {
            job.signal(Signal::SIGTERM);
        }
        let outcome = job.finish();
        assert_mentions(&outcome.text(), &["handled"]);
        assert!(
            bucket.keys().ends_with(&format!("saved{case}/{expected} saved{case}/open")),
            "{script}"
        );
        assert_eq!(bucket.get(&format!("saved{case}/open")).unwrap(), "whole", "{script}");
        assert_eq!(bucket.get(&format!("saved{case}/cut")), None);
        assert_eq!(outcome.stderr.contains("may be half-written"), case < 5, "{}", outcome.stderr);
    }
}

#[test]
fn each_attempt_has_the_files_of_all_nodes_and_results_follow_the_last_save() {
    let Some(bucket) = Bucket::new() else { return };
    let options = "--local-agents 2 --restarts 1 --restart-on any --stage-out OUT=s3://@/out";
    let script = format!(
        "{PRELUDE}; [ $MPICTL_ATTEMPT = 2 ] && exec cat rank* > {{OUT}}/$MPICTL_RANK
        save $MPICTL_RANK rank$MPICTL_RANK; [ $MPICTL_RANK = 1 ] && touch $work/go && exec sleep 600
        cd $work; {GATE}; exit 1"
    );
    let run = bucket.run(&bucket.sandbox.client(), &format!("{OPTION} {options}"));
    assert_eq!(run.sh(&script).finish().code, 0);
    assert_eq!(["out/0", "out/1"].map(|key| bucket.get(key).unwrap()), ["0\n1\n"; 2]);
}

#[test]
fn results_outlast_checkpoints_that_cannot_be_saved() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client();
    // S3 has no key for this name.
    let script =
        format!("{PRELUDE}; save 1 $(printf 'a\\377'); echo made > ${{MPICTL_PATH_OUT:-$work}}/f");
    let ended = bucket.run(&client, OPTION).sh(&script).finish().ended();
    ended.assert_is(125, "staging");
    assert_mentions(ended.message(), &["checkpoint", "must be UTF-8"]);
    let outcome = bucket.run(&client, OPTION).words("--stage-out OUT=out").sh(&script).finish();
    assert_eq!((outcome.code, bucket.sandbox.read("out/f").as_str()), (0, "made\n"));
    assert_mentions(&outcome.stderr, &["must be UTF-8"]);
    let inside =
        bucket.run(&client, OPTION).arg(format!("--stage-out=OUT=s3://{}/saved/out", bucket.name));
    assert_mentions(inside.arg("true").finish().refusal(2), &["outside --checkpoint-dir"]);
}

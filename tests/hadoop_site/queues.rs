//! Jobs that compete for queues, labels and GPUs.

use crate::edge_node::{CLUSTER, EdgeNode};
use crate::of_site;
use crate::rig::{HOLD, assert_mentions, wait_until};

#[test]
fn two_jobs_that_each_hold_a_part_of_the_queue_both_finish() {
    let _alone = CLUSTER.write().unwrap_or_else(|poisoned| poisoned.into_inner());
    let Some(edge) = of_site(EdgeNode::unshared()) else { return };
    // With two more masters the queue is full. Then four containers come free, and each job needs three.
    let blocker = edge.detach("--set yarn.queue=fair --set yarn.rank-memory=2816M", HOLD);
    wait_until("the queue to be taken", || edge.status(&blocker)["state"] == "RUNNING");
    let runs = [(); 2].map(|()| {
        edge.run("-n 3 --set yarn.queue=fair --set yarn.gather-timeout=3s echo ran").start()
    });
    wait_until("both to ask", || runs.iter().all(|run| run.stderr().contains("0 of 3 containers")));
    edge.mpictl("kill").arg(blocker).succeed();
    let outcomes = runs.map(|run| run.finish());
    for outcome in &outcomes {
        assert_eq!((outcome.code, outcome.text()), (0, "ran\n".repeat(3)), "{}", outcome.stderr);
    }
    let said = outcomes.map(|outcome| outcome.stderr).concat();
    assert_mentions(&said, &["of 3 containers back"]);
}

#[test]
fn what_the_limit_for_one_user_can_never_grant_is_refused_and_the_most_that_it_can_runs() {
    let Some(edge) = of_site(EdgeNode::new()) else { return };
    let refused = edge.run("-n 3 --set yarn.queue=narrow true").finish();
    edge.assert_failed(&refused, 125, "unschedulable", &["user-limit-factor of 1", "past 2 GiB"]);
    assert!(edge.application().is_none());
    let mapped = edge.run("-n 3 --name mapped true").finish();
    edge.assert_failed(&mapped, 125, "unschedulable", &["user-limit-factor of 1"]);
    edge.assert_ended("KILLED");
    assert_eq!(edge.run("-n 2 --set yarn.queue=root.narrow true").finish().code, 0);
}

#[test]
fn a_label_leads_to_its_host_whose_gpus_only_the_server_knows_of() {
    let Some(edge) = of_site(EdgeNode::new()) else { return };
    for options in ["--set yarn.node-label=big", "--constraint label=big"] {
        let outcome =
            edge.run(options).words("-n 2 --gpus-per-rank 1").sh("echo ${MPICTL_NODE%-*}").finish();
        assert_eq!(
            (outcome.code, outcome.text()),
            (0, "127.0.0.4\n".repeat(2)),
            "{}",
            outcome.stderr
        );
    }
    let more = edge.run("--set yarn.node-label=big --gpus-per-rank 3 true").finish();
    edge.assert_failed(&more, 125, "unschedulable", &["needs 3 GPUs", "largest has 2"]);
}

#[test]
fn a_preempted_job_is_warned_saves_its_checkpoint_and_resumes() {
    let _alone = CLUSTER.write().unwrap_or_else(|poisoned| poisoned.into_inner());
    let Some(edge) = of_site(EdgeNode::unshared()) else { return };
    let script = r#"cd $MPICTL_CHECKPOINT_DIR; [ $MPICTL_ATTEMPT = 2 ] && exec cat 0 1
        trap 'echo warned > new; mv new $MPICTL_RANK; exit' USR1; echo ready; while :; do sleep 0.1; done"#;
    let options = format!(
        "-n 2 --set yarn.rank-memory=6912M --restarts 1 --checkpoint-signal USR1 --checkpoint-dir hdfs:///tmp/p{}",
        fastrand::u64(..)
    );
    let mut large = edge.run(&options).sh(script).start();
    large.wait_for_output("ready", 2);
    let urgent = edge.run("--set yarn.queue=urgent --set yarn.rank-memory=2G true").finish();
    assert_eq!(urgent.code, 0, "{}", urgent.stderr);
    let outcome = large.finish();
    assert_eq!(
        (outcome.code, outcome.text().matches("warned").count()),
        (0, 4),
        "{}",
        outcome.stderr
    );
    assert_mentions(&outcome.stderr, &["YARN preempted its container", "starting attempt 2"]);
}

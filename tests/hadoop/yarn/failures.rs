//! Each way of failing has its exit code and its words, and leaves nothing on the cluster.

use nix::sys::signal::Signal;

use super::edge_node::EdgeNode;
use super::unstartable;
use crate::rig::{HOLD, assert_mentions, wait_until};

#[test]
fn a_failing_rank_decides_the_code_here_and_after_the_application_has_ended() {
    let Some(edge) = EdgeNode::new() else { return };
    let outcome = edge.run("-n 2").sh("[ $MPICTL_RANK = 1 ] && exit 3; exec sleep 600").finish();
    edge.assert_failed(&outcome, 3, "rank_exit", &["rank 1 on node 127.0.0."]);
    assert_mentions(&edge.assert_ended("FAILED").diagnostics, &["exited with code 3"]);
    let asked = edge
        .mpictl("wait")
        .arg(edge.application_id())
        .env("XDG_STATE_HOME", "/nonexistent")
        .finish();
    assert_mentions(asked.refusal(3), &["exited with code 3"]);
}

#[test]
fn a_container_that_yarn_kills_for_memory_is_named_with_the_remedy() {
    let Some(edge) = EdgeNode::new() else { return };
    // YARN looks at virtual memory first, which counts the large debug binary once for each process.
    // The container is big enough that only its physical limit is passed.
    let hog =
        "[ $MPICTL_RANK = 0 ] && exec sleep 600; { head -c 560M /dev/zero; sleep 600; } | tail";
    let outcome = edge.run("-n 2 --set yarn.rank-memory=256M").sh(hog).finish();
    edge.assert_failed(
        &outcome,
        125,
        "node_lost",
        &["using too much memory", "--mem-per-rank", "physical memory"],
    );
    edge.assert_ended("FAILED");
}

#[test]
fn a_killed_application_master_with_one_attempt_ends_the_run() {
    let Some(edge) = EdgeNode::new() else { return };
    let mut run = edge.run("-n 2 --set yarn.master-attempts=1").sh(HOLD).start();
    run.wait_for_output("ready", 2);
    let waiting = edge.mpictl("wait").arg(edge.application_id()).start();
    edge.kill_container("yarn-master");
    assert_mentions(waiting.finish().refusal(125), &["ApplicationMaster"]);
    edge.assert_failed(&run.finish(), 125, "node_lost", &["ApplicationMaster", "SIGKILL"]);
    edge.assert_ended("FAILED");
    assert_eq!(
        edge.container_logs().iter().filter(|(_, text)| text.contains(" yarn-master ")).count(),
        1
    );
}

#[test]
fn a_master_that_cannot_start_shows_its_stderr() {
    let Some(edge) = EdgeNode::new() else { return };
    edge.sandbox.write("broken", "#!/bin/sh\necho \"version GLIBC_9 not found\" >&2; exit 1\n");
    let outcome = edge.run("--set yarn.binary=broken true").finish();
    edge.assert_failed(&outcome, 125, "node_lost", &["exit status 1", "GLIBC_9 not found"]);
    edge.assert_ended("FAILED");
}

#[test]
fn an_agent_that_cannot_start_shows_its_stderr() {
    let Some(edge) = EdgeNode::new() else { return };
    let binary = env!("CARGO_BIN_EXE_mpictl");
    edge.sandbox.write(
        "broken",
        format!("#!/bin/sh\n[ $1 = yarn-master ] && exec {binary} $1\necho no luck >&2; exit 9\n"),
    );
    let outcome = edge.run("--set yarn.binary=broken true").finish();
    edge.assert_failed(
        &outcome,
        125,
        "node_lost",
        &["before its agent started", "exit status 9", "no luck"],
    );
    edge.assert_ended("FAILED");
}

#[test]
fn a_master_that_needs_a_newer_glibc_is_explained_with_its_remedy() {
    let Some(edge) = EdgeNode::new() else { return };
    let binary = unstartable::needing_newer_glibc(&edge.sandbox);
    let outcome = edge.run(&format!("--set yarn.binary={} true", binary.path.display())).finish();
    edge.assert_failed(&outcome, 125, "node_lost", binary.mentions);
    edge.assert_ended("FAILED");
}

#[test]
fn a_worker_that_lacks_a_library_is_explained_with_its_remedy() {
    let Some(edge) = EdgeNode::new() else { return };
    let (good, bad) = (env!("CARGO_BIN_EXE_mpictl"), unstartable::lacking_a_library(&edge.sandbox));
    // The loader's complaint names the program by its first argument.
    let worker = format!("exec -a ./mpictl {}", bad.path.display());
    edge.sandbox.write(
        "broken",
        format!("#!/bin/bash\n[ $1 = yarn-master ] && exec {good} $1\n{worker}\n"),
    );
    let outcome = edge.run("--set yarn.binary=broken true").finish();
    edge.assert_failed(&outcome, 125, "node_lost", bad.mentions);
    crate::rig::assert_mentions(&outcome.stderr, &["before its agent started", "libq.so.6"]);
    edge.assert_ended("FAILED");
}

#[test]
fn ctrl_c_reaches_the_ranks() {
    let Some(edge) = EdgeNode::new() else { return };
    let mut run = edge
        .run("")
        .sh("trap 'echo caught; exit' INT; echo ready; while :; do sleep 0.1; done")
        .start();
    run.wait_for_output("ready", 1);
    run.signal(Signal::SIGINT);
    let outcome = run.finish();
    assert_eq!(outcome.text(), "ready\ncaught\n");
    edge.assert_failed(&outcome, 130, "killed", &["SIGINT"]);
    edge.assert_ended("KILLED");
}

#[test]
fn ctrl_c_before_the_master_is_up_kills_the_application() {
    let Some(edge) = EdgeNode::new() else { return };
    edge.sandbox.write("slow", "#!/bin/sh\nexec sleep 600\n");
    let run = edge.run("--set yarn.binary=slow true").start();
    wait_until("the phase to be shown", || run.stderr().contains("is ACCEPTED"));
    run.signal(Signal::SIGINT);
    edge.assert_failed(&run.finish(), 130, "killed", &["before it started"]);
    edge.assert_ended("KILLED");
}

#[test]
fn a_wait_for_containers_shows_the_count_and_gives_everything_back() {
    let Some(edge) = EdgeNode::new() else { return };
    let outcome = edge.run("-n 4 --distinct-hosts --queue-timeout 30s true").finish();
    edge.assert_failed(&outcome, 125, "unschedulable", &["--queue-timeout", "3 of 4 containers"]);
    edge.assert_ended("FAILED");
}

#[test]
fn what_can_never_run_is_refused_before_anything_is_staged() {
    let Some(edge) = EdgeNode::new() else { return };
    let large = edge.run("--mem-per-rank 64G true").finish();
    edge.assert_failed(&large, 125, "unschedulable", &["can never fit", "largest has 8 GiB"]);
    let gpus = edge.run("--gpus-per-rank 1 true").finish();
    edge.assert_failed(&gpus, 125, "unschedulable", &["needs 1 GPU", "largest has 0"]);
    let many = edge.run("-n 24 true").finish();
    edge.assert_failed(
        &many,
        125,
        "unschedulable",
        &["take 25 GiB, and its queue may have 24 GiB"],
    );
    let unknown = edge.mpictl("run --on yarn --set yarn.qeue=a true").finish();
    assert_mentions(unknown.refusal(2), &["yarn.qeue", "yarn.queue"]);
    let unset = edge
        .run("--set yarn.classpath=/none/*:/none/etc true")
        .env("HADOOP_CONF_DIR", "/nowhere")
        .finish();
    edge.assert_failed(&unset, 125, "internal", &["no yarn-site.xml in /nowhere, /none/etc"]);
    let missing = edge.run("true").env("HADOOP_HOME", "/nowhere").finish();
    edge.assert_failed(&missing, 125, "internal", &["cannot find Hadoop", "HADOOP_HOME"]);
    let broken = edge.settings_with("yarn-site.xml", "<property>");
    let broken = edge.run("true").env("HADOOP_CONF_DIR", broken).finish();
    edge.assert_failed(&broken, 125, "internal", &["/conf/yarn-site.xml:", "mend this file"]);
    assert!(edge.application().is_none());
}

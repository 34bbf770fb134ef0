//! Pods, coordinators and clients that go away while a job runs.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::namespace::{COORDINATOR, Namespace, WORKERS};
use crate::rig::regrowth::lose_a_node_and_grow_back;
use crate::rig::{self, Sandbox, assert_mentions, wait_until};

fn evict(namespace: &Namespace<'_>, pod: &str) {
    let eviction =
        json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod } });
    let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", namespace.name);
    namespace.kubectl("create --filename - --raw").arg(path).input(eviction.to_string()).succeed();
}

#[test]
fn restarts_replace_a_deleted_and_an_evicted_pod_after_a_checkpoint_signal() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let rank = "trap 'sleep 1; echo saved; exit' USR2; echo attempt $MPICTL_ATTEMPT; while :; do sleep 0.1; done";
    let mut run =
        namespace.client.run("-n 2 --restarts 2 --checkpoint-signal USR2").sh(rank).start();
    run.wait_for_output("attempt 1", 2);
    let job = namespace.pod_name(WORKERS).strip_suffix("-1").unwrap().to_owned();
    namespace.kubectl(&format!("delete pod {job}-1 --wait=false")).succeed();
    run.wait_for_output("attempt 2", 2);
    evict(&namespace, &format!("{job}-3"));
    run.wait_for_output("attempt 3", 2);
    assert_eq!(run.stdout().matches("saved").count(), 4);
    evict(&namespace, &format!("{job}-2"));
    let outcome = run.finish();
    assert_mentions(&outcome.stderr, &[&format!("node {job}-1 was lost: its pod was deleted")]);
    let verdict = namespace.assert_failed(&outcome, 125, "node_lost");
    assert_mentions(&verdict, &[&format!("node {job}-2 was lost: its pod was evicted")]);
}

#[test]
fn a_job_goes_on_without_a_pod_and_grows_into_another() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    lose_a_node_and_grow_back(namespace.client.run(""), || {
        namespace
            .kubectl(&format!("exec {} --", namespace.pod_name(WORKERS)))
            .sh("kill -9 -1")
            .finish();
    });
    namespace.assert_nothing_left();
}

/// A kubelet whose node shuts down sends the signal, and shows nothing in the API until the pod has ended.
#[test]
fn a_worker_that_is_stopped_with_no_word_in_the_api_gets_its_checkpoint_signal() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let rank = "trap 'echo saved; exit' USR2; echo attempt $MPICTL_ATTEMPT; while [ $MPICTL_ATTEMPT = 1 ]; do sleep 0.1; done";
    let mut run = namespace.client.run("--restarts 1 --checkpoint-signal USR2").sh(rank).start();
    run.wait_for_output("attempt 1", 1);
    namespace.kubectl(&format!("exec {} --", namespace.pod_name(WORKERS))).sh("kill 1").finish();
    let outcome = run.finish();
    assert_eq!(namespace.assert_finished(&outcome), ["attempt 1", "attempt 2", "saved"]);
    assert_mentions(&outcome.stderr, &["was lost: its agent was told to stop"]);
}

#[test]
fn the_kernels_kill_for_the_pods_memory_is_named() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let small = "--set kubernetes.rank-memory=32M --set kubernetes.overhead=96M";
    // With no --mem-per-rank, only the pod's limit holds the rank.
    // The second attempt runs in the same pod, and decides the reason.
    let outcome =
        namespace.client.run(small).words("--restarts 1 --restart-on any tail /dev/zero").finish();
    assert_mentions(
        &namespace.assert_failed(&outcome, 137, "oom"),
        &["out of memory", "limit is 128 MiB"],
    );

    // Under cgroup v2 the kernel kills the whole container. This does the same, once it has killed one process.
    let mut run = namespace.client.run(small).sh(rig::HOLD).start();
    run.wait_for_output("ready", 1);
    let pod = namespace.pod_name(WORKERS);
    namespace.kubectl(&format!("exec {pod} --")).sh("tail /dev/zero; kill -9 -1").finish();
    let verdict = namespace.assert_failed(&run.finish(), 125, "node_lost");
    assert_mentions(&verdict, &["its pod ran out of memory", "--mem-per-rank"]);
}

#[test]
fn an_evicted_coordinator_stops_the_ranks_and_says_why() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let rank = "trap 'echo stopped; exit' TERM; echo ready; while :; do sleep 0.1; done";
    let mut run = namespace.client.run("").sh(rank).start();
    run.wait_for_output("ready", 1);
    evict(&namespace, &namespace.pod_name(COORDINATOR));
    let outcome = run.finish();
    assert_mentions(&outcome.text(), &["stopped"]);
    let verdict = namespace.assert_failed(&outcome, 125, "internal");
    assert_mentions(&verdict, &["coordinator was lost: its pod was evicted"]);
}

#[test]
fn the_cluster_removes_the_job_of_a_client_that_was_killed() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let mut run =
        namespace.client.run("-n 2 --set coordinator.node-timeout=10s").sh(rig::HOLD).start();
    run.wait_for_output("ready", 2);
    run.signal(Signal::SIGKILL);
    namespace.assert_nothing_left();
}

#[test]
fn a_deadline_removes_the_job_of_a_client_that_died_before_its_coordinator_started() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    namespace.extend_template("  nodeSelector: {zone: none}\n");
    let run = namespace.client.run("--start-timeout 20s true").start();
    wait_until("the reason for the wait", || run.stderr().contains("node affinity/selector"));
    run.signal(Signal::SIGKILL);
    assert_eq!(namespace.pods(COORDINATOR).len(), 1);
    namespace.assert_nothing_left();
}

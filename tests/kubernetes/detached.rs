//! Jobs that outlive their `run`, and the commands that find them again.

use std::fs;

use crate::namespace::{COORDINATOR, Namespace, WORKERS};
use crate::rig::{self, Sandbox, assert_mentions, wait_until};

fn detach(namespace: &Namespace<'_>, options: &str, script: &str) -> String {
    let started =
        namespace.client.mpictl("run --on kubernetes --detach").words(options).sh(script).finish();
    assert_eq!(started.code, 0, "{}", started.stderr);
    started.text().trim_end().to_owned()
}

/// Makes the user one who has only the kubeconfig and the settings.
fn forget_jobs(sandbox: &Sandbox) {
    fs::remove_dir_all(sandbox.root().join("home/.local/state")).unwrap();
}

#[test]
fn status_logs_signal_and_wait_work_while_a_job_runs_and_after_its_pods_have_ended() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let client = &namespace.client;
    let rank = "trap 'seq 300000; exit 3' USR1; echo ready; while :; do sleep 0.1; done";
    let job = detach(&namespace, "--name sweep", rank);
    let mut logs = client.mpictl(&format!("logs {job} --follow")).start();
    logs.wait_for_output("ready", 1);
    let status = client.wait_for_state(&job, "RUNNING");
    assert_eq!(status["application_id"], format!("mpictl-{job}"));
    assert_eq!(client.running_job(), job);

    // A later command goes to the job's namespace, whatever the kubeconfig says by then.
    namespace.kubectl("config set-context --current --namespace default").succeed();
    let wait = client.mpictl(&format!("wait {job}")).start();
    client.mpictl(&format!("signal {job} USR1")).succeed();
    assert_mentions(wait.finish().refusal(3), &["exited with code 3"]);
    assert!(logs.finish().text().ends_with("\n300000\n"));
    namespace.kubectl("config set-context --current --namespace").arg(&namespace.name).succeed();

    wait_until("the coordinator to end", || {
        namespace.pods(COORDINATOR)[0]["status"]["phase"] == "Succeeded"
    });
    wait_until("the workers to go", || namespace.pods(WORKERS).is_empty());
    forget_jobs(&sandbox);
    assert_eq!(client.mpictl(&format!("wait {job}")).finish().code, 3);
    let listed = client.json("status");
    assert_eq!((&listed[0]["name"], &listed[0]["exit_code"]), (&"sweep".into(), &3.into()));
    let logs = client.mpictl(&format!("logs mpictl-{job}")).finish();
    let numbers: Vec<u32> = logs.text().lines().map(|line| line.parse().unwrap()).collect();
    assert!(numbers.len() > 100_000 && numbers.iter().copied().eq(numbers[0]..=300_000));
    assert_mentions(&logs.stderr, &["gone"]);

    namespace.kubectl(&format!("delete job mpictl-{job}")).succeed();
    namespace.assert_nothing_left();
    client.mpictl(&format!("status mpictl-{job}")).finish().assert_refused(&["has no Job"]);
}

#[test]
fn kill_works_with_only_a_kubeconfig_and_the_cluster_removes_the_rest() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let secrets = r#"{"imagePullSecrets": [{"name": "registry"}]}"#;
    namespace.kubectl("patch serviceaccount default --patch").arg(secrets).succeed();
    let job = detach(&namespace, "-n 2 --set kubernetes.keep=10s", rig::HOLD);
    assert_eq!(namespace.pods(COORDINATOR)[0]["spec"]["imagePullSecrets"][0]["name"], "registry");

    // A kubeconfig that leads elsewhere must not make the job look gone. One that has only moved will do.
    let moved = sandbox.path("moved");
    let elsewhere = "cp ~/.kube/config moved; sed -i 's|https://|&elsewhere.|' ~/.kube/config";
    namespace.shell(elsewhere).succeed();
    let refused = namespace.client.mpictl(&format!("wait {job}")).finish();
    assert_mentions(&refused.stderr, &["leads to https://elsewhere.", "the job is at"]);
    namespace.client.mpictl(&format!("status {job}")).env("KUBECONFIG", moved).succeed();
    namespace.shell("mv moved ~/.kube/config").succeed();

    forget_jobs(&sandbox);
    namespace.client.wait_for_state(&job, "RUNNING");
    namespace.client.mpictl(&format!("kill {job}")).succeed();
    let status = namespace.client.status(&job);
    assert_eq!((&status["state"], &status["exit_code"]), (&"KILLED".into(), &143.into()));
    namespace.assert_nothing_left();
}

#[test]
fn wait_says_what_became_of_a_coordinator() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let client = &namespace.client;
    let [killed, deleted] =
        [(); 2].map(|()| detach(&namespace, "--set coordinator.node-timeout=10s", rig::HOLD));
    for job in [&killed, &deleted] {
        client.wait_for_state(job, "RUNNING");
    }
    let wait = client.mpictl(&format!("wait {killed}")).start();
    let pod =
        namespace.pod_name(&format!("{COORDINATOR},app.kubernetes.io/instance=mpictl-{killed}"));
    namespace.kubectl(&format!("exec {pod} --")).sh("kill -9 -1").finish();
    assert_mentions(wait.finish().refusal(125), &["coordinator was lost", "exited with code 137"]);

    namespace.kubectl(&format!("delete job mpictl-{deleted}")).succeed();
    let wait = client.mpictl(&format!("wait {deleted}")).finish();
    assert_mentions(wait.refusal(125), &["is gone", "deleted"]);
    wait_until("every worker to end", || {
        namespace.pods(WORKERS).iter().all(|pod| pod["status"]["phase"] == "Failed")
    });
}

#[test]
fn a_job_that_is_detached_later_is_entered_and_kept_like_any_detached_one() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let client = &namespace.client;
    let rank = "trap 'echo bye; exit 3' USR1; echo ready; while :; do sleep 0.1; done";
    let mut run = client.mpictl("run --on kubernetes --set kubernetes.keep=1h").sh(rank).start();
    run.wait_for_output("ready", 1);
    let job = client.running_job();
    assert_eq!(
        client.mpictl(&format!("exec {job}")).sh("echo $MPICTL_JOB").succeed(),
        format!("{job}\n")
    );

    client.mpictl(&format!("detach {job}")).succeed();
    assert_eq!(run.finish().code, 0);
    let ttl = format!("get job mpictl-{job} -o jsonpath={{.spec.ttlSecondsAfterFinished}}");
    assert_eq!(namespace.kubectl(&ttl).succeed(), "3600");
    let mut attach = client.mpictl(&format!("attach {job}")).start();
    attach.wait_for_output("ready", 1);
    client.mpictl(&format!("signal {job} USR1")).succeed();
    let attached = attach.finish();
    assert_eq!((attached.code, attached.text().as_str()), (3, "ready\nbye\n"));

    wait_until("the coordinator to end", || {
        namespace.pods(COORDINATOR)[0]["status"]["phase"] == "Succeeded"
    });
    forget_jobs(&sandbox);
    assert_eq!(client.mpictl(&format!("logs --stdout mpictl-{job}")).succeed(), "ready\nbye\n");
    namespace.kubectl(&format!("delete job mpictl-{job}")).succeed();
    namespace.assert_nothing_left();
}

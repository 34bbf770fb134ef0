//! Faults inside mpictl, such as a thread that cannot start. Each fails one job or request with a
//! message, or ends the process.

use crate::rig::{Cluster, Sandbox, TestCgroup, assert_mentions, root, wait_until};

#[test]
fn an_agent_that_cannot_start_a_thread_fails_the_job_and_stays_in_service() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&cgroup.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt("n1", agent.start_resident());
    let admin = cluster.admin();

    cgroup.deny_threads();
    let outcome = admin.run("true").finish();
    outcome.ended().assert_is(125, "internal");
    assert_mentions(&outcome.stderr, &["node n1", "cannot start a thread"]);
    cgroup.limit_pids(None);
    assert_eq!(admin.run("echo again").finish().text(), "again\n");
}

#[test]
fn an_agent_that_cannot_start_a_thread_still_cleans_up() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&cgroup.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt("n1", agent.start_resident());
    let admin = cluster.admin();
    let mut run = admin.run("").sh("setsid sleep 600 & echo $PPID; wait").start();
    run.wait_for_output("\n", 1);

    cgroup.deny_threads();
    sandbox.command("sh -c").arg(format!("kill -KILL {}", run.stdout())).succeed();
    admin.assert_failed(&run.finish(), 125, "internal");
}

#[test]
fn a_coordinator_that_cannot_start_a_thread_fails_the_request_and_stays_in_service() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let cluster = Cluster::start(cgroup.client(), Cluster::free_address(), "coordinator", "");
    let admin = sandbox.client().with_profile(cluster.admin_profile());

    cgroup.deny_threads();
    assert_mentions(admin.mpictl("status").finish().refusal(125), &["cannot start a thread"]);
    cgroup.limit_pids(None);
    assert_eq!(admin.json("status"), serde_json::json!([]));
}

#[test]
fn a_coordinator_that_cannot_start_its_threads_exits_with_the_code_that_restarts_it() {
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    cgroup.limit_pids(Some(1));
    let coordinator = cgroup.client().mpictl("coordinator --listen 127.0.0.1:0 --state-dir state");
    let outcome = coordinator.finish();
    assert_eq!((outcome.code, outcome.stderr.lines().count()), (125, 1), "{}", outcome.stderr);
    assert_mentions(&outcome.stderr, &["cannot start"]);
}

#[test]
fn a_job_whose_node_never_finds_its_user_can_be_killed() {
    let sandbox = Sandbox::new();
    let Some(()) = root() else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    // A FIFO that nobody writes stands in for a directory service that hangs.
    let hang = r#"mkfifo users && mount --bind users /etc/passwd && exec "$@""#;
    let agent = cluster.agent(&sandbox.client(), "n1", &cluster.token("")).words("--name n1");
    let agent = agent.under(&["unshare", "--mount", "sh", "-c", hang, "sh"]).start_resident();
    let threads = format!("/proc/{}/task", agent.pid());
    cluster.adopt("n1", agent);
    let admin = cluster.admin();

    let job = admin.detach("--grace 1s", "touch ran");
    wait_until("the agent to look the user up", || {
        let mut threads = std::fs::read_dir(&threads).unwrap().flatten();
        threads.any(|it| std::fs::read(it.path().join("comm")).is_ok_and(|it| it == b"blocking\n"))
    });
    admin.mpictl(&format!("kill {job}")).succeed();
    admin.wait_for_state(&job, "KILLED");
    assert!(!sandbox.path("ran").exists());
}

//! Which Unix user the ranks run as. These tests need root, and borrow the accounts `nobody` and `daemon`.

use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use nix::sys::signal::kill;
use nix::unistd::User;

use crate::rig::{
    Cluster, Sandbox, TestCgroup, assert_mentions, real_uid, root, wait_for, wait_until,
};

#[test]
fn ranks_run_as_the_user_that_the_certificate_names() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    for name in ["nobody", "daemon"] {
        let expected = sandbox.command("id").arg(name).succeed();
        let run = cluster.user(name).run("--env USER=root --env LOGNAME=root id");
        assert_eq!(run.succeed(), expected);
    }
    sandbox.assert_nothing_left();
}

#[test]
fn paths_that_a_job_names_are_used_with_its_users_rights() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let nobody = cluster.user("nobody");
    nobody.run("--log-dir mine echo kept").succeed();
    let owner = sandbox.path("mine").metadata().unwrap().uid();
    assert_eq!(format!("{owner}\n"), sandbox.command("id -u nobody").succeed());

    sandbox.command("mkdir -m 700 roots").succeed();
    let outcome = nobody.run("--wdir roots true").finish();
    assert_mentions(nobody.assert_failed(&outcome, 126, "exec_failed").message(), &["roots"]);
    assert_mentions(&nobody.run("--log-dir roots true").finish().stderr, &["roots"]);
    assert_eq!(sandbox.path("roots").read_dir().unwrap().count(), 0);
}

#[test]
fn a_shepherd_that_cannot_prepare_limits_still_gives_up_root() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let Some(cgroup) = TestCgroup::new(&sandbox) else { return };
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let coordinator = sandbox.mpictl_processes()[0];
    // The cgroup of each rank takes a descriptor, so the shepherd runs out of them.
    let agent = cluster.agent(&cgroup.client(), "n1", &cluster.token("")).words("--name n1");
    cluster.adopt("n1", agent.under(&["prlimit", "--nofile=100"]).start_resident());
    let shepherd = wait_for("a spare", || sandbox.mark().spares().pop());
    kill(shepherd, SIGSTOP).unwrap();
    let nobody = cluster.user("nobody");
    let run = nobody.run("-n 120 --oversubscribe --pids-per-rank 10 true").start();
    wait_until("the job directory", || sandbox.root().join("tmp").read_dir().unwrap().count() > 0);

    // While the coordinator is stopped, nothing releases the shepherd.
    kill(coordinator, SIGSTOP).unwrap();
    kill(shepherd, SIGCONT).unwrap();
    let uid = User::from_name("nobody").unwrap().unwrap().uid.as_raw();
    wait_until("the shepherd to become the user", || real_uid(shepherd) == Some(uid));
    kill(coordinator, SIGCONT).unwrap();
    let ended = nobody.assert_failed(&run.finish(), 125, "internal");
    assert_mentions(ended.message(), &["rank-", "Too many open files"]);
}

#[test]
fn jobs_of_root_need_an_agent_that_allows_them() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = sandbox.client().mpictl("agent --name n1 --token-file -").input(cluster.token(""));
    cluster.adopt("n1", agent.start_resident());
    let admin = cluster.admin();
    let outcome = admin.run("touch started").finish();
    assert_mentions(
        admin.assert_failed(&outcome, 125, "unschedulable").message(),
        &["--allow-root"],
    );
    assert!(!sandbox.path("started").exists());
    assert_eq!(cluster.user("nobody").run("id -un").succeed(), "nobody\n");
}

#[test]
fn an_unprivileged_agent_runs_only_its_own_users_jobs() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let agent = cluster.agent(&sandbox.client().becoming("nobody"), "n1", &cluster.token(""));
    cluster.adopt("n1", agent.words("--name n1").start_resident());
    assert_eq!(cluster.user("nobody").run("-n 2 id -un").succeed(), "nobody\nnobody\n");
    for other in [cluster.user("daemon"), cluster.admin()] {
        other.assert_failed(&other.run("true").finish(), 125, "unschedulable");
    }
}

#[test]
fn a_user_with_no_account_on_the_node_is_told_so() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let outcome = cluster.user("no-such-account").run("touch started").finish();
    assert_mentions(outcome.refusal(125), &["no-such-account", "n1"]);
    assert!(!sandbox.path("started").exists());
}

#[test]
fn a_run_with_no_set_up_needs_no_privilege() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let nobody = sandbox.client().becoming("nobody");
    for options in ["run -n 2", "run --local-agents 2"] {
        assert_eq!(nobody.mpictl(options).words("id -un").succeed(), "nobody\nnobody\n");
    }
    sandbox.assert_no_process_left();
}
